package reconcile

import (
	"context"
	"log/slog"

	lru "github.com/hashicorp/golang-lru/v2"
	"golang.org/x/sync/errgroup"

	"github.com/sandmeter/sandmeter/internal/consumer/sandboxes"
	"github.com/sandmeter/sandmeter/internal/consumer/state"
	"github.com/sandmeter/sandmeter/internal/consumer/store"
	"github.com/sandmeter/sandmeter/internal/providers"
	"github.com/sandmeter/sandmeter/internal/wait"
)

// budgetGuard ends the commands of sessions that reach a budget or a limit while
// records can be read but not written, as when NATS is full. It is the one thing done to a
// sandbox with no stored intent. That is safe because the next write comes to the
// same conclusion from the same record: see [state.Change.CatchUpLimits].
type budgetGuard struct {
	records   *store.Records
	pools     sandboxes.Pools
	scheduler *scheduler
	log       *slog.Logger
	// tried is when each stop may be tried again. A done one is not, and the record lists it until it can be written.
	tried *lru.Cache[stopIn, stopTry]
}

type stopIn struct {
	ref state.Ref
	tag string
}

type stopTry struct {
	failures int
	next     state.Time
	done     bool
}

func newBudgetGuard(records *store.Records, pools sandboxes.Pools, s *scheduler, log *slog.Logger) *budgetGuard {
	tried, _ := lru.New[stopIn, stopTry](65536) // fails only for a size below 1
	return &budgetGuard{records: records, pools: pools, scheduler: s, log: log, tried: tried}
}

func (g *budgetGuard) run(ctx context.Context) {
	ctx = providers.InLane(ctx, providers.Urgent)
	var kills errgroup.Group
	kills.SetLimit(taskWorkers)
	defer kills.Wait() //nolint:errcheck // no worker returns an error
	for wait.For(ctx, 2*heartbeat) {
		if !g.records.Stalled() {
			continue
		}
		g.scheduler.each(func(record *state.Record) {
			if known := (state.Change{Record: record, Policy: g.records.Policy(), Now: g.records.Now()}); known.OwesStops() {
				g.enforce(ctx, &kills, record.UserID)
			}
		})
	}
}

func (g *budgetGuard) enforce(ctx context.Context, kills *errgroup.Group, userID string) {
	// Only the stored record will do: another consumer may have raised the budget.
	rec, err := g.records.Preview(ctx, userID)
	if err != nil {
		return
	}
	for _, box := range rec.Sandboxes {
		pool := g.pools[box.Provider]
		if pool == nil || !box.Running(rec.Now) {
			continue
		}
		for _, stop := range box.Stops {
			key := stopIn{ref: box.Ref, tag: stop.Tag}
			if try, _ := g.tried.Get(key); !try.done && try.next <= rec.Now {
				g.tried.Add(key, stopTry{failures: try.failures, next: rec.Now.Add(rec.Policy.ClaimFor(state.Kill))})
				kills.Go(func() error {
					g.kill(ctx, pool, key, stop, try.failures)
					return nil
				})
			}
		}
	}
}

func (g *budgetGuard) kill(ctx context.Context, pool *sandboxes.Pool, key stopIn, stop state.Stop, failures int) {
	callCtx, cancel := context.WithTimeout(ctx, g.records.Policy().ClaimFor(state.Kill))
	defer cancel()
	err := pool.Box(key.ref.ID).KillSession(callCtx, stop.Tag, stop.Reason)
	g.tried.Add(key, stopTry{failures: failures + 1, next: g.records.Now().Add(wait.Task.Delay(failures)), done: err == nil})
	if err != nil {
		wait.LogRetry(ctx, "ending a session's commands while records cannot be written", err)
		return
	}
	g.log.Warn("ended a session's commands while records cannot be written", "provider", key.ref.Provider, "sandbox_id", key.ref.ID, "reason", stop.Reason)
}
