package commands

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"time"

	"github.com/sandmeter/sandmeter/internal/consumer/sessions"
	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/guest"
	"github.com/sandmeter/sandmeter/internal/wait"
)

// overtime is how long past its timeout the sandbox has to end a command itself.
const overtime = 3 * time.Second

// job is the command as the sandbox gets it.
func (h *handler) job(attempt start, route *sessions.Route, p events.Process, timeout time.Duration) guest.Job {
	env := route.Env
	if len(p.Env) > 0 {
		env = events.Env{}
		maps.Copy(env, route.Env)
		maps.Copy(env, p.Env)
	}
	return guest.Job{Ref: attempt.ref(h.from.ID), Session: attempt.Tag, Cwd: p.Cwd, Env: env, Timeout: timeout}
}

func (h *handler) exec(_ context.Context, c *events.Exec) (result events.Result, err error) {
	ctx := h.life.following // at shutdown an exec is handed over at once
	out := h.newOutput(ctx, c.Excerpt())
	defer out.close()
	err = h.attempts(ctx, c.Target(), c.RunAs == events.AsRoot, func(attempt start, route *sessions.Route) (err error) {
		f := &follower{h: h, exec: c, attempt: attempt, out: out, startOnly: c.Background}
		if f.box, err = h.sessions.Box(attempt.Sandbox.Ref); err != nil {
			return unknown("the command may have started, and %v", err)
		}
		end, err := f.run(ctx, route)
		if err == nil {
			result.Exec = out.describe(end)
		}
		return err
	})
	return result, err
}

// follower stays with one attempt at an exec until it knows how that ended.
type follower struct {
	h       *handler
	exec    *events.Exec
	attempt start
	box     guest.Box
	out     *output
	// startOnly stops following once the command is known to have started.
	startOnly bool
}

func (f *follower) run(ctx context.Context, route *sessions.Route) (guest.End, error) {
	var lostAt time.Time
	// The time without contact may have gone on waiting for NATS, while the provider paused the sandbox.
	// So once it is up, the sandbox is still woken, and tried one last time.
	lastTry := false
	for backoff := wait.Provider.Backoff(); ; route = nil {
		began, inTime, contacts, offsets := time.Now(), f.untilOverdue() > 0, f.out.contacts, f.out.offsets()
		end, err := f.attach(ctx, route)
		if ctx.Err() != nil && err != nil {
			return end, ctx.Err()
		}
		if f.conclusive(err, route != nil) {
			if route == nil {
				return end, cmp.Or(f.h.checkDisk(ctx, f.attempt), err)
			}
			return end, err
		}
		if errors.Is(err, errChunkMemory) {
			continue
		}
		// A stream that breaks at once shows that the command lives, which is worth waiting for only until its timeout.
		contact := f.out.contacts > contacts && inTime
		if f.out.offsets() != offsets || (contact && time.Since(began) > time.Second) {
			backoff.Reset()
		}
		first := backoff.Failures() == 0
		if first || contact {
			lostAt = time.Now()
		} else if lastTry {
			return end, unknownEnd(err)
		}
		lastTry = time.Since(lostAt) > f.h.runner.AcquireTimeout
		delay := retryDelay(backoff, err)
		// The first failure is most likely just a broken stream.
		hopeless := errors.Is(err, guest.ErrLost) || errors.Is(err, guest.ErrNotStarted)
		if !first || hopeless {
			if end, over, err := f.checkSandbox(ctx, err, hopeless); over {
				return end, err
			}
		}
		wait.For(ctx, delay)
	}
}

func unknownEnd(cause error) error {
	return unknown("the command may have run, but its end cannot be learnt: %v", cause)
}

// conclusive reports whether attach has said how the attempt ended. That it did not run is not believed of a command
// that was seen to. Nor is a retryable refusal, such as a full disk, believed of any call but the start itself.
func (f *follower) conclusive(err error, sentStart bool) bool {
	if refusal, refused := errors.AsType[*events.Error](err); refused {
		return !f.out.begun() && (sentStart || !refusal.Retryable)
	}
	return err == nil || (errors.Is(err, guest.ErrNotStarted) && !f.out.begun())
}

