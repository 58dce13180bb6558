package commands

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/sandmeter/sandmeter/internal/consumer/sessions"
	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/guest"
	"github.com/sandmeter/sandmeter/internal/streams"
	"github.com/sandmeter/sandmeter/internal/wait"
)

// cancel ends another command. It writes itself into the target's entry first,
// so from then on the target either never starts or is killed by whoever reaches it.
func (h *handler) cancel(ctx context.Context, c *events.Cancel) (result events.Result, err error) {
	result.Cancel, err = h.cancelTarget(ctx, c)
	return result, err
}

func (h *handler) cancelTarget(ctx context.Context, c *events.Cancel) (*events.CancelResult, error) {
	for began, tries := time.Now(), 1; ; tries++ {
		target, err := streams.Change(ctx, h.runner.journal, c.TargetID, func(e *entry) error { return noteCancel(e, c) })
		if err != nil {
			return nil, err
		}
		status, err := h.kill(ctx, c, target.Value)
		switch {
		case err == nil:
			return &events.CancelResult{Status: status}, nil
		case ctx.Err() != nil:
			return nil, ctx.Err()
		case errors.Is(err, guest.ErrLost) || tries > 1 && time.Since(began) > h.runner.AcquireTimeout:
			return nil, unknown("could not confirm that %s has ended: %v", c.TargetID, err)
		}
		delay := retryDelay(tries, err)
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

func noteCancel(e *entry, c *events.Cancel) error {
	if e.forgotten() {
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

func (h *handler) kill(ctx context.Context, c *events.Cancel, target *entry) (events.CancelStatus, error) {
	ours := target.cancelledBy() == c.ID
	switch {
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
	return box.Kill(ctx, attempt.ref(c.TargetID), events.StatusCancelled)
}
