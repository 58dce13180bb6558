package sandboxes

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/google/uuid"

	"github.com/sandmeter/sandmeter/internal/consumer/state"
	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/guest"
	"github.com/sandmeter/sandmeter/internal/providers"
	"github.com/sandmeter/sandmeter/internal/wait"
)

// errUnusable means that a sandbox is gone, broken or cannot be restored.
var errUnusable = errors.New("the sandbox is gone or can no longer run")

// errUnresponsive means that a running sandbox answered nothing for all of ACQUIRE_TIMEOUT.
var errUnresponsive = errors.New("the sandbox runs, but takes no command")

// keepFilesGrace is how long a failing provider is tried again for a sandbox that holds a
// user's files. With nothing to lose, a session falls back in about a second.
const keepFilesGrace = 10 * time.Second

// attempt is the work of making one provider's sandbox ready for one user. Calls
// to the provider end with limit; changes to the record do not, so that running
// out of time never leaves anything unrecorded.
type attempt struct {
	*Service
	backend *backend
	userID  string
	limit   context.Context
}

// try binds the session to a working sandbox of binding's provider: the one
// given, or else the user's current one there, made if need be. What the
// provider is to blame for comes back as a *failure.
func (f *search) try(ctx context.Context, binding state.Binding, only state.Ref) (*placed, error) {
	provider, from := binding.Provider, now()
	if f.backends[provider] == nil {
		return nil, &failure{provider: provider, cause: errUnconfigured}
	}
	if f.deadlines[provider].IsZero() {
		f.deadlines[provider] = time.Now().Add(f.policy.AcquireTimeout)
	}
	limit, cancel := context.WithDeadline(ctx, f.deadlines[provider])
	defer cancel()
	a := attempt{f.Service, f.backends[provider], f.userID, limit}

	for delay := 10 * time.Millisecond; ; delay = min(2*delay, 250*time.Millisecond) {
		box, made, err := a.want(ctx, f, only)
		if box != nil {
			var got *placed
			if got, err = a.bind(ctx, f, box, binding, made, from); got != nil {
				return got, nil
			}
			if errors.Is(err, errUnresponsive) && !f.fallsBack(provider) && !f.keeps {
				return f.replace(ctx, binding, box.Ref, only, err)
			}
			if errors.Is(err, providers.ErrUnavailable) && !box.Fresh && time.Since(f.began) < keepFilesGrace && a.backend.closedTo() == nil && wait.For(limit, time.Second) {
				continue
			}
			// An old sandbox that is beyond use makes way for a new one; a new one does not, or this might never end.
			if errors.Is(err, errUnusable) && !made && only == (state.Ref{}) {
				continue
			}
		}
		if _, refused := errors.AsType[*events.Error](err); refused || errors.Is(err, errOvertaken) || ctx.Err() != nil {
			return nil, errors.Join(err, ctx.Err())
		}
		if err == nil && only == (state.Ref{}) {
			err = a.backend.closedTo()
		}
		if err == nil && !wait.For(limit, delay) {
			err = fmt.Errorf("not ready within ACQUIRE_TIMEOUT: %w", limit.Err())
		}
		if err != nil {
			return nil, &failure{provider: provider, ownSandbox: box != nil && !made, made: made, cause: err}
		}
	}
}

// fallsBack reports whether there is another provider to go to.
func (f *search) fallsBack(provider string) bool {
	return provider == events.MIOSA && f.backends[events.E2B] != nil
}

// replace gives up on a sandbox that has used up its provider's time, and allows as much again for another.
func (f *search) replace(ctx context.Context, binding state.Binding, deaf, only state.Ref, cause error) (*placed, error) {
	if _, err := f.records.changeBox(ctx, f.userID, deaf, state.Change.Retire); err != nil {
		return nil, err
	}
	delete(f.deadlines, deaf.Provider)
	if only == (state.Ref{}) {
		return f.try(ctx, binding, only)
	}
	return nil, &failure{provider: deaf.Provider, ownSandbox: true, cause: fmt.Errorf("%w: %w", errUnusable, cause)}
}

