package sessions

import (
	"context"
	"errors"

	"github.com/sandmeter/sandmeter/internal/consumer/state"
	"github.com/sandmeter/sandmeter/internal/events"
)

// NoteWork records that a command may have changed files in a sandbox.
func (s *Service) NoteWork(ctx context.Context, userID string, ref state.Ref) error {
	_, err := s.records.ChangeSandbox(ctx, userID, ref, state.Change.WorkedIn)
	return err
}

// NoteBackground records that the session has a command which outlives its result.
func (s *Service) NoteBackground(ctx context.Context, userID, sessionID string) error {
	return s.records.ChangeSession(ctx, userID, sessionID, state.Change.NoteBackground)
}

// AddTerminal counts a terminal against its session's limit.
func (s *Service) AddTerminal(ctx context.Context, c *events.Terminal) error {
	var refusal error
	err := s.records.ChangeSession(ctx, c.UserID, c.SessionID, func(_ state.Change, session *state.Session) { refusal = session.AddTerminal(c.ID) })
	return errors.Join(err, refusal)
}

// RemoveTerminal undoes AddTerminal.
func (s *Service) RemoveTerminal(ctx context.Context, c *events.Terminal) error {
	return s.records.ChangeSession(ctx, c.UserID, c.SessionID, func(_ state.Change, session *state.Session) { session.RemoveTerminal(c.ID) })
}
