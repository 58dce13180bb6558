package reconcile

import (
	"context"

	"github.com/sandmeter/sandmeter/internal/consumer/state"
	"github.com/sandmeter/sandmeter/internal/consumer/store"
	"github.com/sandmeter/sandmeter/internal/wait"
)

// watch keeps the scheduler in step with the user records.
func (r *Reconciler) watch(ctx context.Context) {
	backoff := wait.Loop.Backoff()
	watcher := store.Watcher{
		Begin: r.scheduler.clear,
		Knows: r.scheduler.has,
		CaughtUp: func() {
			r.scheduler.loaded.Store(true)
			backoff.Reset()
		},
		Record: func(key string, record *state.Record, revision uint64, err error) {
			if err != nil {
				r.log.Error("cannot read a user record, so its sandboxes are not metered here", "error", err)
			}
			r.scheduler.note(key, record, revision, false)
		},
	}
	for ok := true; ok; ok = backoff.Wait(ctx) {
		err := r.store.Records.Watch(ctx, watcher)
		if r.scheduler.loaded.Swap(false) && ctx.Err() == nil {
			r.log.Info("reading the user records again", "reason", err)
		} else {
			backoff.Log(ctx, "reading the user records", err)
		}
	}
}
