package commands

import (
	"context"
	"fmt"
	"time"

	"github.com/sandmeter/sandmeter/internal/ops"
	"github.com/sandmeter/sandmeter/internal/streams"
	"github.com/sandmeter/sandmeter/internal/wait"
)

// watchSpace measures the streams each second, and sooner after much has been written.
func (r *Runner) watchSpace(ctx context.Context) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-r.measureNow:
		case <-time.After(time.Second):
		}
		wasExhausted := r.exhausted.Load()
		if err := r.measureSpace(ctx); err != nil {
			wait.LogRetry(ctx, "measure the streams", err)
		}
		r.exhausted.Store(r.resultSpace.exhausted())
		if err := r.spaceTrouble(); err != nil && !wasExhausted {
			r.Log.Error("new work is refused", "error", err)
		}
	}
}

func (r *Runner) measureSpace(ctx context.Context) error {
	return r.outputSpace.measure(ctx, func() (streams.Space, error) {
		setResults := r.resultSpace.beginMeasuring()
		space, err := streams.MeasureSpace(ctx, r.JetStream, r.CommandStore, r.Replicas)
		if err == nil {
			setResults(space.Results, r.Clock.Now())
			r.space.Store(&space)
			r.metrics.setSpace(space)
		}
		return space, err
	})
}

func (r *Runner) spaceTrouble() error {
	if !r.exhausted.Load() {
		return nil
	}
	return ResultsFull(r.space.Load().Results)
}

// ResultsFull gives a [streams.ErrFull] if results and the journal leave no room for anybody's new work.
func ResultsFull(use streams.Use) error {
	if !(&resultSpace{measured: use}).exhausted() {
		return nil
	}
	return fmt.Errorf("the room for results %w: they and the journal take %s of %s; raise COMMAND_STORE_BYTES, or those streams' max_bytes",
		streams.ErrFull, ops.Size(use.Bytes).About(), ops.Size(use.Limit).About())
}

// endPromise counts what a handler has stored.
func (r *Runner) endPromise(p *promise, stored int64) {
	p.end(stored, r.Clock.Now())
	if r.resultSpace.stale() {
		select {
		case r.measureNow <- struct{}{}:
		default:
		}
	}
}
