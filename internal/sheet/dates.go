package sheet

import (
	"errors"
	"fmt"
	"regexp"
	"strings"
	"time"
)

// Precision is how much of a date was written.
type Precision int

// The precisions.
const (
	Month Precision = iota
	Day
	Instant
)

// Date is a UTC month, a UTC day, or an instant.
type Date struct {
	Start     time.Time
	Precision Precision
}

var layouts = map[Precision][]string{
	// Excel turns 2026-11 into Nov-26, and saves that.
	Month: {"2006-1", "2006/1", "1/2006", "1-2006", "1.2006", "Jan 2006", "January 2006", "Jan-2006", "January-2006", "Jan-06"},
	Day: {
		"2006-1-2", "2006/1/2", "2006.1.2", "2.1.2006", "2 Jan 2006", "2 January 2006", "2-Jan-2006", "2-Jan-06",
		"Jan 2 2006", "January 2 2006", "Jan 2, 2006", "January 2, 2006",
		// Where both orders fit and disagree, the date is refused.
		"2/1/2006", "1/2/2006", "2-1-2006", "1-2-2006", "2/1/06", "1/2/06",
	},
	Instant: {time.RFC3339, "2006-01-02 15:04:05Z07:00"},
}

var (
	midnight = regexp.MustCompile(`[ T]0?0:00(:00)?$`)
	serial   = regexp.MustCompile(`^\d{5}$`)
	// sept is September as British spreadsheets shorten it.
	sept     = regexp.MustCompile(`(?i)\bsept\b`)
	fullYear = regexp.MustCompile(`\d{4}`)
)

// firstShortYear is the earliest year that may be written in two digits. Nov-03 and 26/11/03 do not mean 2003.
const firstShortYear = 2025

// ErrNoDate means that text is no date in any spelling that we know.
var ErrNoDate = errors.New("is not a date")

// ParseDate reads the usual spellings of a month or a day, and a time that has its zone.
func ParseDate(text string) (Date, error) {
	text = midnight.ReplaceAllString(strings.Join(strings.Fields(text), " "), "")
	text = sept.ReplaceAllString(text, "Sep")
	var found []Date
	for precision := Month; precision <= Instant; precision++ {
		for _, layout := range layouts[precision] {
			if t, err := time.Parse(layout, text); err == nil && (found == nil || !found[0].Start.Equal(t)) {
				found = append(found, Date{Start: t.UTC(), Precision: precision})
			}
		}
	}
	switch {
	case len(found) > 0 && found[0].Start.Year() < firstShortYear && !fullYear.MatchString(text):
		return Date{}, fmt.Errorf("would be in %d; write the year in full", found[0].Start.Year())
	case len(found) > 1:
		return Date{}, fmt.Errorf("could be %s or %s; write the one that you mean", found[0].Start.Format(time.DateOnly), found[1].Start.Format(time.DateOnly))
	case len(found) == 1:
		return found[0], nil
	case serial.MatchString(text):
		return Date{}, errors.New("looks like a spreadsheet's own number for a date; give the column a date's format, and save it again")
	}
	return Date{}, ErrNoDate
}
