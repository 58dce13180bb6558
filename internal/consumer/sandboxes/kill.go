package sandboxes

import (
	"context"

	"github.com/sandmeter/sandmeter/internal/consumer/state"
	"github.com/sandmeter/sandmeter/internal/providers"
)

// Kill carries out some of a sandbox's stops, for a caller that has claimed [state.Kill].
func (p *Pool) Kill(ctx, callCtx context.Context, userID string, box *state.Sandbox, stops []state.Stop) error {
	return job{pool: p, userID: userID, box: box, callCtx: callCtx}.kill(ctx, stops)
}

// kill ends the commands of sessions that may no longer work. It fails only if the record cannot be changed.
func (j job) kill(ctx context.Context, stops []state.Stop) error {
	inside := j.pool.Box(j.box.ID)
	var err error
	var done []state.Stop
	for _, stop := range stops {
		if err == nil {
			err = providers.RetryErr(j.callCtx, func(callCtx context.Context) error { return inside.KillSession(callCtx, stop.Tag, stop.Reason) })
		}
		if err == nil {
			done = append(done, stop)
		}
	}
	if err != nil && ctx.Err() == nil {
		j.pool.CountFailure(string(state.Kill))
		j.log().Warn("could not confirm that a session's commands are killed; will try again", "error", err)
	}
	_, changeErr := j.pool.records.ChangeSandbox(ctx, j.userID, j.box.Ref, func(rec state.Change, box *state.Sandbox) {
		rec.StopsDone(box, done)
		rec.Finish(box, state.Kill, err == nil)
	})
	return changeErr
}