// want gives the sandbox to make ready, or nil if somebody else's change has to finish first.
func (a attempt) want(ctx context.Context, f *search, only state.Ref) (box *state.Sandbox, made bool, err error) {
	var intent *state.Create
	token := uuid.NewString()
	_, err = a.records.change(ctx, a.userID, func(tx state.Change) error {
		if _, err := f.working(tx, only); err != nil {
			return err
		}
		if only == (state.Ref{}) {
			box, intent = tx.Want(a.backend.Name(), token)
			return nil
		}
		if box = tx.Sandbox(only); box == nil || box.Dead() {
			return errUnusable
		}
		if !tx.Reserve(box) {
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
	if box, err = a.create(ctx, token); box != nil && box.Role == state.Doomed {
		return nil, false, nil // given up on meanwhile
	}
	return box, true, err
}

// create carries out a stored intent, and records what came of it.
func (a attempt) create(ctx context.Context, token string) (*state.Sandbox, error) {
	editIntent := func(ctx context.Context, edit func(state.Change, *state.Create)) error {
		_, err := a.records.change(ctx, a.userID, func(tx state.Change) error {
			if c := tx.Create(token); c != nil {
				edit(tx, c)
			}
			return nil
		})
		return err
	}
	stopLease := wait.Every(ctx, a.policy.AckWait/3, func(ctx context.Context) {
		// A lease that cannot be extended only makes others look for the sandbox sooner.
		_ = editIntent(ctx, func(tx state.Change, c *state.Create) {
			if !c.Abandoned {
				c.Until = tx.Now.Add(a.policy.AckWait)
			}
		})
	})
	spec := providers.Spec{Mark: a.mark(a.userID, token), TTL: a.backend.ttl(a.policy)}
	unclear := false
	made, createErr := providers.Retry(a.limit, func(limit context.Context) (providers.Sandbox, error) {
		if unclear {
			if found, err := a.backend.Find(limit, spec.Mark); !errors.Is(err, providers.ErrNotFound) {
				return found, err
			}
			if err := editIntent(limit, func(_ state.Change, c *state.Create) { c.Repeated = true }); err != nil {
				return providers.Sandbox{}, err
			}
		}
		made, err := a.backend.Create(limit, spec)
		unclear = unclear || err != nil && !providers.Refused(err)
		return made, err
	})
	sighting := a.sighting(a.backend, made, 0, true)
	stopLease()

	var box *state.Sandbox
	_, err := a.records.change(ctx, a.userID, func(tx state.Change) error {
		if box = nil; createErr == nil {
			box = tx.CompleteCreate(token, sighting)
		} else {
			tx.Abandon(token, !unclear)
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	return box, createErr
}

// bind makes the sandbox ready and gives it to the session. Nil with no error means that it should be tried again.
func (a attempt) bind(ctx context.Context, f *search, box *state.Sandbox, binding state.Binding, made bool, from state.Time) (*placed, error) {
	ref := box.Ref
	facts, resumed, err := a.ready(ctx, box)
	if err != nil {
		_, changeErr := a.records.changeBox(ctx, a.userID, ref, func(tx state.Change, box *state.Sandbox) {
			tx.AbortAcquire(box, made)
			if errors.Is(err, errUnusable) {
				tx.Retire(box)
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
	_, err = a.records.change(ctx, a.userID, func(tx state.Change) error {
		got = nil
		session, err := f.working(tx, ref)
		if err == nil && tx.Bind(session, binding, from) {
			got = &placed{session, tx.Sandbox(ref), facts}
		}
		return err
	})
	if err != nil {
		// The session closed or was placed meanwhile, and nobody may be left who wants the sandbox.
		_, changeErr := a.records.changeBox(ctx, a.userID, ref, func(tx state.Change, box *state.Sandbox) { tx.AbortAcquire(box, false) })
		return nil, errors.Join(err, changeErr)
	}
	return got, nil
}

// ready gets a reserved sandbox running, and checks that it runs commands.
func (a attempt) ready(ctx context.Context, box *state.Sandbox) (facts guest.Facts, resumed bool, err error) {
	way, err := a.Box(box.Ref)
	if err != nil {
		return facts, false, err
	}
	if box.Dead() {
		return facts, false, errUnusable
	}
	if box.Running(now()) {
		if facts, err = providers.Retry(a.limit, way.Probe); err == nil {
			return facts, false, nil
		}
	}
	if resumed, err = a.wake(ctx, box); err != nil {
		return facts, false, err
	}
	facts, err = providers.Retry(a.limit, way.Probe)
	return facts, resumed, err
}

// wake resumes a sandbox if it is paused, and waits until the provider calls it ready.
func (a attempt) wake(ctx context.Context, box *state.Sandbox) (resumed bool, err error) {
	id := box.ID
	if !box.Booting {
		// A resume overwrites what the provider says of the run before, so that is recorded first.
		if box, err = a.observe(ctx, a.limit, a.backend, a.userID, box); err != nil {
			return false, err
		}
		if box == nil || box.Dead() {
			return false, errUnusable
		}
	}
	var asked state.Time
	if resumed = !box.Awake(); resumed {
		asked = now()
		err = providers.RetryErr(a.limit, func(limit context.Context) error { return a.backend.Resume(limit, id, a.backend.ttl(a.policy)) })
	}
	var seen providers.Sandbox
	if err == nil {
		seen, err = providers.Retry(a.limit, func(limit context.Context) (providers.Sandbox, error) { return a.backend.WaitReady(limit, id) })
	}
	if errors.Is(err, providers.ErrNotFound) || errors.Is(err, providers.ErrBroken) || errors.Is(err, providers.ErrUnrestorable) {
		return false, fmt.Errorf("%w: %w", errUnusable, err)
	}
	if errors.Is(err, providers.ErrNeverReady) && !box.Fresh {
		if !resumed || box.WokeUnready {
			return false, fmt.Errorf("%w: %w", errUnresponsive, err)
		}
		// Once may be a slow wake.
		_, changeErr := a.records.changeBox(ctx, a.userID, box.Ref, func(_ state.Change, box *state.Sandbox) { box.WokeUnready = true })
		return false, errors.Join(err, changeErr)
	}
	if err != nil {
		return false, err
	}
	sighting := a.sighting(a.backend, seen, box.Generation, true)
	sighting.Asked = asked
	_, err = a.records.changeBox(ctx, a.userID, box.Ref, func(tx state.Change, box *state.Sandbox) { tx.Observe(box, sighting) })
	return resumed, err
}
