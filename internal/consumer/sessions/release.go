package sessions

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
	var session *state.Session
	_, err := s.records.Change(ctx, userID, func(rec state.Change) error {
		held, session = nil, rec.Session(sessionID, rec.Now)
		if session == nil {
			return nil
		}
		box := rec.Held(session)
		rec.Close(session, state.Released, rec.Now)
		if box != nil && len(box.Stops) > 0 && box.Running(rec.Now) && s.pools[box.Provider] != nil {
			held = box
			rec.Take(box, state.Kill)
		}
		return nil
	})
	switch {
	case err != nil:
		return err
	case session == nil:
		return s.releaseArchived(ctx, userID, sessionID)
	}
	if err := s.store.Setups.Erase(ctx, session); err != nil || held == nil {
		return err
	}
	callCtx, cancel := context.WithTimeout(ctx, killWait)
	defer cancel()
	// Its own stop is the newest; any before it are other releases' to wait for.
	return s.pools[held.Provider].Kill(ctx, callCtx, userID, held, held.Stops[len(held.Stops)-1:])
}

// releaseArchived keeps a session that lapsed from being reopened.
func (s *Service) releaseArchived(ctx context.Context, userID, sessionID string) error {
	rec, session, err := s.find(ctx, userID, sessionID)
	if err != nil || session.Ending != state.Lapsed {
		return err
	}
	return s.store.Archive(ctx, rec.Record, session.AsReleased())
}
