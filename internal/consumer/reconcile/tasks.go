package reconcile

import (
	"context"

	"golang.org/x/sync/errgroup"

	"github.com/sandmeter/sandmeter/internal/consumer/sandboxes"
	"github.com/sandmeter/sandmeter/internal/consumer/state"
	"github.com/sandmeter/sandmeter/internal/consumer/store"
	"github.com/sandmeter/sandmeter/internal/providers"
	"github.com/sandmeter/sandmeter/internal/wait"
)

const taskWorkers = 64

// leave is the part of the background burst that each task leaves to those that matter more.
// What keeps sandboxes alive or stops their cost goes first; polling takes only what is spare.
var leave = map[state.TaskKind]float64{state.Find: 0.05, state.Check: 0.1, state.Cost: 0.25, state.Poll: 0.75}

// taskLane starts one kind of task at one provider. Each kind has its own
// workers, so reads that hang never hold up a pause.
type taskLane struct {
	records   *store.Records
	pool      *sandboxes.Pool
	scheduler *scheduler
	kind      state.TaskKind
}

func (l *taskLane) run(ctx context.Context) {
	lane := providers.Background
	if l.kind == state.Kill {
		lane = providers.Urgent
	}
	ctx = providers.InLane(ctx, lane)
	queue := l.scheduler.tasks[laneKey{provider: l.pool.Name(), kind: l.kind}]
	var workers errgroup.Group
	workers.SetLimit(taskWorkers)
	defer workers.Wait() //nolint:errcheck // no worker returns an error
	for {
		it, ok := queue.pop(ctx)
		if !ok {
			return
		}
		if l.scheduler.due(it) == nil {
			l.scheduler.done(it, nil)
			queue.finish(it)
			continue
		}
		if lane == providers.Background && l.pool.Pacer.Admit(ctx, leave[l.kind]) != nil {
			return
		}
		// The next admission waits for this claim, and so sees the request that follows it.
		claimed := make(chan struct{})
		workers.Go(func() error {
			defer queue.finish(it)
			record := l.claim(ctx, it)
			close(claimed)
			if record != nil {
				l.pool.Do(ctx, record, it.task)
			}
			return nil
		})
		<-claimed
	}
}

// claim gives the record if this consumer now has the task, and otherwise nil.
func (l *taskLane) claim(ctx context.Context, it item) *state.Record {
	won := false
	rec, err := l.records.Change(ctx, it.userID, func(rec state.Change) error {
		won = rec.Claim(it.task)
		return nil
	})
	l.scheduler.done(it, err)
	if err != nil {
		wait.LogRetry(ctx, "claiming background work", err)
	}
	if err != nil || !won {
		return nil
	}
	return rec.Record
}
