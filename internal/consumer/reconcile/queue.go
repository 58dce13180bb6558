package reconcile

import (
	"context"
	"sync"
)

// workersPerUser is how many of a queue's workers one user can occupy, however many of their sandboxes hang.
const workersPerUser = 8

// queue serves users in turn, and each user's work in order. Pushing never
// blocks: the scheduler has each piece of work in it at most once.
type queue struct {
	mu    sync.Mutex
	users map[string]*backlog
	// next has the users who have work and may start more of it.
	next    []*backlog
	changed chan struct{}
}

// backlog is one user's part of a queue.
type backlog struct {
	items  []item
	active int
	listed bool
}

func newQueue() *queue { return &queue{users: map[string]*backlog{}, changed: make(chan struct{}, 1)} }

func (q *queue) push(it item) {
	q.mu.Lock()
	defer q.mu.Unlock()
	b := q.users[it.userID]
	if b == nil {
		b = &backlog{}
		q.users[it.userID] = b
	}
	b.items = append(b.items, it)
	q.list(b)
}

func (q *queue) list(b *backlog) {
	if b.listed || len(b.items) == 0 || b.active >= workersPerUser {
		return
	}
	b.listed, q.next = true, append(q.next, b)
	select {
	case q.changed <- struct{}{}:
	default:
	}
}

// pop waits for an item, which counts against its user until finish is called. A queue has one reader.
func (q *queue) pop(ctx context.Context) (item, bool) {
	for ctx.Err() == nil {
		if it, ok := q.take(); ok {
			return it, true
		}
		select {
		case <-q.changed:
		case <-ctx.Done():
		}
	}
	return item{}, false
}

func (q *queue) take() (item, bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if len(q.next) == 0 {
		return item{}, false
	}
	b := q.next[0]
	it := b.items[0]
	q.next, b.items, b.listed = q.next[1:], b.items[1:], false
	b.active++
	q.list(b)
	return it, true
}

func (q *queue) finish(it item) {
	q.mu.Lock()
	defer q.mu.Unlock()
	b := q.users[it.userID]
	if b.active--; b.active == 0 && len(b.items) == 0 {
		delete(q.users, it.userID)
	}
	q.list(b)
}
