package httpcall

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/sandmeter/sandmeter/internal/providers"
	"github.com/sandmeter/sandmeter/internal/wait"
)

// WaitReady polls look, quickly at first, until it reports a sandbox that takes
// commands, or one that never will. One failed look does not end the wait.
func (c *Caller) WaitReady(
	ctx context.Context, look func(context.Context) (sandbox providers.Sandbox, ready bool, err error),
) (providers.Sandbox, error) {
	const call = "wait for readiness"
	// unreadyFor is how far into the wait the sandbox was last seen not to be ready.
	began, unreadyFor, alwaysRunning := time.Now(), time.Duration(0), true
	fail := func(err error) error {
		if unreadyFor < time.Since(began)/2 || !alwaysRunning || !errors.Is(ctx.Err(), context.DeadlineExceeded) {
			return Amend(err, call, true)
		}
		e := c.Unsent(call, providers.ErrUnavailable, "")
		e.Cause = fmt.Errorf("%w: %w", providers.ErrNeverReady, ctx.Err())
		return e
	}
	for poll := wait.Poll.UpTo(time.Second).Backoff(); ; {
		var ready bool
		sandbox, err := providers.Retry(ctx, func(ctx context.Context) (s providers.Sandbox, err error) {
			s, ready, err = look(ctx)
			return s, err
		})
		if err != nil {
			return providers.Sandbox{}, fail(err)
		}
		if ready {
			return sandbox, nil
		}
		if kind := Obstacle(sandbox.State); kind != nil {
			return sandbox, c.Unsent(call, kind, "")
		}
		unreadyFor, alwaysRunning = time.Since(began), alwaysRunning && sandbox.State == providers.Running
		if !poll.Wait(ctx) {
			return sandbox, fail(c.BrokeOff(ctx, call, nil))
		}
	}
}

// Obstacle is the kind of failure that a sandbox in this state gives to a call
// that needs it running, or nil if it is running or on its way.
func Obstacle(state providers.State) error {
	switch state {
	case providers.Gone:
		return providers.ErrNotFound
	case providers.Broken:
		return providers.ErrBroken
	case providers.Paused:
		return providers.ErrNotRunning
	default:
		return nil
	}
}

// Turn lets callers go one at a time, each waiting only as long as its context allows.
type Turn chan struct{}

// NewTurn makes a Turn that nobody holds.
func NewTurn() Turn { return make(Turn, 1) }

// Take reports whether it got the turn before ctx ended.
func (t Turn) Take(ctx context.Context) bool {
	if ctx.Err() != nil {
		return false
	}
	select {
	case t <- struct{}{}:
		return true
	case <-ctx.Done():
		return false
	}
}

// Release gives up a turn that was taken.
func (t Turn) Release() { <-t }
