package workspace

import (
	"context"
	"sync"

	"golang.org/x/sync/semaphore"
)

const (
	// A job that needs up to lightJob shares lightPool with others like it, so that no large one holds it up.
	lightJob, lightPool = 8 << 20, 48 << 20
	// awaitedPool is for larger jobs that a command waits for, and backgroundPool for the rest. Only the first holds
	// one of the largest, so it also takes a job that is too large for the second.
	awaitedPool, backgroundPool = 128 << 20, 64 << 20
)

// memoryFor estimates what a job holds: its manifests, and the bytes on their way. With 240,000 files, a first
// checkpoint holds about 60 MiB, and one in which every file has changed about 110 MiB.
func memoryFor(paths int, bytes int64) int64 {
	const fixed, perPath, mostInFlight = 2 << 20, 288, 32 << 20
	return min(fixed+int64(paths)*perPath+min(bytes, mostInFlight), awaitedPool)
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
		heavy: map[bool]*semaphore.Weighted{true: semaphore.NewWeighted(awaitedPool), false: semaphore.NewWeighted(backgroundPool)},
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
		urgent = urgent || size > backgroundPool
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