// untilOverdue is how long the sandbox still has to end the command by itself.
func (f *follower) untilOverdue() time.Duration {
	return f.h.runner.Clock.Until(f.attempt.At.Add(f.exec.Timeout() + overtime))
}

// attach starts the command if there is a route, and otherwise joins it.
func (f *follower) attach(ctx context.Context, route *sessions.Route) (guest.End, error) {
	c, ref := f.exec, f.attempt.ref(f.h.from.ID)
	if route != nil {
		if c.Background {
			if err := f.h.sessions.NoteBackground(ctx, c.UserID, c.SessionID); err != nil {
				return guest.End{}, errors.Join(guest.ErrNotStarted, err)
			}
		}
		job := f.h.job(f.attempt, route, c.Process, c.Timeout())
		job.Command, job.Stdin, job.Background = c.Command, c.Stdin, c.Background
		ctx, cancel := context.WithTimeout(ctx, f.untilOverdue())
		defer cancel()
		return f.box.Start(ctx, job, f.out)
	}

	if err := errors.Join(f.out.awaitMemory(), f.h.refresh(ctx), f.out.catchUp()); err != nil {
		return guest.End{}, err
	}
	// The sandbox enforces the timeout too, but the spool is the user's to tamper with.
	var reason events.Status
	limit := f.untilOverdue()
	switch {
	case f.h.entry().cancelledBy() != "":
		reason = events.StatusCancelled
	case limit <= 0 && !f.startOnly:
		reason = events.StatusTimedOut
	}
	if reason != "" {
		if _, err := kill(ctx, f.box, ref, reason); err != nil {
			return guest.End{}, err
		}
		limit = 5 * time.Minute // for what output is left
	}
	if f.startOnly {
		limit = f.h.runner.AcquireTimeout
	}
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	return f.box.Follow(ctx, ref, f.startOnly, f.out.offsets(), f.out)
}

// checkSandbox asks what became of the sandbox, and reports whether following is over.
func (f *follower) checkSandbox(ctx context.Context, cause error, hopeless bool) (end guest.End, over bool, err error) {
	callCtx, cancel := context.WithTimeout(ctx, max(f.h.runner.AcquireTimeout, 2*time.Second))
	defer cancel()
	fate, err := f.h.sessions.Recover(ctx, callCtx, f.h.from.UserID, f.h.from.SessionID, f.attempt.Sandbox.Ref)
	switch {
	case err != nil:
		return end, true, err
	case f.h.entry().Phase == done:
		return end, true, errAnswered
	case fate == sessions.Terminated:
		return guest.End{Status: events.StatusCancelled, Duration: f.h.runner.Clock.Since(f.attempt.At)}, true, nil
	case fate == sessions.Lost:
		return end, true, unknown("sandbox %s was lost while the command may have been running", f.attempt.Sandbox)
	}
	if err := f.h.checkDisk(ctx, f.attempt); err != nil {
		return end, true, err
	}
	if hopeless {
		return end, true, unknownEnd(cause)
	}
	f.h.log().Debug("lost touch with a command; trying again", "provider", f.attempt.Sandbox.Provider, "sandbox_id", f.attempt.Sandbox.ID, "error", cause)
	return end, false, nil
}

// abandon tries once to end a process that nobody is going to follow. Its result does not claim that this worked.
func (h *handler) abandon(ctx context.Context, attempt start) {
	box, err := h.sessions.Box(attempt.Sandbox.Ref)
	if err != nil || !cancellable(h.op) {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
	defer cancel()
	if _, err := kill(ctx, box, attempt.ref(h.from.ID), events.StatusCancelled); err != nil {
		h.log().Warn("could not end an abandoned command; its timeout or its session's end will", "error", err)
	}
}
