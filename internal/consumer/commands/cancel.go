package commands

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/sandmeter/sandmeter/internal/consumer/sessions"
	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/guest"
	"github.com/sandmeter/sandmeter/internal/providers"
	"github.com/sandmeter/sandmeter/internal/streams"
	"github.com/sandmeter/sandmeter/internal/wait"
)

// killTimeout bounds one kill. A sandbox can keep a call open for ever with heartbeats.
const killTimeout = 20 * time.Second

func kill(ctx context.Context, box guest.Box, ref guest.Ref, reason events.Status) (events.CancelStatus, error) {
	ctx, cancel := context.WithTimeout(providers.InLane(ctx, providers.Urgent), killTimeout)
	defer cancel()
	return box.Kill(ctx, ref, reason)
}

// cancel ends another command. Cancels of one command share the work, so a flood of them costs the provider no more than one.
func (h *handler) cancel(ctx context.Context, c *events.Cancel) (result events.Result, err error) {
	shared, err, _ := h.runner.cancels.Do(c.TargetID+" "+c.UserID, func() (any, error) { return h.cancelTarget(ctx, c) })
	result.Cancel, _ = shared.(*events.CancelResult)
	return result, err
}

// cancelTarget writes the cancel into the target's entry first, so from
// then on the target either never starts or is killed by whoever reaches it.
func (h *handler) cancelTarget(ctx context.Context, c *events.Cancel) (*events.CancelResult, error) {
	for began, backoff := time.Now(), wait.Provider.Backoff(); ; {
		target, err := streams.Change(ctx, h.runner.journal, c.TargetID, func(e *entry) error { return e.noteCancel(c, h.runner.Clock.Now()) })
		if err != nil {
			return nil, err
		}
		status, err := h.killTarget(ctx, c, target.Value)
		switch {
		case err == nil:
			return &events.CancelResult{Status: status}, nil
		case ctx.Err() != nil:
			return nil, ctx.Err()
		case errors.Is(err, guest.ErrLost) || (backoff.Failures() > 0 && time.Since(began) > h.runner.AcquireTimeout):
			return nil, unknown("could not confirm that %s has ended: %v", c.TargetID, err)
		}
		delay := retryDelay(backoff, err)
		callCtx, stop := context.WithTimeout(ctx, max(h.runner.AcquireTimeout, 2*time.Second))
		fate, err := h.sessions.Recover(ctx, callCtx, c.UserID, target.Value.SessionID, target.Value.Start.Sandbox.Ref)
		stop()
		if err != nil {
			return nil, err
		}
		if fate != sessions.Unclear {
			return &events.CancelResult{Status: events.CancelAlreadyEnded}, nil
		}
		wait.For(ctx, delay)
	}
}

func (e *entry) noteCancel(c *events.Cancel, now time.Time) error {
	if e.forgotten(now) {
		*e = entry{}
	}
	if e.Hash != "" && (e.UserID != c.UserID || !cancellable(e.Op)) {
		return events.Errorf(events.CodeNotFound, "this user has no exec or terminal with the id %s", c.TargetID)
	}
	if (e.Phase != done || e.Status == events.StatusRunning) && !slices.ContainsFunc(e.Cancels, func(o cancellation) bool { return o.UserID == c.UserID }) {
		e.Cancels = append(e.Cancels, cancellation{UserID: c.UserID, ID: c.ID})
	}
	return nil
}

func (h *handler) killTarget(ctx context.Context, c *events.Cancel, target *entry) (events.CancelStatus, error) {
	ours := target.cancelledBy() == c.ID
	switch {
	case target.Phase == waiting && target.Refused.Name != "":
		return h.killRefused(ctx, c.TargetID, target.Refused)
	case target.Phase == waiting, target.Status == events.StatusCancelled && target.Start.Name == "":
		return events.CancelNotStarted, nil
	case target.Phase == done && target.Status == events.StatusCancelled && ours:
		return events.CancelCancelled, nil
	case target.Phase == done && target.Status != events.StatusRunning && !target.Unknown:
		return events.CancelAlreadyEnded, nil
	}
	attempt := target.Start
	// Asking a sandbox about a session that is long over could wake it, and cost money.
	if _, ended, err := h.sessions.Stopped(ctx, c.UserID, target.SessionID, attempt.Tag, attempt.Sandbox.Ref); err != nil || ended && target.Phase == done {
		return events.CancelAlreadyEnded, err
	}
	box, err := h.sessions.Box(attempt.Sandbox.Ref)
	if err != nil {
		return "", errors.Join(guest.ErrLost, err)
	}
	status, err := kill(ctx, box, attempt.ref(c.TargetID), events.StatusCancelled)
	if status == events.CancelNotStarted || errors.Is(err, guest.ErrLost) {
		// A sandbox that went back to a snapshot has lost the command together with its claim.
		if rolledBack, err := h.sessions.RolledBack(ctx, c.UserID, attempt.Sandbox); rolledBack || err != nil {
			return events.CancelAlreadyEnded, err
		}
	}
	return status, err
}

// killRefused makes sure of a start that the provider refused. As in [handler.confirmRefusal], its word stands if the sandbox cannot be asked.
func (h *handler) killRefused(ctx context.Context, id string, refused start) (events.CancelStatus, error) {
	ctx, cancel := context.WithTimeout(ctx, confirmTimeout)
	defer cancel()
	if box, err := h.sessions.Box(refused.Sandbox.Ref); err == nil {
		if status, err := kill(ctx, box, refused.ref(id), events.StatusCancelled); err == nil || errors.Is(err, guest.ErrLost) {
			return status, err
		}
	}
	return events.CancelNotStarted, nil
}
