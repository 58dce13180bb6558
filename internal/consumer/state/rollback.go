package state

import (
	"cmp"

	"github.com/sandmeter/sandmeter/internal/meter"
	"github.com/sandmeter/sandmeter/internal/providers"
)

// Rollbacks is how often a sandbox's disk has gone back in time.
//
// A provider that loses a host, or fails to take the snapshot of a pause, resumes
// the sandbox from the snapshot before. That takes back the user's files, and with
// them the sandbox's record of which commands it has started.
type Rollbacks struct {
	Count int `json:"count,omitempty"`
	// To is the time that the latest one went back to.
	To Time `json:"to,omitempty"`
	// Untold means that no session has been given the sandbox since.
	Untold bool `json:"untold,omitempty"`
}

// describesEarlierSnapshot reports whether the provider's times are not those of the
// latest run. After a lost host it gives the start and end of the run before. After
// a failed pause it gives this run's start with the earlier run's end.
func (s *Sandbox) describesEarlierSnapshot(seen providers.Sandbox) bool {
	started, ended := meter.At(seen.RunStarted), meter.At(seen.RunEnded)
	if started == 0 {
		return false
	}
	// An end before the start can also mean that the provider's clock was set back, which the offset then makes up for.
	return started < s.Run.Key || (ended != 0 && ended < started && ended-s.Run.Offset <= s.Run.From)
}

// noteLostRun records, before anybody resumes the sandbox, that its latest run is in no snapshot.
func (s *Sandbox) noteLostRun(seen providers.Sandbox) {
	snapshot := cmp.Or(s.Clock.ours(seen.RunEnded), s.Run.From)
	s.Run.LostBackTo = cmp.Or(s.Run.LostBackTo, min(snapshot, s.Run.From))
}

// rollBack counts a rollback once a new run has begun from the earlier snapshot. Until
// then the provider may take its word back: it says the same while its own store is failing.
func (rec Change) rollBack(box *Sandbox) {
	box.Rollbacks = Rollbacks{Count: box.Rollbacks.Count + 1, To: box.Run.LostBackTo, Untold: true}
	box.NeedsProbe = true
	for _, s := range rec.Sessions {
		if s.Open() && s.Binding.Ref == box.Ref {
			s.Binding.Rollbacks, s.Binding.RolledBackTo = box.Rollbacks.Count, box.Rollbacks.To
		}
	}
}

// rollbackToTell gives the time that a session which is being given box has to be told that its files went back to, or 0.
func (rec Change) rollbackToTell(s *Session, box *Sandbox) Time {
	usedBefore := s.Binding.Ref == box.Ref
	switch {
	case box.Rollbacks.Untold, usedBefore && s.Binding.Rollbacks != box.Rollbacks.Count:
		return box.Rollbacks.To
	case rec.Held(s) == box:
		return s.Binding.RolledBackTo
	}
	return 0
}

// RolledBackSince reports whether the sandbox's disk may have gone back since a command
// was sent to it under b. If so, what the sandbox says of that command proves nothing.
func (r *Record) RolledBackSince(b Binding) bool {
	box := r.Sandbox(b.Ref)
	return box != nil && (box.Rollbacks.Count != b.Rollbacks || box.Run.LostBackTo != 0)
}
