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
)

// turns keeps one user's backlog here, and out of NATS. A stream stores one message at a time in the order of
// arrival, so a thousand writes of one user would otherwise stand before each write of another.
type turns struct {
	mu    sync.Mutex
	lines map[turnKey]*turnLine
	// latest is the last user to ask, at latestAt. Before that, another one asked at previousAt.
	latest               string
	latestAt, previousAt time.Time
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

func newTurns() *turns { return &turns{lines: map[turnKey]*turnLine{}} }

// take waits for a user's turn, which lasts until the returned function is called. If ctx
// ends first it waits no longer, and leaves it to the request itself to fail.
func (t *turns) take(ctx context.Context, key turnKey) (end func()) {
	turn := make(chan struct{})
	t.mu.Lock()
	if key.user != t.latest {
		t.latest, t.previousAt = key.user, t.latestAt
	}
	t.latestAt = time.Now()
	line := t.lines[key]
	if line == nil {
		line = &turnLine{}
		t.lines[key] = line
	}
	line.waiting = append(line.waiting, turn)
	t.serve(key, line)
	t.mu.Unlock()

	select {
	case <-turn:
	case <-ctx.Done():
	}
	return func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		select {
		case <-turn:
			line.active--
		default:
			line.waiting = slices.DeleteFunc(line.waiting, func(other chan struct{}) bool { return other == turn })
		}
		t.serve(key, line)
	}
}

func (t *turns) serve(key turnKey, line *turnLine) {
	othersAt := t.latestAt
	if key.user == t.latest {
		othersAt = t.previousAt
	}
	limit := turnsAlone
	if time.Since(othersAt) < companyWindow {
		limit = turnsInCompany
	}
	for ; line.active < limit && len(line.waiting) > 0; line.waiting = line.waiting[1:] {
		line.active++
		close(line.waiting[0])
	}
	if line.active == 0 {
		delete(t.lines, key)
	}
}

// turn is [turns.take] for a handler.
func (h *handler) turn(ctx context.Context) (end func()) {
	return h.runner.turns.take(ctx, turnKey{user: h.from.UserID, urgent: h.row.urgent})
}
