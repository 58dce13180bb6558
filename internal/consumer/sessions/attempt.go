package sessions

import (
	"context"
	"errors"
	"fmt"

	"github.com/google/uuid"

	"github.com/sandmeter/sandmeter/internal/consumer/placement"
	"github.com/sandmeter/sandmeter/internal/consumer/sandboxes"
	"github.com/sandmeter/sandmeter/internal/consumer/state"
	"github.com/sandmeter/sandmeter/internal/consumer/store"
	"github.com/sandmeter/sandmeter/internal/consumer/workspace"
	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/guest"
	"github.com/sandmeter/sandmeter/internal/providers"
	"github.com/sandmeter/sandmeter/internal/wait"
)

// attempt is the work of getting a session a working sandbox from one provider.
type attempt struct {
	records    *store.Records
	pool       *sandboxes.Pool
	workspaces *workspace.Service
	seeker     seeker
	// binding is what the session is to have, less the sandbox.
	binding state.Binding
	// only is the one sandbox that will do. If it is zero, that is the workspace's current one, made if need be.
	only        state.Ref
	canFallBack bool
	// setAside means that this search has set a sandbox aside at this provider already.
	setAside bool
	// restarted means that this attempt has asked for a restart, whatever came of that.
	restarted bool
	// callCtx ends when the provider's time is up.
	callCtx context.Context
	// began is from when the session pays for the sandbox. trying is the same, until a restart moves it.
	began, trying state.Time
}

// candidate is a sandbox that has been reserved for an attempt.
type candidate struct {
	box  *state.Sandbox
	made bool
	// rival is the sandbox that was set aside for it, if any.
	rival *state.Sandbox
}

// run gives a *failure for what the provider is to blame for.
func (a *attempt) run(ctx context.Context) (*placed, error) {
	poll, retry := wait.Poll.Backoff(), wait.Provider.Backoff()
	for {
		began := a.records.Now()
		c, err := a.want(ctx)
		var facts guest.Facts
		resumed := false
		if err == nil && c.box != nil {
			facts, resumed, err = a.pool.Ready(ctx, a.callCtx, a.seeker.userID, c.box, a.seeker.tools...)
			if err == nil {
				err = a.bringFiles(ctx, c, resumed)
			}
			if err == nil {
				if got, err := a.bind(ctx, c, facts, resumed); got != nil || err != nil {
					return got, err
				}
			}
		}
		if err == nil {
			// Waiting for another's create or pause costs only reads. A sandbox that stopped again was asked for.
			pause, why := poll, "a create or pause of its sandbox is still under way"
			if c.box != nil {
				pause, why = retry, "sandbox "+c.box.ID+" stopped whenever it had been made ready"
			}
			if pause.Wait(a.callCtx) {
				continue
			}
			err = fmt.Errorf("not ready within ACQUIRE_TIMEOUT, since %s: %w", why, a.callCtx.Err())
		}
		if endsSearch(err) || ctx.Err() != nil {
			return nil, errors.Join(err, ctx.Err())
		}

		step, changeErr := a.decide(ctx, c, err, began, resumed)
		if changeErr == nil && step == placement.Retry && !retry.Failed(a.callCtx, "making a sandbox ready", err) {
			step, changeErr = a.decide(ctx, c, err, began, resumed) // the time ran out meanwhile
		}
		switch {
		case changeErr != nil:
			return nil, changeErr
		case step == placement.Restart:
			if err := a.pool.Restart(ctx, a.callCtx, a.seeker.userID, c.box.Ref); err != nil {
				return nil, err
			}
			a.restarted, a.trying = true, a.records.Now()
		case step == placement.Retry, step == placement.Replace && a.only == state.Ref{}:
		default:
			return nil, &failure{provider: a.pool.Name(), err: err, made: c.made, step: step}
		}
	}
}

// want reserves the sandbox to make ready. It gives none if somebody else's change has to finish first.
func (a *attempt) want(ctx context.Context) (c candidate, err error) {
	var intent *state.Create
	token, provider := uuid.NewString(), a.pool.Name()
	_, err = a.records.Change(ctx, a.seeker.userID, func(rec state.Change) error {
		c, intent = candidate{}, nil
		session, err := a.seeker.working(rec, a.only)
		switch {
		case err != nil:
			return err
		case a.only != state.Ref{}:
			box := rec.Sandbox(a.only)
			if box == nil || box.Dead() {
				return sandboxes.ErrUnusable
			}
			if rec.Reserve(box) {
				c.box = box
			}
			return nil
		case a.pool.Health.Drained():
			return errDrained
		case rec.Current(session.Workspace, provider) == nil && a.pool.Health.BreakerOpen():
			return errBreakerOpen
		}
		c.box, intent = rec.Want(session.Workspace, provider, token)
		c.rival = rec.SetAsideAt(session.Workspace, provider)
		return nil
	})
	if err != nil {
		return candidate{}, err
	}
	if intent == nil {
		return c, nil
	}
	c.made = true
	c.box, err = a.pool.Create(ctx, a.callCtx, a.seeker.userID, token)
	if c.box != nil && c.box.Role == state.ToDestroy {
		return candidate{}, nil // given up on meanwhile
	}
	return c, err
}

