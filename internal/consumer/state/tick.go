package state

import (
	"cmp"
	"slices"

	"github.com/sandmeter/sandmeter/internal/meter"
	"github.com/sandmeter/sandmeter/internal/providers"
)

// Tick does what is due and needs no provider. swept gives when a provider last listed all that runs.
func (t Change) Tick(upSince Time, swept func(provider string) Time) {
	for _, s := range t.Sessions {
		if s.Open() && t.lapseAt(s, upSince) <= t.Now {
			t.Close(s, Lapsed, s.Expires)
		}
	}
	t.enforceBudgets()
	for _, box := range t.Sandboxes {
		t.Confirm(box, swept(box.Provider))
		if before := len(t.Outbox); box.ReadingAt != 0 && box.ReadingAt <= t.Now {
			if t.read(box); len(t.Outbox) == before+1 && box.ReadingAt != 0 {
				t.Outbox[before].Routine = true
			}
		}
		box.forget()
	}
	t.Sandboxes = slices.DeleteFunc(t.Sandboxes, func(box *Sandbox) bool { return t.dropAt(box) <= t.Now })
}

func (t Change) nextTick(upSince Time) Time {
	next := meter.Forever
	if t.Pressing() > 0 || len(t.Archivable()) > 0 {
		next = t.Now
	} else if len(t.Outbox) > 0 {
		next = t.Outbox[0].Taken.Add(t.Policy.MeterInterval)
	}
	for _, box := range t.Sandboxes {
		next = min(next, cmp.Or(box.ReadingAt, next), t.dropAt(box))
	}
	for _, s := range t.Sessions {
		if s.Open() {
			next = min(next, t.lapseAt(s, upSince), s.RefreshAt())
		}
	}
	sessions, left := t.budgeted()
	for i, s := range sessions {
		if left[i] <= 0 {
			next = t.Now
		} else if box := t.Held(s); box != nil && box.Running(t.Now) {
			next = min(next, t.Now+box.Meter.TimeToSpend(t.Policy.Rates, t.Now, left[i]))
		}
	}
	return next
}

// dropAt is when a destroyed sandbox can leave the record.
func (t Change) dropAt(box *Sandbox) Time {
	if box.State != providers.Gone || box.ReadingAt != 0 || box.CostOwed != 0 ||
		slices.ContainsFunc(t.Outbox, func(u Unsent) bool { return u.Sandbox == box.Ref }) {
		return meter.Forever
	}
	return box.Changed.Add(lateEvidence)
}

// forget drops what no correction is likely to need, which lets closed sessions
// leave the record. It keeps more of what the provider has yet to confirm.
func (s *Sandbox) forget() {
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
	s.Meter.Forget(max(confirmed.Add(-lateEvidence), min(confirmed, beyond(keptConfirmed)), beyond(keptAtMost)))
	s.Ended = slices.DeleteFunc(s.Ended, func(r Run) bool { return r.To < s.Meter.Horizon.Add(-lateEvidence) })
}
