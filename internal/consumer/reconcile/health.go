package reconcile

import (
	"context"
	"time"

	"github.com/sandmeter/sandmeter/internal/consumer/sandboxes"
	"github.com/sandmeter/sandmeter/internal/consumer/state"
	"github.com/sandmeter/sandmeter/internal/wait"
)

// refreshProvider keeps the operator's switch and the count of running sandboxes fresh.
func (r *Reconciler) refreshProvider(ctx context.Context, pool *sandboxes.Pool) {
	for ok := true; ok; ok = wait.For(ctx, time.Second) {
		if sw, err := r.store.Switches.Read(ctx, pool.Name()); err == nil {
			pool.Health.SetSwitch(sw)
		} else {
			wait.LogRetry(ctx, "reading a provider's switch", err)
		}
		pool.Health.SetRunning(r.scheduler.count(pool.Name(), func(*state.Sandbox) bool { return true }))
	}
}
