package store

import (
	"context"
	"sync"
)

// userLocks is a lock for each user, so that a change which is stuck holds up nobody else's.
type userLocks struct {
	mu    sync.Mutex
	locks map[string]*userLock
}

type userLock struct {
	held chan struct{}
	// wanted counts the holder and those who wait. The lock is forgotten at zero.
	wanted int
}

func (u *userLocks) lock(ctx context.Context, userID string) (unlock func(), err error) {
	u.mu.Lock()
	if u.locks == nil {
		u.locks = map[string]*userLock{}
	}
	l := u.locks[userID]
	if l == nil {
		l = &userLock{held: make(chan struct{}, 1)}
		u.locks[userID] = l
	}
	l.wanted++
	u.mu.Unlock()

	leave := func() {
		u.mu.Lock()
		defer u.mu.Unlock()
		if l.wanted--; l.wanted == 0 {
			delete(u.locks, userID)
		}
	}
	select {
	case l.held <- struct{}{}:
		return func() { <-l.held; leave() }, nil
	case <-ctx.Done():
		leave()
		return nil, ctx.Err()
	}
}
