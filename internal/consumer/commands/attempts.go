package commands

import (
	"context"
	"errors"
	"time"

	"github.com/sandmeter/sandmeter/internal/consumer/sessions"
	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/guest"
	"github.com/sandmeter/sandmeter/internal/providers"
	"github.com/sandmeter/sandmeter/internal/wait"
)

// maxStarts bounds the attempts that one handler makes at a command that keeps not starting.
const maxStarts = 5

// attempts runs a command that must run at most once. run gets a route if it is
// to send the start, and nil if that was somebody else's to send. While run
// proves that nothing started, a sandbox is made sure of and it is tried again.
func (h *handler) attempts(ctx context.Context, c *events.InSandbox, root bool, run func(start, *sessions.Route) error) error {
	var runErr error
	for tries := 1; ; tries++ {
		var route *sessions.Route
		if h.entry().Phase == waiting {
			next, err := h.route(ctx, c, tries, runErr)
			if err != nil {
				return err
			}
			won, err := h.claim(ctx, start{Sandbox: next.Binding, Tag: next.Tag, Root: root})
			if err != nil {
				return err
			}
			if won {
				route = next
			}
		}
		attempt := h.entry().Start
		left := h.sessions.RunsIn(ctx, c.UserID, c.SessionID, attempt.Sandbox.Ref)
		runErr = run(attempt, route)
		left()
		if runErr == nil && (route == nil || route.Elsewhere) {
			if err := h.sessions.NoteWork(h.life.finishing, c.UserID, attempt.Sandbox.Ref); err != nil {
				h.log().Warn("could not record where the user last worked", "error", err)
			}
		}
		if !errors.Is(runErr, guest.ErrNotStarted) {
			return runErr
		}
		if err := h.unclaim(h.life.finishing, attempt); err != nil {
			return err
		}
		if err := h.startable(h.entry()); err != nil {
			return err
		}
		if err := h.beforeRetry(ctx, tries, runErr); err != nil {
			return err
		}
	}
}

// route finds where a command runs, once it is its turn. failed is why the try before did not work, if there was one.
func (h *handler) route(ctx context.Context, c *events.InSandbox, tries int, failed error) (*sessions.Route, error) {
	wanted := func() bool { return h.stillStartable(ctx) == nil }
	if h.sessions.AwaitTurn(ctx, c, h.storedAt().Add(c.StartWithin()+time.Millisecond), wanted) {
		if err := h.stillStartable(ctx); err != nil {
			return nil, err
		}
	}
	// A rate limit says nothing about the sandbox, and a probe for each command would only add to it.
	throttled := errors.Is(failed, providers.ErrRateLimited) && tries < maxStarts
	return h.sessions.Route(ctx, c, failed != nil && !throttled)
}

// stillStartable is startable, for an entry that may have changed since it was read.
func (h *handler) stillStartable(ctx context.Context) error {
	if err := h.refresh(ctx); err != nil {
		return err
	}
	return h.startable(h.entry())
}

// beforeRetry waits as the provider asked, or ends a command that has not run after too many tries.
func (h *handler) beforeRetry(ctx context.Context, tries int, cause error) error {
	delay := retryDelay(tries-1, cause)
	if ctx.Err() == nil && (tries >= maxStarts || delay > h.runner.AcquireTimeout) {
		return events.Errorf(events.CodeProviderUnavailable, "the sandbox did not take the command: %v", cause)
	}
	wait.For(ctx, delay)
	return ctx.Err()
}

// retryDelay grows with the failures so far, and is at least what the provider asked for.
func retryDelay(failures int, cause error) time.Duration {
	return max(min(time.Duration(failures)*100*time.Millisecond, time.Second), providers.RetryAfter(cause))
}
