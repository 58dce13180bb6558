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

// ErrUnresponsive means that a running sandbox answered nothing for all of ACQUIRE_TIMEOUT.
var ErrUnresponsive = errors.New("the sandbox runs, but takes no command")

// Ready gets a reserved sandbox running, and checks that it runs commands.
func (p *Pool) Ready(ctx, callCtx context.Context, userID string, box *state.Sandbox) (facts guest.Facts, resumed bool, err error) {
	inside := p.Box(box.ID)
	if box.Dead() {
		return facts, false, ErrUnusable
	}
	if box.Running(p.now()) {
		if facts, err = providers.Retry(callCtx, inside.Probe); err == nil {
			return facts, false, nil
		}
	}
	if resumed, err = p.Wake(ctx, callCtx, userID, box); err != nil {
		return facts, false, err
	}
	facts, err = providers.Retry(callCtx, inside.Probe)
	return facts, resumed, err
}

// Wake resumes a sandbox if it is paused, and waits until the provider calls it ready.
func (p *Pool) Wake(ctx, callCtx context.Context, userID string, box *state.Sandbox) (resumed bool, err error) {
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
	if resumed = !box.Awake(); resumed {
		asked = p.now()
		err = providers.RetryErr(callCtx, func(callCtx context.Context) error { return p.Provider.Resume(callCtx, id, p.ttl()) })
	}
	var seen providers.Sandbox
	if err == nil {
		seen, err = providers.Retry(callCtx, func(callCtx context.Context) (providers.Sandbox, error) { return p.Provider.WaitReady(callCtx, id) })
	}
	if errors.Is(err, providers.ErrNotFound) || errors.Is(err, providers.ErrBroken) || errors.Is(err, providers.ErrUnrestorable) {
		return false, fmt.Errorf("%w: %w", ErrUnusable, err)
	}
	if errors.Is(err, providers.ErrNeverReady) && !box.Fresh {
		if !resumed || box.WokeUnready {
			return false, fmt.Errorf("%w: %w", ErrUnresponsive, err)
		}
		// Once may be a slow wake.
		_, changeErr := p.records.ChangeSandbox(ctx, userID, box.Ref, func(_ state.Change, box *state.Sandbox) { box.WokeUnready = true })
		return false, errors.Join(err, changeErr)
	}
	if err != nil {
		return false, err
	}
	observation := p.Observation(seen, box.Generation, true)
	observation.Asked = asked
	_, err = p.records.ChangeSandbox(ctx, userID, box.Ref, func(rec state.Change, box *state.Sandbox) { rec.Observe(box, observation) })
	return resumed, err
}
