package sandboxes

import (
	"context"
	"errors"
	"log/slog"

	"github.com/sandmeter/sandmeter/internal/consumer/state"
	"github.com/sandmeter/sandmeter/internal/providers"
	"github.com/sandmeter/sandmeter/internal/wait"
)

// job is a claimed task on one sandbox.
type job struct {
	pool    *Pool
	userID  string
	box     *state.Sandbox
	callCtx context.Context
}

func (j job) log() *slog.Logger { return j.pool.log.With("sandbox_id", j.box.ID) }

// Do carries out a claimed task. A task that fails is due again later, so its error is only logged.
func (p *Pool) Do(ctx context.Context, record *state.Record, task state.Task) {
	timeout := p.policy.ClaimFor(task.TaskKind)
	if task.TaskKind == state.Resume {
		timeout = p.policy.AcquireTimeout
	}
	callCtx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	j := job{pool: p, userID: record.UserID, box: record.Sandbox(task.Ref), callCtx: callCtx}
	var err error
	switch task.TaskKind {
	case state.Kill:
		err = j.kill(ctx, j.box.Stops)
	case state.Resume:
		err = j.resume(ctx)
	case state.Renew:
		err = j.renew(ctx)
	case state.Pause:
		err = j.pause(ctx)
	case state.Destroy:
		err = j.destroy(ctx)
	case state.Find:
		err = j.find(ctx, task.ID)
	case state.Check:
		err = j.check(ctx)
	case state.Cost, state.Poll:
		err = j.readCost(ctx)
	case state.Checkpoint, state.Erase: // package workspace does these
	}
	if err != nil && ctx.Err() == nil {
		p.CountFailure(string(task.TaskKind))
		p.log.Warn("background work failed and will be tried again", "sandbox_id", task.ID, "work", task.TaskKind, "error", err)
	}
}

// finish records a task's outcome and gives its claim back. It passes callErr on.
func (j job) finish(ctx context.Context, kind state.TaskKind, callErr error, record func(state.Change, *state.Sandbox)) error {
	_, err := j.pool.records.ChangeSandbox(ctx, j.userID, j.box.Ref, func(rec state.Change, box *state.Sandbox) {
		if callErr == nil {
			record(rec, box)
		} else if surprising(callErr) {
			rec.CheckNow(box)
		}
		rec.Finish(box, kind, callErr == nil)
	})
	return errors.Join(callErr, err)
}

// surprising reports whether a refusal suggests that the sandbox is not in the state that we believe.
func surprising(err error) bool {
	return errors.Is(err, providers.ErrNotFound) || errors.Is(err, providers.ErrNotRunning) ||
		errors.Is(err, providers.ErrBroken) || errors.Is(err, providers.ErrBusy)
}

// keepClaim extends the claim on a task that may outlast it, until stop is called. If that
// fails, another consumer does the task as well, which is what follows a crash too.
func (j job) keepClaim(ctx context.Context, kind state.TaskKind) (stop func()) {
	return wait.Every(ctx, j.pool.policy.ClaimFor(kind)/3, func(ctx context.Context) {
		_, _ = j.pool.records.ChangeSandbox(ctx, j.userID, j.box.Ref, func(rec state.Change, box *state.Sandbox) { rec.ExtendClaim(box, kind) })
	})
}

func (j job) renew(ctx context.Context) error {
	asked, ttl := j.pool.now(), j.pool.ttl()
	err := j.pool.Provider.Renew(j.callCtx, j.box.ID, ttl)
	return j.finish(ctx, state.Renew, err, func(rec state.Change, box *state.Sandbox) { rec.Renewed(box, j.box.Generation, asked, ttl) })
}

func (j job) check(ctx context.Context) error {
	observation, lookErr := j.pool.look(j.callCtx, j.box)
	_, err := j.pool.records.ChangeSandbox(ctx, j.userID, j.box.Ref, func(rec state.Change, box *state.Sandbox) {
		rec.Finish(box, state.Check, lookErr == nil && rec.Observe(box, observation) && observation.State != providers.Starting)
	})
	return errors.Join(lookErr, err)
}

// find looks for the sandbox of a create whose answer never came.
func (j job) find(ctx context.Context, token string) error {
	seen, findErr := j.pool.Provider.Find(j.pool.Measuring(j.callCtx), j.pool.mark(j.userID, token))
	observation := j.pool.Observation(seen, 0, false)
	answered := findErr == nil || errors.Is(findErr, providers.ErrNotFound)
	_, err := j.pool.records.Change(ctx, j.userID, func(rec state.Change) error {
		if findErr == nil {
			rec.CompleteCreate(token, observation)
		}
		rec.Missing(token, answered)
		return nil
	})
	if !answered {
		return findErr
	}
	return err
}
