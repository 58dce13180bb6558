package commands

import (
	"context"

	"github.com/sandmeter/sandmeter/internal/events"
)

func (h *handler) acquire(ctx context.Context, c *events.Acquire) (result events.Result, err error) {
	result.Sandbox, err = h.sessions.Acquire(ctx, c, h.storedAt())
	return result, err
}

func (h *handler) adopt(ctx context.Context, c *events.Adopt) (result events.Result, err error) {
	result.Sandbox, err = h.sessions.Adopt(ctx, c)
	return result, err
}

func (h *handler) release(ctx context.Context, c *events.Release) (events.Result, error) {
	return events.Result{}, h.sessions.Release(ctx, c.UserID, c.SessionID)
}

func (h *handler) terminate(ctx context.Context, c *events.Terminate) (result events.Result, err error) {
	result.Terminated, err = h.sessions.Terminate(ctx, c)
	if err == nil && len(result.Terminated.Failed) > 0 {
		err = events.Errorf(events.CodeTerminateIncomplete, "not everything is known to be destroyed; see terminated.failed. What is left is still metered, and is tried again")
	}
	return result, err
}

func (h *handler) usage(ctx context.Context, c *events.Usage) (result events.Result, err error) {
	if c.SessionID == "" {
		result.UserCost, err = h.sessions.UserCost(ctx, c.UserID)
		return result, err
	}
	result.Sandbox, result.Cost, err = h.sessions.Usage(ctx, c.UserID, c.SessionID)
	return result, err
}
