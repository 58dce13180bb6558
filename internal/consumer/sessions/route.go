package sessions

import (
	"context"
	"errors"

	"github.com/sandmeter/sandmeter/internal/consumer/state"
	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/guest"
)

// Route is where a session's command runs.
type Route struct {
	Box     guest.Box
	Binding state.Binding
	// Tag marks the command as the session's, so that closing the session ends it.
	Tag string
	Env events.Env
	// Elsewhere means that the user last worked in another sandbox.
	Elsewhere bool
}

// Route finds where a command runs, and renews the session's lease. While all is
// well it reads one record, calls no provider, and seldom writes. With recheck,
// or if the sandbox is in doubt, it first makes sure of it or acquires another.
func (s *Service) Route(ctx context.Context, c *events.InSandbox, recheck bool) (*Route, error) {
	rec, session, err := s.find(ctx, c.UserID, c.SessionID)
	if err != nil {
		return nil, err
	}
	if err := errors.Join(rec.Refusal(session), expected(c, session)); err != nil {
		return nil, err
	}
	s.keepClosely(ctx, c.UserID, session)
	if rec.NeedsRenewal(session) {
		if err := s.records.ChangeSession(ctx, c.UserID, c.SessionID, state.Change.Renew); err != nil {
			return nil, err
		}
	}
	if recheck || !s.trusted(rec, rec.Held(session)) {
		got, err := s.place(ctx, c.UserID, c.SessionID)
		if err != nil {
			return nil, err
		}
		session = got.session
		if err := expected(c, session); err != nil {
			return nil, err
		}
	}
	setup, err := s.store.Setups.Load(ctx, session)
	if err != nil {
		return nil, err
	}
	box, err := s.pools.Box(session.Binding.Ref)
	return &Route{Box: box, Binding: session.Binding, Tag: session.Tag, Env: setup.Env, Elsewhere: rec.LastWorked(session.Workspace) != session.Binding.Ref}, err
}

// trusted reports whether a command can be sent straight to a sandbox. A start
// that fails unclearly can never be run elsewhere, so where there is reason to
// expect a failure, a harmless probe goes first.
func (s *Service) trusted(rec state.Change, box *state.Sandbox) bool {
	if box == nil || !box.Running(rec.Now) || box.NeedsProbe || box.CheckAt != 0 || rec.Restoring(box) {
		return false
	}
	pool := s.pools[box.Provider]
	return pool != nil && !pool.Health.Sweep().Failing
}

func expected(c *events.InSandbox, session *state.Session) error {
	if c.ExpectSandbox == "" || c.ExpectSandbox == session.Binding.String() {
		return nil
	}
	return events.Errorf(events.CodeSandboxChanged, "the session's sandbox is %q, not the expected %q; nothing ran", session.Binding.String(), c.ExpectSandbox)
}
