package commands

import (
	"context"
	"slices"
	"sync"
)

// fits is the rule for everything that users share. Whoever asks may have all but the reserve. Of the
// reserve, a user gets only so much that they hold no more than was free. So with a limit of 100 and a
// reserve of 10, one user stops at 90, a second at 5, a third at 3, and a newcomer still finds room.
func fits(more, held, free, reserve int64) bool {
	return free-more >= reserve || held+more <= free
}

// share divides one limit between users, by [fits]. Of those who wait, whoever holds least goes first.
type share struct {
	limit, reserve int64

	mu      sync.Mutex
	used    int64
	held    map[string]int64
	waiting map[string][]*waiter
}

type waiter struct {
	grant  *grant
	amount int64
	served chan struct{}
}

// newShare keeps a tenth in reserve, and 1 at least.
func newShare(limit int64) *share {
	return &share{limit: limit, reserve: max(limit/10, 1), held: map[string]int64{}, waiting: map[string][]*waiter{}}
}

func (s *share) inUse() int64 {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.used
}

// grant is one command's part of a share. It begins empty.
type grant struct {
	share  *share
	user   string
	amount int64
}

func (s *share) grant(user string) *grant { return &grant{share: s, user: user} }

// try makes the grant this large if there is room now. Making it smaller always works.
func (g *grant) try(amount int64) bool {
	s := g.share
	s.mu.Lock()
	defer s.mu.Unlock()
	amount = s.clamp(amount)
	if amount <= g.amount {
		freed := amount < g.amount
		if s.set(g, amount); freed {
			s.serve()
		}
		return true
	}
	if len(s.waiting[g.user]) > 0 || !s.allows(g, amount) {
		return false
	}
	s.set(g, amount)
	return true
}

// await is try that waits for room. The grant must be empty, or two that wait could hold each other up.
func (g *grant) await(ctx context.Context, amount int64) error {
	if g.try(amount) {
		return nil
	}
	s := g.share
	w := &waiter{grant: g, amount: s.clamp(amount), served: make(chan struct{})}
	s.mu.Lock()
	s.waiting[g.user] = append(s.waiting[g.user], w)
	s.serve()
	s.mu.Unlock()
	select {
	case <-w.served:
		return nil
	case <-ctx.Done():
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.dequeue(w)
	s.set(g, 0) // it may have been served meanwhile
	s.serve()
	return context.Cause(ctx)
}

func (g *grant) release() { g.try(0) }

// clamp lets something that is larger than the limit run by itself, where it would otherwise wait for ever.
func (s *share) clamp(amount int64) int64 { return min(amount, max(s.limit-s.reserve, 1)) }

func (s *share) allows(g *grant, amount int64) bool {
	return fits(amount-g.amount, s.held[g.user], s.limit-s.used, s.reserve)
}

func (s *share) set(g *grant, amount int64) {
	s.used += amount - g.amount
	s.held[g.user] += amount - g.amount
	g.amount = amount
	if s.held[g.user] == 0 {
		delete(s.held, g.user)
	}
}

func (s *share) dequeue(w *waiter) {
	user := w.grant.user
	s.waiting[user] = slices.DeleteFunc(s.waiting[user], func(other *waiter) bool { return other == w })
	if len(s.waiting[user]) == 0 {
		delete(s.waiting, user)
	}
}

// serve hands out whatever has become free.
func (s *share) serve() {
	for {
		var next *waiter
		for user, line := range s.waiting {
			if w := line[0]; s.allows(w.grant, w.amount) && (next == nil || s.held[user] < s.held[next.grant.user]) {
				next = w
			}
		}
		if next == nil {
			return
		}
		s.dequeue(next)
		s.set(next.grant, next.amount)
		close(next.served)
	}
}
