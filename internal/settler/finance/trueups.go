package finance

import (
	"context"
	"slices"
	"time"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/ledger"
	"github.com/sandmeter/sandmeter/internal/meter"
)

// cover is the provider's latest figure for a sandbox, and the time that it pays for.
type cover struct {
	// readAt is when the figure was read.
	readAt time.Time
	// payers are the entries of the true-up that it led to.
	payers []int
	// slack is the figure less what that time was billed, and change what repricing adds to that time.
	slack, change events.Micros
}

// offset keeps the covered time's cost at the figure, or at its own new price if that is higher.
func (c cover) offset() events.Micros { return max(c.slack-c.change, 0) - max(c.slack, 0) }

// offsetTrueUps gives what to add to each true-up among a sandbox's entries, given what repricing adds to each of the others.
//
// A true-up brought the sandbox's total to the provider's own figure, which no
// rate of ours changes. So whatever repricing adds to the time before a true-up
// comes off the true-up, until none is left, and whatever it takes away goes onto it.
func offsetTrueUps(entries []ledger.Entry, changes []events.Micros) []events.Micros {
	offsets := make([]events.Micros, len(entries))
	var latest cover
	var trueUps, changed, offset events.Micros
	for next := 0; next < len(entries); {
		var lifts []int
		for reading := entries[next].Seq; next < len(entries) && entries[next].Seq == reading; next++ {
			switch e := entries[next]; {
			case metered(e.Kind):
				changed += changes[next]
				if latest.paidFor(entries, next) {
					latest.slack, latest.change = latest.slack-e.Amount, latest.change+changes[next]
				}
			case e.Amount > 0:
				lifts, trueUps = append(lifts, next), trueUps+e.Amount
			default:
				// A true-up that is taken back brings no new figure.
				trueUps += e.Amount
				latest.slack = min(latest.slack, trueUps)
			}
		}
		if lifts != nil {
			latest = cover{readAt: entries[lifts[0]].End, payers: lifts, slack: trueUps, change: changed}
		}
		if latest.offset() == offset {
			continue
		}
		var weight int64
		for _, i := range latest.payers {
			weight += int64(entries[i].Amount)
		}
		for _, i := range latest.payers {
			part := events.Micros(share(int64(latest.offset()-offset), int64(entries[i].Amount), weight))
			offsets[i] += part
			offset, weight = offset+part, weight-int64(entries[i].Amount)
		}
	}
	return offsets
}

// paidFor reports whether entry i is time that was found after the figure was read, and
// that the figure includes: it ran earlier, or the next reading takes a true-up back for it.
func (c cover) paidFor(entries []ledger.Entry, i int) bool {
	e := entries[i]
	if c.payers == nil || e.Kind != events.KindCorrection || e.RunningMS <= 0 {
		return false
	}
	for i < len(entries) && entries[i].Seq == e.Seq {
		i++
	}
	return !e.End.After(c.readAt) || i < len(entries) && entries[i].Kind == events.KindTrueUp && entries[i].Amount < 0
}

// holdAtFigure gives what to add for each cell so that repricing does not take the sandbox
// below the provider's figure, whether or not it took a true-up to get there.
//
// We charged $1.80 and the provider reports $1.80. Half the rate would give $0.90, and
// the meter would then have added a true-up of $0.90. So $0.90 is added here, shared
// among those whose price fell. A sandbox charged less than the figure is not raised to it.
func holdAtFigure(cells []*cell, reported events.Micros) []events.Micros {
	var billed, change, falls events.Micros
	for _, c := range cells {
		billed, change = billed+c.billed, change+c.target
		if metered(c.first.Kind) {
			falls += min(c.target, 0)
		}
	}
	held := make([]events.Micros, len(cells))
	short := min(reported, billed) - (billed + change)
	for i, c := range cells {
		if reported > 0 && short > 0 && metered(c.first.Kind) && c.target < 0 {
			held[i] = events.Micros(share(int64(short), int64(c.target), int64(falls)))
			short, falls = short-held[i], falls-c.target
		}
	}
	return held
}

// staleRepricing is a sandbox that is charged wrongly because a true-up came after its repricing.
type staleRepricing struct {
	ledger.LateTrueUp
	// excess is what repricing again would take off.
	excess events.Micros
	// days are those that were repriced, and until is when the last true-up was booked.
	days  Period
	until time.Time
}

// concerns reports whether any time from the repriced days to the true-up is selected, or the statement would take the true-up.
func (r staleRepricing) concerns(s ledger.Selection) bool {
	return r.days.Start.Before(s.End) && (!r.until.Before(s.Start) || (s.Statement && r.Open))
}

// findStaleRepricings lists those that nobody has accepted.
func findStaleRepricings(ctx context.Context, snapshot *ledger.Snapshot) (stale []staleRepricing, err error) {
	late, err := snapshot.LateTrueUps(ctx)
	if late = slices.DeleteFunc(late, func(t ledger.LateTrueUp) bool { return t.Accepted }); err != nil || len(late) == 0 {
		return nil, err
	}
	byIdentity := map[string]ledger.LateTrueUp{}
	for _, t := range late {
		byIdentity[events.Identity(t.Provider, t.SandboxID)] = t
	}
	err = snapshot.HistoriesOf(ctx, late, func(h ledger.SandboxHistory) error {
		r := staleRepricing{LateTrueUp: byIdentity[events.Identity(h.Entries[0].Provider, h.Entries[0].SandboxID)], days: Period{Start: latest, End: earliest}}
		wrong := false
		// Repricing no day at all leaves the time as it has been priced, and sets the true-ups against that.
		for _, c := range repriceSandbox(h.Entries, h.Reported, meter.Rates{}, Period{}, repricingOf(h).sums(nil)) {
			wrong, r.excess = wrong || c.posted != c.target, r.excess+c.posted-c.target
			if day := DayOf(c.first.Start); metered(c.first.Kind) && c.posted != 0 {
				r.days = Period{Start: earlier(r.days.Start, day.Start), End: later(r.days.End, day.End)}
			}
		}
		for _, e := range h.Entries {
			if e.Kind == events.KindTrueUp {
				r.until = later(r.until, later(e.Start, e.BookedAt))
			}
		}
		if wrong {
			stale = append(stale, r)
		}
		return nil
	})
	return stale, err
}

func earlier(a, b time.Time) time.Time { return slices.MinFunc([]time.Time{a, b}, time.Time.Compare) }
func later(a, b time.Time) time.Time   { return slices.MaxFunc([]time.Time{a, b}, time.Time.Compare) }