// decide asks placement what follows a failed try, and records that in the same write as the failure.
func (a *attempt) decide(ctx context.Context, c candidate, cause error, began state.Time, resumed bool) (placement.Step, error) {
	f := placement.Failure{
		Cause: causeOf(cause), Made: c.made, Resumed: resumed, Unresponsive: errors.Is(cause, sandboxes.ErrUnresponsive),
		Trying: a.records.Now().Sub(a.trying), OutOfTime: a.callCtx.Err() != nil, Skipped: a.pool.Health.Skipped(),
		Kept: a.seeker.keeps && a.only != state.Ref{}, CanFallBack: a.canFallBack, SetAsideBefore: a.setAside,
	}
	step := placement.Next(f)
	if c.box == nil {
		return step, nil
	}
	_, err := a.records.ChangeSandbox(ctx, a.seeker.userID, c.box.Ref, func(rec state.Change, box *state.Sandbox) {
		rec.AbortAcquire(box, c.made)
		if !f.Cause.AboutSandbox() {
			return
		}
		rec.NoteFailure(box, began)
		f.HasFiles, f.CanRestart = !box.Fresh, a.pool.CanRestart() && !box.Trouble.Restarted && !a.restarted
		f.FailingFor, f.Acquires, f.AcquireTimeout = rec.Now.Sub(box.Trouble.Since), box.Trouble.Acquires, rec.Policy.AcquireTimeout
		step = placement.Next(f)
		switch {
		case f.Cause.BeyondUse():
			rec.Retire(box)
		case step == placement.Restart:
			rec.NoteRestart(box)
		case step == placement.SetAside:
			rec.SetAside(box)
		case step != placement.Retry:
			rec.NoteFailedAcquire(box)
		}
	})
	return step, err
}

// bringFiles is not bound by the provider's time, since a restore takes as long as the workspace is large.
func (a *attempt) bringFiles(ctx context.Context, c candidate, resumed bool) error {
	err := a.workspaces.Prepare(ctx, workspace.Arrival{
		UserID: a.seeker.userID, SessionID: a.seeker.sessionID, Box: c.box.Ref, Resumed: resumed, FallbackFrom: a.binding.FallbackFrom,
	})
	if !endsSearch(err) {
		return err
	}
	_, changeErr := a.records.ChangeSandbox(ctx, a.seeker.userID, c.box.Ref, func(rec state.Change, box *state.Sandbox) { rec.AbortAcquire(box, c.made) })
	return errors.Join(err, changeErr)
}

// bind gives the session a sandbox that is ready. Nil with no error means that it should be tried again.
func (a *attempt) bind(ctx context.Context, c candidate, facts guest.Facts, resumed bool) (*placed, error) {
	userID, ref := a.seeker.userID, c.box.Ref
	// Only a sandbox that nobody has held makes way. Any other would stay current, and be tried again without end.
	if c.rival != nil && c.box.Fresh && a.worksAgain(ctx, c.rival.Ref) {
		_, err := a.records.ChangeSandbox(ctx, userID, ref, func(rec state.Change, box *state.Sandbox) {
			rec.AbortAcquire(box, true)
			rec.TakeBack(box.Workspace, box.Provider)
		})
		return nil, err
	}
	binding := a.binding
	binding.Ref, binding.Epoch, binding.Boot = ref, facts.Epoch, events.BootReused
	if c.made {
		binding.Boot = events.BootCreated
	} else if resumed {
		binding.Boot = events.BootResumed
	}
	var got *placed
	_, err := a.records.Change(ctx, userID, func(rec state.Change) error {
		got = nil
		session, err := a.seeker.working(rec, ref)
		if err == nil && rec.Bind(session, binding, a.began) {
			got = &placed{session: session, box: rec.Sandbox(ref), facts: facts}
		}
		return err
	})
	if err != nil {
		// The session closed or was placed meanwhile, and nobody may be left who wants the sandbox.
		_, changeErr := a.records.ChangeSandbox(ctx, userID, ref, func(rec state.Change, box *state.Sandbox) { rec.AbortAcquire(box, false) })
		return nil, errors.Join(err, changeErr)
	}
	return got, nil
}

// worksAgain gives a sandbox that was set aside its last chance. The new one may
// work only because an outage has just ended, and then the user keeps their files.
func (a *attempt) worksAgain(ctx context.Context, ref state.Ref) bool {
	callCtx, cancel := context.WithTimeout(ctx, placement.LastChance(a.records.Policy().AcquireTimeout))
	defer cancel()
	if a.pool.WakeIf(ctx, callCtx, a.seeker.userID, ref, func(state.Change, *state.Sandbox) bool { return true }) != nil {
		return false
	}
	_, err := providers.Retry(callCtx, a.pool.Box(ref.ID).Probe)
	return err == nil
}
