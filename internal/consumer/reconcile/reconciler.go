// Package reconcile does the work that no command waits for: it meters, lapses
// leases, pauses idle sandboxes, sends readings to the usage stream, and holds
// the records against the providers' lists.
//
// Every consumer runs the same loops over the same records, and work is claimed
// by compare-and-set. What is kept in memory only says when to look at a
// record, so a crash loses nothing.
package reconcile

import (
	"context"
	"errors"
	"log/slog"
	"sync"

	"github.com/nats-io/nats.go/jetstream"
	"github.com/prometheus/client_golang/prometheus"

	"github.com/sandmeter/sandmeter/internal/consumer/sandboxes"
	"github.com/sandmeter/sandmeter/internal/consumer/state"
	"github.com/sandmeter/sandmeter/internal/consumer/store"
	"github.com/sandmeter/sandmeter/internal/consumer/workspace"
	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/streams"
)

// Options is what a Reconciler is made of.
type Options struct {
	JetStream  jetstream.JetStream
	Store      *store.Store
	Pools      sandboxes.Pools
	Workspaces *workspace.Service
	Policy     *state.Policy
	// Serving says why commands cannot be stored, taken or answered, or gives nil. No lease lapses meanwhile. It must not block.
	Serving func() error
	Log     *slog.Logger
	Metrics prometheus.Registerer
}

// Reconciler is one consumer's background work.
type Reconciler struct {
	store      *store.Store
	pools      sandboxes.Pools
	workspaces *workspace.Service
	policy     *state.Policy
	log        *slog.Logger
	scheduler  *scheduler
	outbox     *outbox
	uptime     *uptime
}

// New does no I/O. Nothing is metered until Run is called.
func New(o Options) *Reconciler {
	r := &Reconciler{
		store: o.Store, pools: o.Pools, workspaces: o.Workspaces, policy: o.Policy, log: o.Log,
		outbox: &outbox{records: o.Store.Records, labels: o.Store.Labels, usage: streams.Open(o.JetStream, events.StreamUsage), log: o.Log},
	}
	r.uptime = &uptime{now: o.Store.Records.Now, serving: func() bool {
		return r.scheduler.loaded.Load() && !o.Store.Records.Stalled() && o.Serving() == nil
	}}
	r.scheduler = newScheduler(o.Policy, o.Pools, o.Store.Records.Now, r.uptime.since)
	o.Store.Records.OnChange(func(key string, record *state.Record, revision uint64) { r.scheduler.note(key, record, revision, true) })
	registerMetrics(o.Metrics, r.scheduler, o.Pools)
	return r
}

// Run works until ctx ends.
func (r *Reconciler) Run(ctx context.Context) {
	var wg sync.WaitGroup
	defer r.scheduler.clear()
	defer wg.Wait()
	ticks := &ticker{store: r.store, records: r.store.Records, pools: r.pools, scheduler: r.scheduler, outbox: r.outbox}
	wg.Go(func() { r.watch(ctx) })
	wg.Go(func() { r.announce(ctx) })
	wg.Go(func() { r.uptime.run(ctx) })
	wg.Go(func() { ticks.run(ctx) })
	wg.Go(func() { newBudgetGuard(r.store.Records, r.pools, r.scheduler, r.log).run(ctx) })
	if r.policy.Checkpoints {
		erasures := &taskLane{records: r.store.Records, workspaces: r.workspaces, scheduler: r.scheduler, kind: state.Erase}
		wg.Go(func() { erasures.run(ctx) })
	}
	for _, pool := range r.pools {
		wg.Go(func() { r.refreshProvider(ctx, pool) })
		wg.Go(func() { newSweeper(r.store, pool, r.scheduler, r.policy, r.log).run(ctx) })
		for _, kind := range state.TaskKinds() {
			lane := &taskLane{records: r.store.Records, pool: pool, workspaces: r.workspaces, scheduler: r.scheduler, kind: kind}
			wg.Go(func() { lane.run(ctx) })
		}
	}
}

// Ready says why sessions cannot be served or metered, or gives nil.
func (r *Reconciler) Ready() error {
	if !r.scheduler.loaded.Load() {
		return errors.New("still reading the user records")
	}
	if stall := r.outbox.stalled.Load(); stall.ongoing() {
		return stall.err
	}
	return nil
}

// UsageBackedUp reports whether readings have gone unsent for so long that no session may open.
func (r *Reconciler) UsageBackedUp() bool { return r.outbox.stalled.Load().backedUp() }
