package finance

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/sandmeter/sandmeter/internal/ledger"
	"github.com/sandmeter/sandmeter/internal/sheet"
)

// MonthLayout is how a month is written in flags, links and file names.
const MonthLayout = "2006-01"

// Period is a run of whole UTC days. End is the midnight after the last one.
type Period struct{ Start, End time.Time }

// The bounds of a period that was left open.
var (
	earliest = time.Date(1, 1, 1, 0, 0, 0, 0, time.UTC)
	latest   = time.Date(9999, 12, 31, 0, 0, 0, 0, time.UTC)
)

// MonthOf is the UTC month that holds t.
func MonthOf(t time.Time) Period {
	year, month, _ := t.UTC().Date()
	start := time.Date(year, month, 1, 0, 0, 0, 0, time.UTC)
	return Period{start, start.AddDate(0, 1, 0)}
}

// DayOf is the UTC day that holds t.
func DayOf(t time.Time) Period {
	start := t.UTC().Truncate(24 * time.Hour)
	return Period{start, start.AddDate(0, 0, 1)}
}

// ParsePeriod reads --month, or --from and --to, which are both included and
// either of which may be left open. With none of them it gives the month of now.
func ParsePeriod(month, from, to string, now time.Time) (Period, error) {
	switch {
	case month != "" && from+to != "":
		return Period{}, errors.New("give --month, or --from and --to, but not both")
	case month != "":
		return ParseMonth("--month", month)
	case from+to == "":
		return MonthOf(now), nil
	}
	period := Period{earliest, latest}
	if from != "" {
		day, err := parseDay("--from", from)
		if err != nil {
			return Period{}, err
		}
		period.Start = day.Start
	}
	if to != "" {
		day, err := parseDay("--to", to)
		if err != nil {
			return Period{}, err
		}
		period.End = day.End
	}
	if !period.Start.Before(period.End) {
		return Period{}, fmt.Errorf("--from %s is after --to %s", from, to)
	}
	return period, nil
}

// ParseMonth reads a month, spelt 2026-11, Nov 2026 or the like. name says where it was given.
func ParseMonth(name, value string) (Period, error) {
	return parseDate(name, value, "a month such as 2026-12", sheet.Month)
}

// ParseMonthOrDay is [ParseMonth] for a value that may be either.
func ParseMonthOrDay(name, value string) (Period, error) {
	return parseDate(name, value, "a UTC month or day, such as 2026-12 or 2026-12-31", sheet.Month, sheet.Day)
}

func parseDay(name, value string) (Period, error) {
	return parseDate(name, value, "a UTC day such as 2026-12-31", sheet.Day)
}

func parseDate(name, value, wanted string, allowed ...sheet.Precision) (Period, error) {
	date, err := sheet.ParseDate(value)
	switch {
	case err != nil && !errors.Is(err, sheet.ErrNoDate):
		return Period{}, fmt.Errorf("%s is %q, which %w", name, value, err)
	case err != nil, !slices.Contains(allowed, date.Precision):
		return Period{}, fmt.Errorf("%s must be %s, got %q", name, wanted, value)
	case date.Precision == sheet.Month:
		return MonthOf(date.Start), nil
	}
	return DayOf(date.Start), nil
}

// String names the period.
func (p Period) String() string {
	_, name := p.words()
	return name
}

// During names the period with its preposition, as in "booked on 2026-12-01".
func (p Period) During() string {
	preposition, name := p.words()
	return preposition + " " + name
}

func (p Period) words() (preposition, name string) {
	first, last := p.Start.Format(time.DateOnly), p.End.AddDate(0, 0, -1).Format(time.DateOnly)
	switch {
	case p == MonthOf(p.Start):
		return "in", p.Start.Format("January 2006")
	case p.Start.Equal(earliest):
		return "in", "the days up to " + last
	case p.End.Equal(latest):
		return "in", "the days from " + first
	case first == last:
		return "on", first
	}
	return "from", first + " to " + last
}

// Select picks the period's entries.
func (p Period) Select(basis ledger.Basis) ledger.Selection {
	return ledger.Selection{Start: p.Start, End: p.End, Basis: basis}
}
