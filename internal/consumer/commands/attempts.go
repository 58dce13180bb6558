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

// confirmTimeout bounds the question whether a refused start ran after all. The sandbox may well be out of reach.
const confirmTimeout = 3 * time.Second

// attempts runs a command that must run at most once. run gets a route if it is
// to send the start, and nil if that was somebody else's to send. While run
// says that nothing started, a sandbox is made sure of and it is tried again.
func (h *handler) attempts(ctx context.Context, c *events.InSandbox, root bool, run func(start, *sessions.Route) error) error {
	var runErr error
	for backoff := wait.Provider.Backoff(); ; {
		route, err := h.nextAttempt(ctx, c, root, backoff, runErr)
		if err != nil {
			return err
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
		if err := h.unclaim(h.life.finishing, attempt, runErr); err != nil {
			return err
		}
	}
}

// nextAttempt brings the entry to [starting], or says why the command does not run. It gives
// a route if this handler is to send the start. failed is why the try before did not work, if there was one.
func (h *handler) nextAttempt(ctx context.Context, c *events.InSandbox, root bool, backoff *wait.Backoff, failed error) (*sessions.Route, error) {
	var route *sessions.Route
	err := h.startable(h.entry())
	if err != nil && h.entry().Phase == done || h.entry().Phase == starting {
		return nil, err
	}
	if err == nil && failed != nil {
		err = h.beforeRetry(ctx, backoff, failed)
	}
	if err == nil {
		route, err = h.route(ctx, c, backoff.Failures()+1, failed)
	}
	if refused := h.entry().Refused; refused.Name != "" && err == nil && route.Binding.Ref != refused.Sandbox.Ref {
		if ran, err := h.confirmRefusal(ctx); ran || err != nil {
			return nil, err
		}
	}
	won := false
	if err == nil {
		won, err = h.claim(ctx, start{Sandbox: route.Binding, Tag: route.Tag, Root: root})
	}
	if _, verdict := errors.AsType[*events.Error](err); verdict || errors.Is(err, errCancelled) {
		if ran, err := h.confirmRefusal(ctx); ran || err != nil {
			return nil, err
		}
	}
	if !won {
		return nil, err
	}
	return route, nil
}

// confirmRefusal asks the sandbox about a start that its provider refused, before the command goes elsewhere or is
// reported as not run. If it ran after all, or the sandbox cannot tell, it is the entry's attempt again. If the sandbox cannot be asked,
// the provider's word stands: a client reports a refusal only where the provider gives it to no request that it passed on.
func (h *handler) confirmRefusal(ctx context.Context) (ran bool, err error) {
	refused := h.entry().Refused
	if refused.Name == "" {
		return false, nil
	}
	if box, err := h.sessions.Box(refused.Sandbox.Ref); err == nil {
		callCtx, cancel := context.WithTimeout(providers.InLane(ctx, providers.Urgent), confirmTimeout)
		defer cancel()
		var sink startSink
		_, err := box.Follow(callCtx, refused.ref(h.from.ID), true, guest.Offsets{}, &sink)
		ran = sink.started || errors.Is(err, guest.ErrLost)
	}
	if ctx.Err() != nil {
		return false, ctx.Err()
	}
	if err := h.edit(ctx, func(e *entry) error { e.settleRefusal(refused, ran); return nil }); err != nil {
		return false, err
	}
	return h.entry().Phase == starting, nil
}

// startSink is the sink of a call that only asks whether a command has started.
type startSink struct{ started bool }

func (s *startSink) Started(int, string)                           { s.started = true }
func (*startSink) Output(events.OutputStream, int64, []byte) error { return nil }

// checkDisk fails if the sandbox has gone back to a snapshot since the start. It may then have forgotten a command that ran.
func (h *handler) checkDisk(ctx context.Context, attempt start) error {
	rolledBack, err := h.sessions.RolledBack(ctx, h.from.UserID, attempt.Sandbox)
	if rolledBack {
		return unknown("sandbox %s went back to its last pause while the command may have been running", attempt.Sandbox)
	}
	return err
}

// route finds where a command runs, once it is its turn. failed is why the try before did not work, if there was one.
func (h *handler) route(ctx context.Context, c *events.InSandbox, tries int, failed error) (*sessions.Route, error) {
	wanted := func() bool { return h.stillStartable(ctx) == nil }
	if h.sessions.AwaitTurn(ctx, c, time.Now().Add(h.untilExpired()), wanted) {
		if err := h.stillStartable(ctx); err != nil {
			return nil, err
		}
	}
	// A rate limit says nothing about the sandbox, and a probe for each command would only add to it.
	throttled := errors.Is(failed, providers.ErrRateLimited) && tries < wait.StartTries
	return h.sessions.Route(ctx, c, failed != nil && !throttled)
}

// stillStartable is startable, for an entry that may have changed since it was read.
func (h *handler) stillStartable(ctx context.Context) error {
	if err := h.refresh(ctx); err != nil {
		return err
	}
	return h.startable(h.entry())
}

// answered reports whether a call worked or was refused, so that trying it again would not help.
func answered(err error) bool {
	_, refused := errors.AsType[*events.Error](err)
	return err == nil || refused
}

// beforeRetry waits as the provider asked, or ends a command that has not run after too many tries.
func (h *handler) beforeRetry(ctx context.Context, backoff *wait.Backoff, cause error) error {
	delay := retryDelay(backoff, cause)
	if ctx.Err() == nil && (backoff.Failures() >= wait.StartTries || delay > h.runner.AcquireTimeout) {
		return events.Errorf(events.CodeProviderUnavailable, "the sandbox did not take the command: %v", cause)
	}
	backoff.Log(ctx, "send a command to its sandbox", cause)
	wait.For(ctx, delay)
	return ctx.Err()
}

// retryDelay counts a failure, and is at least what the provider asked for.
func retryDelay(backoff *wait.Backoff, cause error) time.Duration {
	return max(backoff.Next(), providers.RetryAfter(cause))
}
