package state

import (
	"time"

	"github.com/sandmeter/sandmeter/internal/meter"
)

// KeepEvery is how often a running command has to call [Change.Renew].
func (p *Policy) KeepEvery() time.Duration { return p.SessionLease / 4 }

// TouchEvery is often enough for that, and for [Change.StillUses].
func (p *Policy) TouchEvery() time.Duration { return min(p.KeepEvery(), p.IdlePauseAfter/2) }

// NeedsRenewal reports whether the lease might end less than SessionLease after a command that runs now.
func (rec Change) NeedsRenewal(s *Session) bool {
	return s.Expires < rec.Now.Add(rec.Policy.SessionLease+min(rec.Policy.KeepEvery(), time.Second))
}

// Renew extends the lease by half as much again as is promised, so that most commands need not write it.
func (rec Change) Renew(s *Session) {
	if rec.NeedsRenewal(s) {
		s.Expires = rec.Now.Add(rec.Policy.SessionLease * 3 / 2)
	}
}

// TakeoverTime is how long another consumer may need to pick up a dead one's command.
func (p *Policy) TakeoverTime() time.Duration { return 2*p.AckWait + 2*time.Second }

// lapseAt gives a session with a command running the time to be taken over after a crash or an outage.
func (rec Change) lapseAt(s *Session, upSince Time) Time {
	if s.Busy {
		return max(s.Expires, upSince).Add(rec.Policy.TakeoverTime())
	}
	return s.Expires
}

// RefreshAt is when the session's stored env has to be written again.
func (s *Session) RefreshAt() Time {
	if s.Setup == "" {
		return meter.Forever
	}
	return s.SetupSaved.Add(setupRefresh)
}
