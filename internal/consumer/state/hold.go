package state

import (
	"slices"
	"time"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/providers"
)

// KeepEvery is how often a running command has to call [Change.Renew].
func (p *Policy) KeepEvery() time.Duration { return p.SessionLease / 4 }

// TouchEvery is often enough for that, and for [Change.StillUses].
func (p *Policy) TouchEvery() time.Duration { return min(p.KeepEvery(), p.IdlePauseAfter/2) }

// NeedsRenewal reports whether the lease might end less than SessionLease after a command that runs now.
func (t Change) NeedsRenewal(s *Session) bool {
	return s.Expires < t.Now.Add(t.Policy.SessionLease+min(t.Policy.KeepEvery(), time.Second))
}

// Renew extends the lease by half as much again as is promised, so that most commands need not write it.
func (t Change) Renew(s *Session) {
	if t.NeedsRenewal(s) {
		s.Expires = t.Now.Add(t.Policy.SessionLease * 3 / 2)
	}
}

// WorkedIn notes that the user's latest files are in a sandbox, unless that is beyond use by now.
func (t Change) WorkedIn(box *Sandbox) {
	if !box.Dead() {
		t.LastWorked = box.Ref
	}
}

// StillUses puts off the pause of a sandbox that an open session has moved from, with a command still running there.
func (t Change) StillUses(s *Session, ref Ref) {
	if box := t.Sandbox(ref); box != nil && ref != s.Binding.Ref && t.Held(s) != nil {
		box.IdleFrom = max(box.IdleFrom, t.Now)
	}
}

// GaveUp reports whether the sandbox that the session last held was terminated or is long gone, and is not where the user last worked.
func (t Change) GaveUp(s *Session) bool {
	box := t.Sandbox(s.Binding.Ref)
	return t.LastWorked != s.Binding.Ref && (box == nil || box.DoomedBy != "")
}

// Bind makes the session hold a sandbox from the given time. It reports false
// if the sandbox has stopped being usable since it was made ready.
func (t Change) Bind(s *Session, b Binding, from Time) bool {
	box := t.Sandbox(b.Ref)
	if box == nil || box.Dead() || !box.Running(t.Now) || t.pausing(box) {
		return false
	}
	b.LeftBehind = t.leftBehind(s, b.Ref)
	if t.Held(s) != box {
		t.LetGo(s, t.Now)
		box.Meter.Join(s.Holder, from)
		t.read(box)
	}
	s.Binding, s.CameFrom, t.LastWorked = b, Ref{}, b.Ref
	s.Binds++
	s.cost(b.Ref)
	box.Fresh, box.NeedsProbe, box.WokeUnready, box.WantedUntil, box.StopAsked = false, false, false, 0, 0
	if box.Role == Retired && t.Current(box.Provider) == nil {
		box.Role = Current // it works after all, and nothing has taken its place
	}
	t.Renew(s)
	return true
}

// leftBehind names the sandbox whose files the session will miss in next.
func (t Change) leftBehind(s *Session, next Ref) Ref {
	if s.Binding.Ref == next && t.Held(s) != nil {
		return s.Binding.LeftBehind
	}
	for _, earlier := range []Ref{s.Binding.Ref, s.CameFrom, t.LastWorked} {
		if earlier != next && earlier != (Ref{}) {
			return earlier
		}
	}
	return Ref{}
}

// LetGo ends the session's hold on its sandbox, if it has one.
func (t Change) LetGo(s *Session, at Time) {
	box := t.Held(s)
	if box == nil {
		return
	}
	box.Meter.Leave(s.Holder, at)
	box.IdleFrom = max(box.IdleFrom, at)
	t.oweCost(box)
	t.read(box)
}

// Close ends a session at the given time, and asks for its commands to be killed.
func (t Change) Close(s *Session, why Ending, at Time) {
	if !s.Open() {
		if s.Ending == Lapsed {
			s.Ending = why
		}
		return
	}
	// A session that lapses with no command to its name has nothing to kill.
	if why != Lapsed || s.Busy || s.Background {
		t.stop(s, events.StatusCancelled)
	}
	t.LetGo(s, at)
	s.Ending, s.ClosedAt, s.Busy, s.Background, s.Terminals = why, t.Now, false, false, nil
}

// stop asks for the session's commands to be killed in every sandbox that it has used.
func (t Change) stop(s *Session, reason events.Status) {
	for _, used := range s.Costs {
		box := t.Sandbox(Ref{used.Provider, used.SandboxID})
		if box == nil || box.State == providers.Gone || box.State == providers.Broken || slices.ContainsFunc(box.Stops, func(o Stop) bool { return o.Tag == s.Tag }) {
			continue
		}
		if box.State == providers.Running || s.Busy || s.Background {
			box.Stops = lastN(append(box.Stops, Stop{s.Tag, reason}), events.MaxOpenSessions)
		}
	}
}

// AddTerminal counts a terminal against the session's limit.
func (s *Session) AddTerminal(id string) error {
	if slices.Contains(s.Terminals, id) {
		return nil
	}
	if len(s.Terminals) >= events.MaxTerminals {
		return events.Errorf(events.CodeLimitExceeded, "session %s has %d terminals, which is the limit; end one", s.ID, len(s.Terminals))
	}
	s.Terminals = append(s.Terminals, id)
	return nil
}

// RemoveTerminal undoes AddTerminal.
func (s *Session) RemoveTerminal(id string) {
	s.Terminals = slices.DeleteFunc(s.Terminals, func(t string) bool { return t == id })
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
