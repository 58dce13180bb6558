package state

import (
	"cmp"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/meter"
)

// Discover records a sandbox that bears our mark: the result of a create that we
// remember, or else a Stray, which is metered as far back as the provider shows.
func (rec Change) Discover(provider string, s Observation) *Sandbox {
	ref := Ref{provider, s.ID}
	if box := rec.Sandbox(ref); box != nil {
		return box
	}
	if c := rec.Create(s.Mark.Token); c != nil && c.Provider == provider {
		return rec.CompleteCreate(c.Token, s)
	}
	var clock ProviderClock
	clock.follow(s.Clock)
	box := rec.add(ref, Stray, min(s.At, cmp.Or(clock.ours(s.FirstStarted), clock.ours(s.RunStarted), s.At)))
	box.Run.Span = meter.Span{From: box.Seen, To: box.Seen}
	s.Generation, s.Swept = box.Generation, 0
	rec.Observe(box, s)
	return box
}

// Adopt makes a sandbox that was made elsewhere the default workspace's current one, charged from now.
// One that a workspace has retired becomes that workspace's again.
func (rec Change) Adopt(provider string, s Observation) error {
	if err := rec.limitRefusal(); err != nil {
		return err
	}
	ref := Ref{provider, s.ID}
	box := rec.Sandbox(ref)
	switch {
	case box == nil:
		box = rec.add(ref, Retired, s.At)
		box.Counter = Counter{Adopted: true, TimeUnknown: true, CostUnknown: true}
		box.Run.Span = meter.Span{From: s.At, To: s.At}
		s.Generation = box.Generation
		rec.Observe(box, s)
		rec.scheduleCostRead(box)
	case box.Dead():
		return events.Errorf(events.CodeNotFound, "sandbox %s is broken or being destroyed", ref)
	case box.Role == Current:
		return nil
	}
	if old := rec.Current(box.Workspace, provider); old != nil {
		old.retire()
	}
	box.Role, box.IdleFrom, box.RenewAt = Current, rec.Now, rec.Now
	w := rec.EditWorkspace(box.Workspace)
	w.LastWorked = cmp.Or(w.LastWorked, ref)
	return nil
}
