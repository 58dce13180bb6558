package commands

import (
	"context"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/wait"
)

func (h *handler) checkpoint(ctx context.Context, c *events.Checkpoint) (result events.Result, err error) {
	meant, _, err := h.sessions.Usage(ctx, c.UserID, c.SessionID)
	if err != nil {
		return result, err
	}
	var failed error
	for backoff := wait.Provider.Backoff(); ; {
		route, err := h.route(ctx, c.Target(), backoff.Failures()+1, failed)
		if err != nil {
			return result, err
		}
		result.Sandbox = route.Binding.Describe()
		// A checkpoint of the next sandbox would vouch for work that it does not have.
		if now := result.Sandbox; meant != nil && now.Identity != meant.Identity && now.LeftBehind != "" {
			return result, events.Errorf(events.CodeSandboxChanged, "the session had to leave %s before its files were stored; no checkpoint was taken", meant.Identity)
		}
		result.Checkpoint, failed = h.sessions.Checkpoint(ctx, c.UserID, route.Binding.Ref)
		if answered(failed) {
			return result, failed
		}
		if err := h.beforeRetry(ctx, backoff, failed); err != nil {
			return result, err
		}
	}
}
