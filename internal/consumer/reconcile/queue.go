package reconcile

import (
	"context"
	"sync"
)

// queue is first in, first out. Pushing never blocks: an entry has each piece of work in it at most once.
type queue struct {
	mu     sync.Mutex
	items  []item
	pushed chan struct{}
}

func newQueue() *queue { return &queue{pushed: make(chan struct{}, 1)} }

func (q *queue) push(it item) {
	q.mu.Lock()
	q.items = append(q.items, it)
	q.mu.Unlock()
	select {
	case q.pushed <- struct{}{}:
	default:
	}
}

// pop waits for an item. A queue has one reader.
func (q *queue) pop(ctx context.Context) (item, bool) {
	for ctx.Err() == nil {
		q.mu.Lock()
		if len(q.items) > 0 {
			it := q.items[0]
			q.items = q.items[1:]
			q.mu.Unlock()
			return it, true
		}
		q.mu.Unlock()
		select {
		case <-q.pushed:
		case <-ctx.Done():
		}
	}
	return item{}, false
}
