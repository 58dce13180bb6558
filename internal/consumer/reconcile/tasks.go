package reconcile

import (
	"context"

	"golang.org/x/sync/errgroup"

	"github.com/sandmeter/sandmeter/internal/consumer/sandboxes"
	"github.com/sandmeter/sandmeter/internal/consumer/state"
	"github.com/sandmeter/sandmeter/internal/consumer/store"
	"github.com/sandmeter/sandmeter/internal/consumer/workspace"
	"github.com/sandmeter/sandmeter/internal/providers"
	"github.com/sandmeter/sandmeter/internal/wait"
)

const taskWorkers = 64

// leave is the part of the background burst that each task leaves to those that matter more.
// What keeps sandboxes alive or stops their cost goes first; polling takes only what is spare.
var leave = map[state.TaskKind]float64{state.Find: 0.05, state.Check: 0.1, state.Cost: 0.25, state.Checkpoint: 0.5, state.Poll: 0.75}

// taskLane starts one kind of task at one provider. Each kind has its own
// workers, so reads that hang never hold up a pause.
type taskLane struct {
	records *store.Records
	// pool is nil for Erase, which calls no provider.
	pool       *sandboxes.Pool
	workspaces *workspace.Service
	scheduler  *scheduler
	kind       state.TaskKind
}

func (l *taskLane) run(ctx context.Context) {
	lane := providers.Background
	if l.kind == state.Kill {
		lane = providers.Urgent
	}
	ctx = providers.InLane(ctx, lane)
	key := laneKey{kind: l.kind}
	if l.pool != nil {
		key.provider = l.pool.Name()
	}
	queue := l.scheduler.tasks[key]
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
		if l.pool != nil && lane == providers.Background && l.pool.Pacer.Admit(ctx, leave[l.kind]) != nil {
			return
		}
		// The next admission waits for this claim, and so sees the request that follows it.
		claimed := make(chan struct{})
		workers.Go(func() error {
			defer queue.finish(it)
			rec, won := l.claim(ctx, it)
			close(claimed)
			switch {
			case !won:
			case l.kind == state.Checkpoint, l.kind == state.Erase:
				l.workspaces.Do(ctx, rec, it.task)
			default:
				l.pool.Do(ctx, rec.Record, it.task)
			}
			return nil
		})
		<-claimed
	}
}

// claim reports whether this consumer now has the task.
func (l *taskLane) claim(ctx context.Context, it item) (state.Change, bool) {
	won := false
	rec, err := l.records.Change(ctx, it.userID, func(rec state.Change) error {
		won = rec.Claim(it.task)
		return nil
	})
	l.scheduler.done(it, err)
	if err != nil {
		wait.LogRetry(ctx, "claiming background work", err)
	}
	return rec, won && err == nil
}
