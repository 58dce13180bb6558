package state

import (
	"cmp"
	"slices"

	"github.com/sandmeter/sandmeter/internal/meter"
	"github.com/sandmeter/sandmeter/internal/providers"
)

// Tick does what is due and needs no provider. swept gives when a provider last listed all that runs.
func (rec Change) Tick(upSince Time, swept func(provider string) Time) {
	for _, s := range rec.Sessions {
		if s.Open() && rec.lapseAt(s, upSince) <= rec.Now {
			rec.Close(s, Lapsed, s.Expires)
		}
		rec.followUses(s)
	}
	rec.enforceBudgets()
	for _, box := range rec.Sandboxes {
		rec.Confirm(box, swept(box.Provider))
		if before := len(rec.Outbox); box.ReadingAt != 0 && box.ReadingAt <= rec.Now {
			if rec.takeReadings(box); len(rec.Outbox) == before+1 && box.ReadingAt != 0 {
				rec.Outbox[before].Routine = true
			}
		}
		box.prune()
	}
	rec.Sandboxes = slices.DeleteFunc(rec.Sandboxes, func(box *Sandbox) bool { return rec.dropAt(box) <= rec.Now })
}

func (rec Change) nextTick(upSince Time) Time {
	next := meter.Forever
	if rec.UrgentReadings() > 0 || len(rec.Archivable()) > 0 {
		next = rec.Now
	} else if len(rec.Outbox) > 0 {
		next = rec.Outbox[0].Taken.Add(rec.Policy.MeterInterval)
	}
	for _, box := range rec.Sandboxes {
		next = min(next, cmp.Or(box.ReadingAt, next), rec.dropAt(box))
	}
	for _, s := range rec.Sessions {
		if s.Open() {
			next = min(next, rec.lapseAt(s, upSince), s.RefreshAt(), rec.unusedAt(s))
		}
	}
	return min(next, rec.budgetAt(), rec.limitAt())
}

// dropAt is when a destroyed sandbox can leave the record.
func (rec Change) dropAt(box *Sandbox) Time {
	if box.State != providers.Gone || box.ReadingAt != 0 || box.CostOwed != 0 ||
		slices.ContainsFunc(rec.Outbox, func(u Unsent) bool { return u.Sandbox == box.Ref }) {
		return meter.Forever
	}
	return box.Changed.Add(correctionWindow)
}

// prune drops what no correction is likely to need, which lets closed sessions
// leave the record. It keeps more of what the provider has yet to confirm.
func (s *Sandbox) prune() {
	const keptConfirmed, keptAtMost = 16, 256
	var ends []Time
	for _, h := range s.Meter.Holds {
		if h.To != meter.Forever {
			ends = append(ends, h.To)
		}
	}
	slices.Sort(ends)
	beyond := func(kept int) Time {
		if len(ends) <= kept {
			return 0
		}
		return ends[len(ends)-kept]
	}
	confirmed := min(s.Seen, cmp.Or(s.UnverifiedSpan.From, s.Seen))
	s.Meter.Forget(max(confirmed.Add(-correctionWindow), min(confirmed, beyond(keptConfirmed)), beyond(keptAtMost)))
	s.Ended = slices.DeleteFunc(s.Ended, func(r Run) bool { return r.To < s.Meter.Horizon.Add(-correctionWindow) })
}
