package state

import (
	"slices"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/providers"
)

// Ending is why a session closed.
type Ending string

// Only a Lapsed session can be reopened.
const (
	Released   Ending = "released"
	Lapsed     Ending = "lapsed"
	Terminated Ending = "terminated"
)

// Close ends a session at the given time, and asks for its commands to be killed.
func (rec Change) Close(s *Session, why Ending, at Time) {
	if !s.Open() {
		if s.Ending == Lapsed {
			s.Ending = why
		}
		return
	}
	// A session that lapses with no command to its name has nothing to kill.
	if why != Lapsed || s.Busy || s.Background {
		rec.stopCommands(s, events.StatusCancelled)
	}
	rec.LetGo(s, at)
	s.Ending, s.ClosedAt, s.Busy, s.Background, s.Terminals = why, rec.Now, false, false, nil
}

// Stop asks for the commands of one session to be killed.
type Stop struct {
	Tag    string        `json:"tag"`
	Reason events.Status `json:"reason"`
}

// stopCommands asks for the session's commands to be killed in every sandbox that it has used.
func (rec Change) stopCommands(s *Session, reason events.Status) {
	for _, used := range s.Costs {
		box := rec.Sandbox(Ref{used.Provider, used.SandboxID})
		if box == nil || box.State == providers.Gone || box.State == providers.Broken || slices.ContainsFunc(box.Stops, func(o Stop) bool { return o.Tag == s.Tag }) {
			continue
		}
		if box.State == providers.Running || s.Busy || s.Background {
			box.Stops = lastN(append(box.Stops, Stop{s.Tag, reason}), events.MaxOpenSessions)
		}
	}
}

// Archivable lists the closed sessions that no reading can name any more.
func (r *Record) Archivable() (done []*Session) {
	for _, s := range r.Sessions {
		if !s.Open() && !slices.ContainsFunc(r.Sandboxes, func(b *Sandbox) bool { return b.Meter.Mentions(s.Holder) }) {
			done = append(done, s)
		}
	}
	return done
}

// Final reports whether the session has closed, and can never be reopened.
func (s *Session) Final() bool { return !s.Open() && s.Ending != Lapsed }

// DropArchived removes sessions that have been archived, unless they have changed since.
func (rec Change) DropArchived(archived []*Session) {
	rec.Sessions = slices.DeleteFunc(rec.Sessions, func(s *Session) bool {
		return slices.ContainsFunc(archived, func(a *Session) bool {
			return a.Holder == s.Holder && a.Ending == s.Ending && a.ClosedAt == s.ClosedAt
		})
	})
}
