package sessions

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/sandmeter/sandmeter/internal/consumer/state"
)

type sessionKey struct{ userID, sessionID string }

// leases keeps alive the sessions that have a foreground command on this consumer.
type leases struct {
	mu   sync.Mutex
	kept map[sessionKey]*lease
}

type lease struct {
	commands int
	// boxes counts those that are running, by sandbox.
	boxes map[state.Ref]int
	timer *time.Timer
	// marked means that the record may say Busy because of us.
	marked   bool
	renewing sync.WaitGroup
}

// Keep stops a session from lapsing until the returned function is called. A
// short command costs no write. If ctx has ended by then, the session stays
// marked busy, since the command is being handed over.
func (s *Service) Keep(ctx context.Context, userID, sessionID string) (done func()) {
	key := sessionKey{userID, sessionID}
	s.leases.mu.Lock()
	l := s.leases.kept[key]
	if l == nil {
		l = &lease{boxes: map[state.Ref]int{}}
		l.timer = time.AfterFunc(min(time.Second, s.policy.TouchEvery()), func() { s.renew(context.WithoutCancel(ctx), key, l) })
		if s.leases.kept == nil {
			s.leases.kept = map[sessionKey]*lease{}
		}
		s.leases.kept[key] = l
	}
	l.commands++
	s.leases.mu.Unlock()
	if s.policy.SessionLease < s.policy.TakeoverTime() {
		// So short a lease would not outlast a crash in the command's first moments.
		s.renew(ctx, key, l)
	}
	return func() { s.drop(ctx, key, l) }
}

// RunsIn keeps a sandbox from being paused under a command, should its session move
// to another meanwhile, until the returned function is called. It needs [Service.Keep].
func (s *Service) RunsIn(userID, sessionID string, ref state.Ref) (left func()) {
	s.leases.mu.Lock()
	defer s.leases.mu.Unlock()
	boxes := s.leases.kept[sessionKey{userID, sessionID}].boxes
	boxes[ref]++
	return func() {
		s.leases.mu.Lock()
		defer s.leases.mu.Unlock()
		if boxes[ref]--; boxes[ref] == 0 {
			delete(boxes, ref)
		}
	}
}

func (s *Service) renew(ctx context.Context, key sessionKey, l *lease) {
	s.leases.mu.Lock()
	if l.commands == 0 {
		s.leases.mu.Unlock()
		return
	}
	l.marked = true
	l.renewing.Add(1)
	defer l.renewing.Done()
	l.timer.Reset(s.policy.TouchEvery())
	inUse := slices.Collect(maps.Keys(l.boxes))
	s.leases.mu.Unlock()

	ctx, cancel := context.WithTimeout(ctx, min(s.policy.KeepEvery(), 5*time.Second)+time.Second)
	defer cancel()
	s.markBusy(ctx, key, true, inUse...)
}

func (s *Service) drop(ctx context.Context, key sessionKey, l *lease) {
	s.leases.mu.Lock()
	l.commands--
	last := l.commands == 0
	if last {
		l.timer.Stop()
		delete(s.leases.kept, key)
	}
	marked := l.marked
	s.leases.mu.Unlock()
	if last && marked {
		l.renewing.Wait()
		s.markBusy(ctx, key, false)
	}
}

// markBusy may fail: the next renewal comes well before the lease ends, and a session left marked only lapses a little later.
func (s *Service) markBusy(ctx context.Context, key sessionKey, busy bool, inUse ...state.Ref) {
	err := s.records.ChangeSession(ctx, key.userID, key.sessionID, func(rec state.Change, session *state.Session) {
		session.Busy = busy
		rec.Renew(session)
		for _, ref := range inUse {
			rec.StillUses(session, ref)
		}
	})
	if err != nil {
		s.log.Debug("could not renew a session's lease", "session_id", key.sessionID, "error", err)
	}
}
