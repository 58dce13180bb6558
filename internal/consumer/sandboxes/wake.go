package sandboxes

import (
	"context"
	"errors"
	"fmt"

	"github.com/sandmeter/sandmeter/internal/consumer/state"
	"github.com/sandmeter/sandmeter/internal/guest"
	"github.com/sandmeter/sandmeter/internal/providers"
)

// ErrUnusable means that a sandbox is gone, broken or cannot be restored.
var ErrUnusable = errors.New("the sandbox is gone or can no longer run")

// ErrUnresponsive means that the provider says that a sandbox runs, yet it took no command.
var ErrUnresponsive = errors.New("the sandbox runs, but takes no command")

// Ready gets a reserved sandbox running, and checks that it runs commands. resumed is set even if that then fails.
func (p *Pool) Ready(ctx, callCtx context.Context, userID string, box *state.Sandbox, tools ...string) (facts guest.Facts, resumed bool, err error) {
	probe := func(ctx context.Context) (guest.Facts, error) { return p.Box(box.ID).ProbeTools(ctx, tools) }
	if box.Dead() {
		return facts, false, ErrUnusable
	}
	if box.Running(p.now()) {
		if facts, err = providers.Retry(callCtx, probe); err == nil {
			return facts, false, nil
		}
	}
	if resumed, err = p.wake(ctx, callCtx, userID, box); err != nil {
		return facts, resumed, err
	}
	if facts, err = providers.Retry(callCtx, probe); err != nil && !errors.Is(err, guest.ErrUnfit) {
		err = fmt.Errorf("%w: %w", ErrUnresponsive, err)
	}
	return facts, resumed, err
}

// WakeIf resumes a sandbox that no acquire is waiting for, if it is wanted and no pause is under way.
func (p *Pool) WakeIf(ctx, callCtx context.Context, userID string, ref state.Ref, wanted func(state.Change, *state.Sandbox) bool) error {
	reserved := false
	box, err := p.records.ChangeSandbox(ctx, userID, ref, func(rec state.Change, box *state.Sandbox) {
		reserved = wanted(rec, box) && rec.Reserve(box)
	})
	if err != nil || box == nil || !reserved {
		return err
	}
	_, wakeErr := p.wake(ctx, callCtx, userID, box)
	_, err = p.records.ChangeSandbox(ctx, userID, ref, func(rec state.Change, box *state.Sandbox) {
		if wakeErr == nil {
			rec.EndReservation(box)
		} else {
			rec.AbortAcquire(box, false)
		}
	})
	return errors.Join(wakeErr, err)
}

// wake resumes a reserved sandbox if it is paused, and waits until the provider calls it ready.
func (p *Pool) wake(ctx, callCtx context.Context, userID string, box *state.Sandbox) (resumed bool, err error) {
	id := box.ID
	if !box.Booting {
		// A resume overwrites what the provider says of the run before, so that is recorded first.
		if box, err = p.Observe(ctx, callCtx, userID, box); err != nil {
			return false, err
		}
		if box == nil || box.Dead() {
			return false, ErrUnusable
		}
	}
	var asked state.Time
	resumed = !box.Awake()
	if resumed {
		asked = p.now()
		err = providers.RetryErr(callCtx, func(callCtx context.Context) error { return p.Provider.Resume(callCtx, id, p.ttl()) })
	}
	var seen providers.Sandbox
	if err == nil {
		seen, err = providers.Retry(callCtx, func(callCtx context.Context) (providers.Sandbox, error) { return p.Provider.WaitReady(callCtx, id) })
	}
	switch {
	case errors.Is(err, providers.ErrNotFound), errors.Is(err, providers.ErrBroken), errors.Is(err, providers.ErrUnrestorable):
		return resumed, fmt.Errorf("%w: %w", ErrUnusable, err)
	case errors.Is(err, providers.ErrNeverReady):
		return resumed, fmt.Errorf("%w: %w", ErrUnresponsive, err)
	case err != nil:
		return resumed, err
	}
	observation := p.Observation(seen, box.Generation, true)
	observation.Asked = asked
	_, err = p.records.ChangeSandbox(ctx, userID, box.Ref, func(rec state.Change, box *state.Sandbox) { rec.Observe(box, observation) })
	return resumed, err
}

// resume wakes a sandbox that was paused under a background command.
func (j job) resume(ctx context.Context) error {
	stop := j.keepClaim(ctx, state.Resume)
	err := j.pool.WakeIf(ctx, j.callCtx, j.userID, j.box.Ref, state.Change.FrozenUnderBackground)
	stop()
	return j.finish(ctx, state.Resume, err, func(state.Change, *state.Sandbox) {})
}

// CanRestart reports whether the provider can reboot a sandbox on its own disk.
func (p *Pool) CanRestart() bool {
	_, can := p.Provider.(providers.Restarter)
	return can
}

// Restart asks once for a reboot, which ends every process. [Pool.Ready] tells whether it helped.
// A request that the provider was in no state to take does not use up the sandbox's one restart.
// It fails only if the record cannot be changed.
func (p *Pool) Restart(ctx, callCtx context.Context, userID string, ref state.Ref) error {
	restarter, can := p.Provider.(providers.Restarter)
	if !can {
		return nil
	}
	err := restarter.Restart(callCtx, ref.ID)
	p.log.Warn("asked for the restart of a sandbox whose agent does not answer", "sandbox_id", ref.ID, "error", err)
	if !errors.Is(err, providers.ErrUnavailable) && !errors.Is(err, providers.ErrRateLimited) {
		return nil
	}
	_, err = p.records.ChangeSandbox(ctx, userID, ref, state.Change.UndoRestart)
	return err
}
