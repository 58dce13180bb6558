package commands

import (
	"context"

	"github.com/sandmeter/sandmeter/internal/events"
)

func (h *handler) setLimit(ctx context.Context, c *events.SetLimit) (result events.Result, err error) {
	result.UserCost, err = h.sessions.SetLimit(ctx, c, h.storedAt())
	return result, err
}

func (h *handler) list(ctx context.Context, c *events.List) (result events.Result, err error) {
	if result.List, err = h.sessions.List(ctx, c.UserID); err != nil {
		return result, err
	}
	return result, h.runner.index.list(ctx, h.runner.journal, c.UserID, result.List)
}
