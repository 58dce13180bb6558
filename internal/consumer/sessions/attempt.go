package sessions

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/google/uuid"

	"github.com/sandmeter/sandmeter/internal/consumer/sandboxes"
	"github.com/sandmeter/sandmeter/internal/consumer/state"
	"github.com/sandmeter/sandmeter/internal/consumer/store"
	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/providers"
	"github.com/sandmeter/sandmeter/internal/wait"
)

// keepFilesGrace is how long a failing provider is tried again for a sandbox that holds a
// user's files. With nothing to lose, a session falls back in about a second.
const keepFilesGrace = 10 * time.Second

// attempt is the work of making one provider's sandbox ready for one user.
type attempt struct {
	records *store.Records
	pool    *sandboxes.Pool
	userID  string
	// callCtx ends when the provider's time is up.
	callCtx context.Context
}

// try binds the session to a working sandbox of binding's provider: the one
// given, or else the user's current one there, made if need be. What the
// provider is to blame for comes back as a *failure.
func (f *search) try(ctx context.Context, binding state.Binding, only state.Ref) (*placed, error) {
	provider, from := binding.Provider, f.records.Now()
	if f.pools[provider] == nil {
		return nil, &failure{provider: provider, cause: errUnconfigured}
	}
	if f.deadlines[provider].IsZero() {
		f.deadlines[provider] = time.Now().Add(f.policy.AcquireTimeout)
	}
	callCtx, cancel := context.WithDeadline(ctx, f.deadlines[provider])
	defer cancel()
	a := attempt{records: f.records, pool: f.pools[provider], userID: f.userID, callCtx: callCtx}

	for delay := 10 * time.Millisecond; ; delay = min(2*delay, 250*time.Millisecond) {
		box, made, err := a.want(ctx, f, only)
		if box != nil {
			var got *placed
			if got, err = a.bind(ctx, f, box, binding, made, from); got != nil {
				return got, nil
			}
			if errors.Is(err, sandboxes.ErrUnresponsive) && !f.fallsBack(provider) && !f.keeps {
				return f.replace(ctx, binding, box.Ref, only, err)
			}
			if errors.Is(err, providers.ErrUnavailable) && !box.Fresh && time.Since(f.began) < keepFilesGrace && a.pool.Health.Skipped() == nil && wait.For(callCtx, time.Second) {
				continue
			}
			// An old sandbox that is beyond use makes way for a new one; a new one does not, or this might never end.
			if errors.Is(err, sandboxes.ErrUnusable) && !made && only == (state.Ref{}) {
				continue
			}
		}
		if _, refused := errors.AsType[*events.Error](err); refused || errors.Is(err, errOvertaken) || ctx.Err() != nil {
			return nil, errors.Join(err, ctx.Err())
		}
		if err == nil && only == (state.Ref{}) {
			err = a.pool.Health.Skipped()
		}
		if err == nil && !wait.For(callCtx, delay) {
			err = fmt.Errorf("not ready within ACQUIRE_TIMEOUT: %w", callCtx.Err())
		}
		if err != nil {
			return nil, &failure{provider: provider, ownSandbox: box != nil && !made, made: made, cause: err}
		}
	}
}

// fallsBack reports whether there is another provider to go to.
func (f *search) fallsBack(provider string) bool {
	return provider == events.MIOSA && f.pools[events.E2B] != nil
}

// replace gives up on a sandbox that has used up its provider's time, and allows as much again for another.
func (f *search) replace(ctx context.Context, binding state.Binding, stuck, only state.Ref, cause error) (*placed, error) {
	if _, err := f.records.ChangeSandbox(ctx, f.userID, stuck, state.Change.Retire); err != nil {
		return nil, err
	}
	delete(f.deadlines, stuck.Provider)
	if only == (state.Ref{}) {
		return f.try(ctx, binding, only)
	}
	return nil, &failure{provider: stuck.Provider, ownSandbox: true, cause: fmt.Errorf("%w: %w", sandboxes.ErrUnusable, cause)}
}

// want gives the sandbox to make ready, or nil if somebody else's change has to finish first.
func (a attempt) want(ctx context.Context, f *search, only state.Ref) (box *state.Sandbox, made bool, err error) {
	var intent *state.Create
	token := uuid.NewString()
	_, err = a.records.Change(ctx, a.userID, func(rec state.Change) error {
		session, err := f.working(rec, only)
		if err != nil {
			return err
		}
		if only == (state.Ref{}) {
			box, intent = rec.Want(session.Workspace, a.pool.Name(), token)
			return nil
		}
		if box = rec.Sandbox(only); box == nil || box.Dead() {
			return sandboxes.ErrUnusable
		}
		if !rec.Reserve(box) {
			box = nil
		}
		return nil
	})
	if err != nil {
		return nil, false, err
	}
	if intent == nil {
		return box, false, nil
	}
	if box, err = a.pool.Create(ctx, a.callCtx, a.userID, token); box != nil && box.Role == state.Doomed {
		return nil, false, nil // given up on meanwhile
	}
	return box, true, err
}

// bind makes the sandbox ready and gives it to the session. Nil with no error means that it should be tried again.
func (a attempt) bind(ctx context.Context, f *search, box *state.Sandbox, binding state.Binding, made bool, from state.Time) (*placed, error) {
	ref := box.Ref
	facts, resumed, err := a.pool.Ready(ctx, a.callCtx, a.userID, box)
	if err != nil {
		_, changeErr := a.records.ChangeSandbox(ctx, a.userID, ref, func(rec state.Change, box *state.Sandbox) {
			rec.AbortAcquire(box, made)
			if errors.Is(err, sandboxes.ErrUnusable) {
				rec.Retire(box)
			}
		})
		return nil, errors.Join(err, changeErr)
	}
	binding.Ref, binding.Epoch, binding.Boot = ref, facts.Epoch, events.BootReused
	if made {
		binding.Boot = events.BootCreated
	} else if resumed {
		binding.Boot = events.BootResumed
	}
	var got *placed
	_, err = a.records.Change(ctx, a.userID, func(rec state.Change) error {
		got = nil
		session, err := f.working(rec, ref)
		if err == nil && rec.Bind(session, binding, from) {
			got = &placed{session: session, box: rec.Sandbox(ref), facts: facts}
		}
		return err
	})
	if err != nil {
		// The session closed or was placed meanwhile, and nobody may be left who wants the sandbox.
		_, changeErr := a.records.ChangeSandbox(ctx, a.userID, ref, func(rec state.Change, box *state.Sandbox) { rec.AbortAcquire(box, false) })
		return nil, errors.Join(err, changeErr)
	}
	return got, nil
}
