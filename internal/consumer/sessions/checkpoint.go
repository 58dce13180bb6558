package sessions

import (
	"context"

	"github.com/sandmeter/sandmeter/internal/consumer/state"
	"github.com/sandmeter/sandmeter/internal/events"
)

// Checkpoint stores the files of a sandbox that [Service.Route] gave. An error that is no *[events.Error] is worth another try.
func (s *Service) Checkpoint(ctx context.Context, userID string, ref state.Ref) (*events.CheckpointResult, error) {
	return s.workspaces.Checkpoint(ctx, userID, ref)
}

// describe gives the sandbox field of a session's results, or nil if it has no sandbox.
func describe(rec state.Change, session *state.Session) *events.Sandbox {
	sandbox := session.Binding.Describe()
	if sandbox != nil {
		sandbox.CheckpointError = rec.CheckpointError(session.Binding)
	}
	return sandbox
}
