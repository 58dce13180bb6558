package store

import (
	"context"

	"github.com/sandmeter/sandmeter/internal/consumer/state"
	"github.com/sandmeter/sandmeter/internal/streams"
)

// ClosedSessions holds the sessions that have left their users' records.
type ClosedSessions struct {
	bucket *streams.Bucket
	now    func() state.Time
}

// archived is a session that has left its user's record.
type archived struct {
	Session state.Session `json:"session"`
}

func archiveKey(userID, sessionID string) string {
	return "closed." + userKey(userID) + "." + sessionID
}

func (s *ClosedSessions) save(ctx context.Context, userID string, session *state.Session) error {
	_, err := streams.Change(ctx, s.bucket, archiveKey(userID, session.ID), func(a *archived) error {
		// A consumer that was frozen may bring an earlier life of a session that has been reopened since.
		if session.ClosedAt > a.Session.ClosedAt || (session.ClosedAt == a.Session.ClosedAt && !a.Session.Final()) {
			a.Session = *session
		}
		return nil
	})
	return err
}

// Load gives an archived session, or nil.
func (s *ClosedSessions) Load(ctx context.Context, userID, sessionID string) (*state.Session, error) {
	a, err := streams.Load[archived](ctx, s.bucket, archiveKey(userID, sessionID))
	if a == nil || a.Session.Forgotten(s.now()) {
		return nil, err
	}
	return &a.Session, nil
}
