package reconcile

import (
	"context"
	"sync"
	"time"

	"github.com/sandmeter/sandmeter/internal/consumer/state"
	"github.com/sandmeter/sandmeter/internal/wait"
)

const (
	heartbeat = 250 * time.Millisecond
	// frozenAfter is a gap between heartbeats that shows that the process, or its machine, stood still.
	frozenAfter = time.Second
)

// uptime knows since when this consumer has been able to serve commands without a
// break. A session may have been silent before then only because we were, so its lease is not held against it.
type uptime struct {
	now func() state.Time
	// serving reports whether commands can be stored, taken and answered just now.
	serving func() bool

	mu            sync.Mutex
	began, latest state.Time
}

// since is now during an outage. It looks for itself, because after a freeze a lease's timer may fire before the heartbeat's.
func (u *uptime) since() state.Time {
	serving := u.serving()
	u.mu.Lock()
	defer u.mu.Unlock()
	now := u.now()
	if !serving || now > u.latest.Add(frozenAfter) {
		u.began = now
	}
	u.latest = now
	return u.began
}

func (u *uptime) run(ctx context.Context) {
	for ok := true; ok; ok = wait.For(ctx, heartbeat) {
		u.since()
	}
}
