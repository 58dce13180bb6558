package state

import (
	"slices"

	"github.com/sandmeter/sandmeter/internal/meter"
)

// Use says that one consumer follows commands of a session in a sandbox.
//
// A session pays for its own commands. If it moves from MIOSA to E2B 1 s into a command
// that takes 15 s, it goes on holding the MIOSA sandbox for the other 14 s, and so pays for both.
type Use struct {
	Ref
	// By names the consumer. If it dies, its word counts no longer than Until.
	By    string `json:"by"`
	Until Time   `json:"until"`
}

// SetUses replaces what one consumer has said of where a session's commands run.
func (rec Change) SetUses(s *Session, by string, refs []Ref) {
	s.Uses = slices.DeleteFunc(s.Uses, func(u Use) bool { return u.By == by || u.Until <= rec.Now })
	for _, ref := range refs {
		s.Uses = append(s.Uses, Use{Ref: ref, By: by, Until: rec.Now.Add(rec.TouchEvery(s) + rec.Policy.TakeoverTime())})
	}
	rec.followUses(s)
}

// usedUntil is how long the session is known to have a command in a sandbox, or 0.
func (s *Session) usedUntil(ref Ref) (until Time) {
	for _, u := range s.Uses {
		if u.Ref == ref {
			until = max(until, u.Until)
		}
	}
	return until
}

// holdings lists the sandboxes that a session pays for: its own, and any that it has moved from with a command still running.
func (r *Record) holdings(s *Session) (held []*Sandbox) {
	for _, used := range s.Costs {
		if box := r.Sandbox(Ref{Provider: used.Provider, ID: used.SandboxID}); box != nil && box.Meter.Held(s.Holder) {
			held = append(held, box)
		}
	}
	return held
}

// followUses has a session hold the sandboxes that it has moved from for as long as it has a command there.
func (rec Change) followUses(s *Session) {
	for _, u := range s.Uses {
		moved := u.Ref != s.Binding.Ref && u.Until > rec.Now && !s.Exhausted && !s.OverLimit
		if box := rec.Sandbox(u.Ref); moved && box != nil && !box.Dead() {
			// If it had let go, the command was under a second old at the move. It pays from the last reading.
			box.Meter.Join(s.Holder, 0)
		}
	}
	for _, box := range rec.holdings(s) {
		if box.Ref != s.Binding.Ref && s.usedUntil(box.Ref) <= rec.Now {
			rec.leave(s, box, rec.Now)
		}
	}
}

// unusedAt is when followUses next has something to do, unless a consumer speaks up first.
func (r *Record) unusedAt(s *Session) Time {
	at := meter.Forever
	for _, box := range r.holdings(s) {
		if box.Ref != s.Binding.Ref {
			at = min(at, max(s.usedUntil(box.Ref), box.Changed))
		}
	}
	return at
}
