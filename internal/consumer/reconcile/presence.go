package reconcile

import (
	"context"

	"github.com/sandmeter/sandmeter/internal/streams"
	"github.com/sandmeter/sandmeter/internal/wait"
)

// announce says that this consumer is alive, and divides each provider's rate limit by the number that are.
func (r *Reconciler) announce(ctx context.Context) {
	for ok := true; ok; ok = wait.For(ctx, streams.PresenceTTL/3) {
		alive, err := r.store.Presence.Announce(ctx)
		if err != nil {
			wait.LogRetry(ctx, "saying that this consumer is alive", err)
			continue
		}
		for _, pool := range r.pools {
			pool.Pacer.Share(alive)
		}
	}
}
