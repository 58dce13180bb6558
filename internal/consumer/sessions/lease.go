package sessions

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/sandmeter/sandmeter/internal/consumer/state"
)

// firstNote is how long a command runs before its session's record hears of it. A shorter one costs no write.
const firstNote = time.Second

type sessionKey struct{ userID, sessionID string }

// leases has the sessions that have a command on this consumer.
type leases struct {
	// self names this consumer in the records.
	self string
	mu   sync.Mutex
	kept map[sessionKey]*lease
}

// lease is one session's commands on this consumer. All but key and writing is guarded by leases.mu.
type lease struct {
	key sessionKey
	// foreground counts the commands that keep the session open, and boxes all that are running, by sandbox.
	foreground int
	boxes      map[state.Ref]int
	// noted is what the record may say because of us, and written when it last took that.
	noted   activity
	written time.Time
	// timer writes the next note at due, and every is the time between notes.
	timer *time.Timer
	due   time.Time
	every time.Duration
	// writing keeps the notes in order.
	writing sync.Mutex
}

// activity is what a session's record is told of its commands on this consumer.
type activity struct {
	busy bool
	uses []state.Ref
}

func (a activity) equal(b activity) bool { return a.busy == b.busy && slices.Equal(a.uses, b.uses) }

func (l *lease) activity() activity {
	byName := func(a, b state.Ref) int { return cmp.Compare(a.String(), b.String()) }
	return activity{busy: l.foreground > 0, uses: slices.SortedFunc(maps.Keys(l.boxes), byName)}
}

func (l *lease) idle() bool { return l.foreground == 0 && len(l.boxes) == 0 }

// noteWithin brings the next note forward, if need be.
func (l *lease) noteWithin(d time.Duration) {
	if at := time.Now().Add(d); l.due.IsZero() || at.Before(l.due) {
		l.due = at
		l.timer.Reset(d)
	}
}

// Keep stops a session from lapsing until the returned function is called. If ctx
// has ended by then, the session stays marked busy, since the command is being handed over.
func (s *Service) Keep(ctx context.Context, userID, sessionID string) (done func()) {
	l := s.changeLease(ctx, sessionKey{userID, sessionID}, func(l *lease) { l.foreground++ })
	if s.policy.SessionLease < s.policy.TakeoverTime() {
		// So short a lease would not outlast a crash in the command's first moments.
		s.note(ctx, l)
	}
	return func() { s.commandEnded(ctx, l, func() { l.foreground-- }) }
}

// keepClosely is for a session whose own lease is as short as that, which Keep cannot know.
func (s *Service) keepClosely(ctx context.Context, userID string, session *state.Session) {
	if session.Lease == 0 || session.Lease >= s.policy.TakeoverTime() {
		return
	}
	s.leases.mu.Lock()
	l := s.leases.kept[sessionKey{userID, session.ID}]
	s.leases.mu.Unlock()
	if l != nil {
		s.note(ctx, l)
	}
}

// RunsIn has a session pay for a sandbox, should it move to another meanwhile, until the returned
// function is called. That also keeps the sandbox from being paused. It does not keep the session open.
func (s *Service) RunsIn(ctx context.Context, userID, sessionID string, ref state.Ref) (left func()) {
	l := s.changeLease(ctx, sessionKey{userID, sessionID}, func(l *lease) { l.boxes[ref]++ })
	return func() {
		s.commandEnded(ctx, l, func() {
			if l.boxes[ref]--; l.boxes[ref] == 0 {
				delete(l.boxes, ref)
			}
		})
	}
}

// changeLease adds a command to a session's lease, and sees to it that the record hears of it in time.
func (s *Service) changeLease(ctx context.Context, key sessionKey, add func(*lease)) *lease {
	s.leases.mu.Lock()
	defer s.leases.mu.Unlock()
	l := s.leases.kept[key]
	if l == nil {
		l = &lease{key: key, boxes: map[state.Ref]int{}, every: s.policy.TouchEvery()}
		l.timer = time.AfterFunc(l.every, func() { s.note(context.WithoutCancel(ctx), l) })
		s.leases.kept[key] = l
	}
	add(l)
	if (l.foreground > 0 && !l.noted.busy) || len(l.boxes) > len(l.noted.uses) || l.due.IsZero() {
		l.noteWithin(min(firstNote, l.every))
	}
	return l
}

// commandEnded takes a command off its lease, and takes back what the record was told because of it.
func (s *Service) commandEnded(ctx context.Context, l *lease, remove func()) {
	s.leases.mu.Lock()
	remove()
	outdated := (l.noted.busy && l.foreground == 0) || slices.ContainsFunc(l.noted.uses, func(ref state.Ref) bool { return l.boxes[ref] == 0 })
	if outdated && l.foreground > 0 {
		// Most likely that is this very command, whose end is about to write a note anyway.
		l.noteWithin(50 * time.Millisecond)
		outdated = false
	}
	s.leases.mu.Unlock()
	if outdated {
		s.note(ctx, l)
	}

	// The lease is kept until its last note is written, or that could undo the first note of the next.
	s.leases.mu.Lock()
	defer s.leases.mu.Unlock()
	if l.idle() && s.leases.kept[l.key] == l {
		l.timer.Stop()
		delete(s.leases.kept, l.key)
	}
}

// note tells the session's record what runs here now. It may fail: the next note
// comes well before the lease ends, and what is left standing expires by itself.
func (s *Service) note(ctx context.Context, l *lease) {
	l.writing.Lock()
	defer l.writing.Unlock()
	s.leases.mu.Lock()
	before, now := l.noted, l.activity()
	l.noted, l.due = now, time.Time{}
	every, age := l.every, time.Since(l.written)
	needless := now.equal(before) && (l.idle() || age < every/2)
	if needless && !l.idle() {
		l.noteWithin(every - age)
	}
	s.leases.mu.Unlock()
	if needless {
		return
	}

	ctx, cancel := context.WithTimeout(ctx, min(every, 5*time.Second)+time.Second)
	defer cancel()
	err := s.records.ChangeSession(ctx, l.key.userID, l.key.sessionID, func(rec state.Change, session *state.Session) {
		if now.busy || before.busy {
			session.Busy = now.busy
			rec.Renew(session)
		}
		rec.SetUses(session, s.leases.self, now.uses)
		every = rec.TouchEvery(session)
	})
	if err != nil {
		s.log.Debug("could not renew a session's lease", "session_id", l.key.sessionID, "error", err)
	}

	s.leases.mu.Lock()
	defer s.leases.mu.Unlock()
	l.every, l.written = every, time.Now()
	if err != nil {
		l.written = time.Time{}
	}
	if !l.idle() {
		l.noteWithin(every)
	}
}
