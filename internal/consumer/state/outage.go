package state

import (
	"slices"
	"sort"

	"github.com/sandmeter/sandmeter/internal/events"
)

// CatchUpLimits comes before every change. It enforces each budget as of the moment
// when it was reached, which may be long ago if no record could be written then.
//
// Say that a session spends 30 micros a second, has a budget of 450, and NATS is
// full from second 10 to second 40. It is charged 450, and the last 25 s are idle.
func (rec Change) CatchUpLimits() {
	for rec.budgetReached() {
		// Nothing has been charged since the last reading, so the record can be taken back to any time after it.
		from := Time(0)
		for _, box := range rec.Sandboxes {
			from = max(from, min(box.Meter.Cursor, rec.Now))
		}
		at := func(ms int) Change { return Change{Record: rec.Record, Policy: rec.Policy, Now: from + Time(ms)} }
		at(sort.Search(int(rec.Now-from), func(ms int) bool { return at(ms).budgetReached() })).enforceBudgets()
	}
	rec.enforceLimit()
}

func (rec Change) budgetReached() bool {
	_, left := rec.budgeted()
	return slices.ContainsFunc(left, func(micros events.Micros) bool { return micros <= 0 })
}

// OwesStops reports whether commands have to be killed, now or once [Change.CatchUpLimits] has run.
func (rec Change) OwesStops() bool {
	stops := slices.ContainsFunc(rec.Sandboxes, func(box *Sandbox) bool { return len(box.Stops) > 0 })
	return stops || rec.budgetReached() || (rec.overLimit() && !rec.Spending.Reached)
}
