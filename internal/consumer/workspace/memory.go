package workspace

import (
	"context"
	"sync"

	"golang.org/x/sync/semaphore"
)

const (
	// A job that needs up to lightJob shares lightPool with others like it, so that no large one holds it up.
	lightJob, lightPool = 8 << 20, 64 << 20
	// heavyPool is there twice: for jobs that a command waits for, and for the rest. It holds one of the largest.
	heavyPool = 160 << 20
)

// memoryFor estimates what a job holds: its manifests, and the bytes on their way.
func memoryFor(paths int, bytes int64) int64 {
	const fixed, perPath, mostInFlight = 2 << 20, 512, 32 << 20
	return min(fixed+int64(paths)*perPath+min(bytes, mostInFlight), heavyPool)
}

// memory bounds what all jobs hold together. Each pool serves jobs in order, and
// a user has one job at a time in a heavy pool, so users take turns.
type memory struct {
	light *semaphore.Weighted
	heavy map[bool]*semaphore.Weighted

	mu    sync.Mutex
	users map[heavyUser]chan struct{}
}

type heavyUser struct {
	userID string
	urgent bool
}

// reservation is one job's part. The zero value is none.
type reservation struct {
	size int64
	free func()
}

func (r *reservation) release() {
	if r.free != nil {
		r.free()
	}
	*r = reservation{}
}

func newMemory() *memory {
	return &memory{
		light: semaphore.NewWeighted(lightPool), users: map[heavyUser]chan struct{}{},
		heavy: map[bool]*semaphore.Weighted{true: semaphore.NewWeighted(heavyPool), false: semaphore.NewWeighted(heavyPool)},
	}
}

// grow makes a reservation at least so large. It gives the old one up first, or two jobs could wait for each other.
func (m *memory) grow(ctx context.Context, r *reservation, userID string, urgent bool, size int64) error {
	if size <= r.size {
		return nil
	}
	r.release()
	pool, leave := m.light, func() {}
	if size > lightJob {
		var err error
		if leave, err = m.enter(ctx, heavyUser{userID: userID, urgent: urgent}); err != nil {
			return err
		}
		pool = m.heavy[urgent]
	}
	if err := pool.Acquire(ctx, size); err != nil {
		leave()
		return err
	}
	r.size, r.free = size, func() {
		pool.Release(size)
		leave()
	}
	return nil
}

func (m *memory) enter(ctx context.Context, user heavyUser) (leave func(), err error) {
	for {
		m.mu.Lock()
		left, taken := m.users[user]
		if !taken {
			left = make(chan struct{})
			m.users[user] = left
		}
		m.mu.Unlock()
		if !taken {
			return func() {
				m.mu.Lock()
				defer m.mu.Unlock()
				delete(m.users, user)
				close(left)
			}, nil
		}
		select {
		case <-left:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}
