package reconcile

import (
	"context"
	"time"

	"github.com/sandmeter/sandmeter/internal/consumer/state"
	"github.com/sandmeter/sandmeter/internal/consumer/store"
	"github.com/sandmeter/sandmeter/internal/wait"
)

// watch keeps the scheduler in step with the user records.
func (r *Reconciler) watch(ctx context.Context) {
	watcher := store.Watcher{
		Begin: r.scheduler.clear,
		Knows: r.scheduler.has,
		CaughtUp: func() {
			r.scheduler.upSince.Store(int64(r.store.Records.Now()))
			r.scheduler.loaded.Store(true)
		},
		Record: func(key string, record *state.Record, revision uint64, err error) {
			if err != nil {
				r.log.Error("cannot read a user record, so its sandboxes are not metered here", "key", key, "error", err)
			}
			r.scheduler.note(key, record, revision, false)
		},
	}
	for ok := true; ok; ok = wait.For(ctx, 250*time.Millisecond) {
		err := r.store.Records.Watch(ctx, watcher)
		if r.scheduler.loaded.Swap(false) && ctx.Err() == nil {
			r.log.Info("reading the user records again", "reason", err)
		}
	}
}
