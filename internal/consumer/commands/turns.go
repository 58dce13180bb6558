package commands

import (
	"context"
	"slices"
	"sync"
	"time"
)

const (
	// A user has turnsAlone requests to NATS under way, or turnsInCompany while others have made one within companyWindow.
	turnsAlone     = 256
	turnsInCompany = 2
	companyWindow  = time.Second
	// Beside a user who has no backlog, a turn that kept NATS busy for 2 ms is passed on only 6 ms later.
	restFactor  = 3
	longestRest = 250 * time.Millisecond
)

// turns keeps one user's backlog here, and out of NATS. A stream stores one message at a time in the order of
// arrival, so a thousand writes of one user would otherwise stand before each write of another.
type turns struct {
	mu    sync.Mutex
	lines map[turnKey]*turnLine
	// anybody is who asked for a turn, and light who asked with nothing else under way.
	anybody, light visitors
	// quickest is the shortest request so far. That much of each is distance, and keeps nobody busy.
	quickest time.Duration
}

// turnKey gives a user's urgent commands a line of their own, so that no cancel waits behind the work that it is to end.
type turnKey struct {
	user   string
	urgent bool
}

type turnLine struct {
	active  int
	waiting []chan struct{}
}

// visitors remembers the latest user, and when the one before was there.
type visitors struct {
	latest               string
	latestAt, previousAt time.Time
}

func (v *visitors) add(user string) {
	if user != v.latest {
		v.latest, v.previousAt = user, v.latestAt
	}
	v.latestAt = time.Now()
}

// besides reports whether anybody else was there within companyWindow.
func (v *visitors) besides(user string) bool {
	if user == v.latest {
		return time.Since(v.previousAt) < companyWindow
	}
	return time.Since(v.latestAt) < companyWindow
}

func newTurns() *turns { return &turns{lines: map[turnKey]*turnLine{}, quickest: time.Hour} }

// take waits for a user's turn, which lasts until the returned function is called. If ctx
// ends first it waits no longer, and leaves it to the request itself to fail.
func (t *turns) take(ctx context.Context, key turnKey) (end func()) {
	turn := make(chan struct{})
	line := t.join(key, turn)
	select {
	case <-turn:
	case <-ctx.Done():
	}
	began := time.Now()
	return func() {
		took := time.Since(began)
		t.mu.Lock()
		defer t.mu.Unlock()
		select {
		case <-turn:
		default:
			line.waiting = slices.DeleteFunc(line.waiting, func(other chan struct{}) bool { return other == turn })
			return
		}
		if ctx.Err() == nil {
			t.quickest = min(t.quickest, took)
		}
		if len(line.waiting) == 0 || !t.light.besides(key.user) {
			t.passOn(key, line)
			return
		}
		time.AfterFunc(min(restFactor*(took-t.quickest), longestRest), func() {
			t.mu.Lock()
			defer t.mu.Unlock()
			t.passOn(key, line)
		})
	}
}

func (t *turns) join(key turnKey, turn chan struct{}) *turnLine {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.anybody.add(key.user)
	line := t.lines[key]
	if line == nil {
		line = &turnLine{}
		t.lines[key] = line
		t.light.add(key.user)
	}
	line.waiting = append(line.waiting, turn)
	t.serve(key, line)
	return line
}

func (t *turns) passOn(key turnKey, line *turnLine) {
	line.active--
	if t.serve(key, line); line.active == 0 {
		delete(t.lines, key)
	}
}

func (t *turns) serve(key turnKey, line *turnLine) {
	limit := turnsAlone
	if t.anybody.besides(key.user) {
		limit = turnsInCompany
	}
	for ; line.active < limit && len(line.waiting) > 0; line.waiting = line.waiting[1:] {
		line.active++
		close(line.waiting[0])
	}
}

// turn is [turns.take] for a handler.
func (h *handler) turn(ctx context.Context) (end func()) {
	return h.runner.turns.take(ctx, turnKey{user: h.from.UserID, urgent: h.row.urgent})
}
