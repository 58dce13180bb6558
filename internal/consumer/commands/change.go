package commands

import (
	"cmp"
	"context"
	"errors"

	"github.com/sandmeter/sandmeter/internal/consumer/sessions"
	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/guest"
	"github.com/sandmeter/sandmeter/internal/wait"
)

func (h *handler) writeFile(ctx context.Context, c *events.FileWrite) (events.Result, error) {
	change := guest.Change{Path: c.Path, Content: c.Content, Offset: c.Offset}
	if bits, given := c.Permissions(); given {
		change.Mode = &bits
	}
	size, err := h.change(ctx, c.Target(), change)
	if err != nil {
		return events.Result{}, err
	}
	return events.Result{File: &events.File{Size: size}}, nil
}

func (h *handler) removeFile(ctx context.Context, c *events.FileRemove) (events.Result, error) {
	_, err := h.change(ctx, c.Target(), guest.Change{Path: c.Path, Remove: true})
	return events.Result{}, err
}

// change makes a change of files at most once, and gives a written file's size.
func (h *handler) change(ctx context.Context, c *events.InSandbox, change guest.Change) (size int64, err error) {
	err = h.attempts(ctx, c, false, func(attempt start, route *sessions.Route) error {
		change.Ref = attempt.ref(h.from.ID)
		err := h.call(ctx, attempt.Tag, attempt.Sandbox.Ref, func(callCtx context.Context) (err error) {
			if route != nil {
				if size, err = route.Box.Change(callCtx, change); decided(err) {
					return err
				}
			}
			size, err = h.followChange(ctx, callCtx, attempt, change)
			return err
		})
		if decided(err) || ctx.Err() != nil {
			return err
		}
		return unknown("the %s may or may not have happened: %v", h.op, err)
	})
	return size, err
}

// decided reports whether a change is known to have been made, refused or never begun.
func decided(err error) bool { return answered(err) || errors.Is(err, guest.ErrNotStarted) }

// followChange asks the sandbox what came of a change whose answer was lost, until callCtx ends or nothing more can be learnt.
func (h *handler) followChange(ctx, callCtx context.Context, attempt start, change guest.Change) (int64, error) {
	box, err := h.sessions.Box(attempt.Sandbox.Ref)
	if err != nil {
		return 0, unknown("the %s may have begun, and %v", h.op, err)
	}
	for backoff := wait.Provider.Backoff(); ; {
		size, err := box.FollowChange(callCtx, change)
		if decided(err) || errors.Is(err, guest.ErrLost) {
			return size, cmp.Or(h.checkDisk(ctx, attempt), err)
		}
		if callCtx.Err() != nil {
			return 0, err
		}
		backoff.Log(ctx, "learn what came of a change of files", err)
		fate, recoverErr := h.sessions.Recover(ctx, callCtx, h.from.UserID, h.from.SessionID, attempt.Sandbox.Ref)
		if recoverErr != nil || fate != sessions.Unclear || !wait.For(callCtx, retryDelay(backoff, err)) {
			return 0, err
		}
	}
}
