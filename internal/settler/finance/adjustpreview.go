package finance

import (
	"io"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/sandmeter/sandmeter/internal/events"
)

// Pending is the rows that have yet to be posted.
func (f *AdjustmentFile) Pending() (pending []events.Adjustment) {
	for _, row := range f.Rows {
		if !row.Posted {
			pending = append(pending, row.Adjustment)
		}
	}
	return pending
}

// Summary counts the pending rows, for use in a sentence.
func (f *AdjustmentFile) Summary() string {
	pending := f.Pending()
	return count(int64(len(pending)), "adjustment", "adjustments") + ", " + Dollars(net(pending)) + " in all"
}

func net(adjustments []events.Adjustment) (sum events.Micros) {
	for _, a := range adjustments {
		sum += a.AmountMicros
	}
	return sum
}

// WriteTable shows each row as it was understood.
func (f *AdjustmentFile) WriteTable(w io.Writer) error {
	t := newTable(w, 7, "row", "id", "user", "labels", "for", "reason", "state", "USD")
	for _, row := range f.Rows {
		var labels []string
		for _, key := range slices.Sorted(maps.Keys(row.Labels)) {
			labels = append(labels, key+"="+row.Labels[key])
		}
		user, period, state := row.UserID, "", "new"
		if row.SessionID != "" {
			user += " / " + row.SessionID
		}
		if !row.From.IsZero() {
			period = Period{Start: row.From, End: row.To}.String()
		}
		if row.Posted {
			state = "already posted"
		}
		_ = t.row(strconv.Itoa(row.Number), row.ID, user, strings.Join(labels, " "), // end reports it.
			period, row.Reason, state, row.AmountMicros.USD())
	}
	return t.end("", "Total to post", "", "", "", "", "", net(f.Pending()).USD())
}
