package sandboxes

import (
	"context"
	"time"

	"github.com/sandmeter/sandmeter/internal/consumer/state"
)

// killWait is how long a release waits to see its session's commands killed.
// A sandbox that does not answer must not hold it up; the killing then goes on in the background.
const killWait = 3 * time.Second

// Release closes a session and ends its commands. Releasing it again changes nothing.
func (s *Service) Release(ctx context.Context, userID, sessionID string) error {
	var held *state.Sandbox
	listed := false
	_, err := s.records.change(ctx, userID, func(tx state.Change) error {
		session := tx.Session(sessionID, tx.Now)
		if held, listed = nil, session != nil; !listed {
			return nil
		}
		box := tx.Held(session)
		tx.Close(session, state.Released, tx.Now)
		if box != nil && len(box.Stops) > 0 && box.Running(tx.Now) && s.backends[box.Provider] != nil {
			held = box
			tx.Take(box, state.Kill)
		}
		return nil
	})
	switch {
	case err != nil:
		return err
	case !listed:
		return s.releaseArchived(ctx, userID, sessionID)
	case held == nil:
		return nil
	}
	limit, cancel := context.WithTimeout(ctx, killWait)
	defer cancel()
	// Its own stop is the newest; any before it are other releases' to wait for.
	return job{s, s.backends[held.Provider], userID, held, limit}.kill(ctx, held.Stops[len(held.Stops)-1:])
}

// releaseArchived keeps a session that lapsed from being reopened.
func (s *Service) releaseArchived(ctx context.Context, userID, sessionID string) error {
	_, session, err := s.find(ctx, userID, sessionID)
	if err != nil || session.Ending != state.Lapsed {
		return err
	}
	released := *session
	released.Ending = state.Released
	return s.shelf.archive(ctx, userID, &released)
}
