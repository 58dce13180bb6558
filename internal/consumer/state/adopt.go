package state

import (
	"cmp"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/meter"
)

// Discover records a sandbox that bears our mark: the result of a create that we
// remember, or else a Stray, which is metered as far back as the provider shows.
func (t Change) Discover(provider string, s Observation) *Sandbox {
	ref := Ref{provider, s.ID}
	if box := t.Sandbox(ref); box != nil {
		return box
	}
	if c := t.Create(s.Mark.Token); c != nil && c.Provider == provider {
		return t.CompleteCreate(c.Token, s)
	}
	box := t.add(ref, Stray, min(s.At, cmp.Or(meter.At(s.FirstStarted), meter.At(s.RunStarted), s.At)))
	box.Run.Span = meter.Span{From: box.Seen, To: box.Seen}
	s.Generation, s.Swept = box.Generation, 0
	t.Observe(box, s)
	return box
}

// Adopt makes a sandbox that was made elsewhere the user's current one, charged from now.
func (t Change) Adopt(provider string, s Observation) error {
	ref := Ref{provider, s.ID}
	box := t.Sandbox(ref)
	switch {
	case box == nil:
		box = t.add(ref, Retired, s.At)
		box.Counter = Counter{Adopted: true, TimeUnknown: true, CostUnknown: true}
		box.Run.Span = meter.Span{From: s.At, To: s.At}
		s.Generation = box.Generation
		t.Observe(box, s)
		t.oweCost(box)
	case box.Dead():
		return events.Errorf(events.CodeNotFound, "sandbox %s is broken or being destroyed", ref)
	case box.Role == Current:
		return nil
	}
	if old := t.Current(provider); old != nil {
		old.retire()
	}
	box.Role, box.IdleFrom, box.RenewAt = Current, t.Now, t.Now
	t.LastWorked = cmp.Or(t.LastWorked, ref)
	return nil
}
