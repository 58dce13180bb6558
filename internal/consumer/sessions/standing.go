package sessions

import (
	"context"

	"github.com/sandmeter/sandmeter/internal/consumer/state"
	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/providers"
)

// Standing is what a user's record says of the sandbox and the session that a command was started in.
type Standing struct {
	// Awake means that the sandbox can be asked about the command without waking it.
	Awake bool
	// Lost means that the sandbox, or the run of it that had the command, is gone or broken.
	Lost bool
	// Stop is why the session's commands were told to end, if they were, and Killed says that none is left.
	Stop   events.Status
	Killed bool
}

// Standing calls no provider and writes nothing.
func (s *Service) Standing(ctx context.Context, userID, sessionID, tag string, sent state.Binding) (standing Standing, err error) {
	if standing.Stop, standing.Killed, err = s.Stopped(ctx, userID, sessionID, tag, sent.Ref); err != nil {
		return standing, err
	}
	rec, err := s.records.Read(ctx, userID)
	if err != nil {
		return standing, err
	}
	box := rec.Sandbox(sent.Ref)
	standing.Lost = box == nil || box.State == providers.Gone || box.State == providers.Broken || rec.RolledBackSince(sent)
	standing.Awake = !standing.Lost && box.Running(rec.Now)
	return standing, nil
}
