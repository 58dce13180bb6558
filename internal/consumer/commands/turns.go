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
	users map[string]*userTurns
	// latest is the last user to ask, at latestAt. Before that, another one asked at previousAt.
	latest               string
	latestAt, previousAt time.Time
}

type userTurns struct {
	active int
	line   []chan struct{}
}

func newTurns() *turns { return &turns{users: map[string]*userTurns{}} }

// take waits for a user's turn, which lasts until the returned function is called. If ctx
// ends first it waits no longer, and leaves it to the request itself to fail.
func (t *turns) take(ctx context.Context, user string) (end func()) {
	turn := make(chan struct{})
	t.mu.Lock()
	if user != t.latest {
		t.latest, t.previousAt = user, t.latestAt
	}
	t.latestAt = time.Now()
	u := t.users[user]
	if u == nil {
		u = &userTurns{}
		t.users[user] = u
	}
	u.line = append(u.line, turn)
	t.serve(user, u)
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
			u.active--
		default:
			u.line = slices.DeleteFunc(u.line, func(other chan struct{}) bool { return other == turn })
		}
		t.serve(user, u)
	}
}

func (t *turns) serve(user string, u *userTurns) {
	othersAt := t.latestAt
	if user == t.latest {
		othersAt = t.previousAt
	}
	limit := turnsAlone
	if time.Since(othersAt) < companyWindow {
		limit = turnsInCompany
	}
	for ; u.active < limit && len(u.line) > 0; u.line = u.line[1:] {
		u.active++
		close(u.line[0])
	}
	if u.active == 0 {
		delete(t.users, user)
	}
}

// turn is [turns.take] for a handler. An urgent command waits for no turn.
func (h *handler) turn(ctx context.Context) (end func()) {
	if h.row.urgent {
		return func() {}
	}
	return h.runner.turns.take(ctx, h.from.UserID)
}
