package finance

import (
	"time"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/ledger"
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
func offsetTrueUps(entries []ledger.Posting, changes []events.Micros) []events.Micros {
	offsets := make([]events.Micros, len(entries))
	var latest cover
	var standing, changed, offset events.Micros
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
				lifts, standing = append(lifts, next), standing+e.Amount
			default:
				// A true-up that is taken back brings no new figure.
				standing += e.Amount
				latest.slack = min(latest.slack, standing)
			}
		}
		if lifts != nil {
			latest = cover{readAt: entries[lifts[0]].End, payers: lifts, slack: standing, change: changed}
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
func (c cover) paidFor(entries []ledger.Posting, i int) bool {
	e := entries[i]
	if c.payers == nil || e.Kind != events.KindCorrection || e.RunningMS <= 0 {
		return false
	}
	for i < len(entries) && entries[i].Seq == e.Seq {
		i++
	}
	return !e.End.After(c.readAt) || i < len(entries) && entries[i].Kind == events.KindTrueUp && entries[i].Amount < 0
}
