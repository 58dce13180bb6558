package sandboxes

import (
	"context"
	"errors"

	"github.com/sandmeter/sandmeter/internal/consumer/state"
	"github.com/sandmeter/sandmeter/internal/meter"
	"github.com/sandmeter/sandmeter/internal/providers"
	"github.com/sandmeter/sandmeter/internal/wait"
)

// lastCost waits for one read of the provider's counters, which may be unreadable once the sandbox is gone.
func (j job) lastCost(ctx context.Context) error {
	mine := false
	_, err := j.pool.records.ChangeSandbox(ctx, j.userID, j.box.Ref, func(rec state.Change, box *state.Sandbox) {
		mine = !box.Claimed(state.Cost, rec.Now)
		if mine {
			rec.Take(box, state.Cost)
		}
	})
	if err != nil {
		return err
	}
	if mine {
		return j.readCost(ctx)
	}
	ctx, cancel := context.WithTimeout(ctx, state.CostTimeout)
	defer cancel()
	for poll := wait.Poll.Backoff(); poll.Wait(ctx); {
		rec, err := j.pool.records.Read(ctx, j.userID)
		if err != nil {
			return err
		}
		if box := rec.Sandbox(j.box.Ref); box == nil || !box.Claimed(state.Cost, rec.Now) {
			break
		}
	}
	return nil
}

// readCost reads the provider's counters. It logs and counts its own failure.
func (j job) readCost(ctx context.Context) error {
	callCtx, cancel := context.WithTimeout(ctx, state.CostTimeout)
	defer cancel()
	read := meter.Span{From: j.pool.now()}
	usage, readErr := j.pool.Provider.Usage(callCtx, j.box.ID)
	read.To = j.pool.now()
	failure := readErr
	if failure == nil && usage.Cost == nil {
		failure = errors.New("the answer holds no cost")
	}
	if failure != nil && ctx.Err() == nil {
		j.pool.metrics.usageReadFailures.Inc()
		j.log().Warn("usage read failed; the sandbox is still metered by our own clock", "error", failure)
	}
	_, err := j.pool.records.ChangeSandbox(ctx, j.userID, j.box.Ref, func(rec state.Change, box *state.Sandbox) {
		if errors.Is(readErr, providers.ErrNotFound) {
			rec.CostNotFound(box)
		}
		rec.Finish(box, state.Cost, readErr == nil && rec.Report(box, usage, read))
	})
	return err
}
