package state

import (
	"cmp"
	"time"

	"github.com/sandmeter/sandmeter/internal/meter"
)

// TouchEvery is how often a running command has to call [Change.Renew] and [Change.SetUses], if its session has no lease of its own.
func (p *Policy) TouchEvery() time.Duration { return min(p.SessionLease/4, p.IdlePauseAfter/2) }

// TouchEvery is the same for a given session.
func (rec Change) TouchEvery(s *Session) time.Duration {
	return min(rec.Policy.TouchEvery(), rec.lease(s)/4)
}

func (rec Change) lease(s *Session) time.Duration { return cmp.Or(s.Lease, rec.Policy.SessionLease) }

// leaseSlack is what a renewal adds to the lease, so that most commands need not write one.
func (rec Change) leaseSlack(s *Session) time.Duration {
	return min(rec.lease(s), rec.Policy.SessionLease) / 2
}

// NeedsRenewal reports whether the session might lapse less than its lease after a command that runs now.
func (rec Change) NeedsRenewal(s *Session) bool {
	return s.Expires < rec.Now.Add(rec.lease(s)+min(rec.leaseSlack(s)/2, time.Second))
}

// Renew extends the lease, if it needs that.
func (rec Change) Renew(s *Session) {
	if rec.NeedsRenewal(s) {
		s.Expires = rec.Now.Add(rec.lease(s) + rec.leaseSlack(s))
	}
}

// TakeoverTime is how long another consumer may need to pick up a dead one's command.
func (p *Policy) TakeoverTime() time.Duration { return 2*p.AckWait + 2*time.Second }

// lapseAt is when a session lapses. One with a command running has the time to be taken over after a crash.
//
// upSince is when our last outage ended. A session that has not been renewed since may have commands
// in the queue, or an agent that could send none, so it has a lease and a takeover's time from then.
func (rec Change) lapseAt(s *Session, upSince Time) Time {
	at, lease := s.Expires, rec.lease(s)
	if s.Busy {
		at = at.Add(rec.Policy.TakeoverTime())
	}
	if renewed := s.Expires.Add(-lease - rec.leaseSlack(s)); renewed < upSince {
		// However long its own lease, so that daily restarts keep no session for ever.
		at = max(at, upSince.Add(max(min(lease, rec.Policy.SessionLease), rec.Policy.TakeoverTime())))
	}
	return at
}

// RefreshAt is when what the session has in expiring keys has to be written again.
func (s *Session) RefreshAt() Time {
	if s.Setup == "" && s.Labels == "" {
		return meter.Forever
	}
	return s.SetupSaved.Add(setupRefresh)
}

// Refreshed records that this has been done.
func (rec Change) Refreshed(s *Session) { s.SetupSaved = rec.Now }
