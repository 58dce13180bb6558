package sandboxes

import (
	"context"
	"errors"
	"time"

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

// find gives a session, open or closed, and the record that it was looked for in.
func (s *Service) find(ctx context.Context, userID, sessionID string) (state.Change, *state.Session, error) {
	tx, err := s.records.read(ctx, userID)
	if err != nil {
		return tx, nil, err
	}
	session := tx.Session(sessionID, tx.Now)
	if session == nil {
		if session, err = s.shelf.closed(ctx, userID, sessionID); session == nil && err == nil {
			err = state.NoSession(sessionID)
		}
	}
	return tx, session, err
}

// Usage gives a session's sandbox and its cost so far. It calls no provider and writes nothing.
func (s *Service) Usage(ctx context.Context, userID, sessionID string) (*events.Sandbox, *events.Cost, error) {
	tx, session, err := s.find(ctx, userID, sessionID)
	if err != nil {
		return nil, nil, err
	}
	return session.Binding.Describe(), tx.Cost(session), nil
}

// AwaitTurn holds a command back while its session's provider is limiting our rate:
// at most until the given time, and only while wanted. It reports whether it may have waited.
func (s *Service) AwaitTurn(ctx context.Context, c *events.InSandbox, until time.Time, wanted func() bool) bool {
	// Whatever is wrong with the session is for Route to say.
	worksOn := func(provider string) bool {
		tx, session, err := s.find(ctx, c.UserID, c.SessionID)
		return err == nil && tx.Refusal(session) == nil && session.Binding.Provider == provider
	}
	for name, b := range s.backends {
		if b.Pacer.Throttled() && worksOn(name) {
			limit, cancel := context.WithDeadline(ctx, until)
			b.Pacer.AwaitTurn(limit, func() bool { return wanted() && worksOn(name) })
			cancel()
			return true
		}
	}
	return false
}

// Route finds where a command runs, and renews the session's lease. While all is
// well it reads one record, calls no provider, and seldom writes. With recheck,
// or if the sandbox is in doubt, it first makes sure of it or acquires another.
func (s *Service) Route(ctx context.Context, c *events.InSandbox, recheck bool) (*Route, error) {
	tx, session, err := s.find(ctx, c.UserID, c.SessionID)
	if err != nil {
		return nil, err
	}
	if err := errors.Join(tx.Refusal(session), expected(c, session)); err != nil {
		return nil, err
	}
	if tx.NeedsRenewal(session) {
		if err := s.records.changeSession(ctx, c.UserID, c.SessionID, state.Change.Renew); err != nil {
			return nil, err
		}
	}
	if recheck || !s.trusted(tx, tx.Held(session)) {
		got, err := s.place(ctx, c.UserID, c.SessionID)
		if err != nil {
			return nil, err
		}
		session = got.session
		if err := expected(c, session); err != nil {
			return nil, err
		}
	}
	setup, err := s.shelf.setup(ctx, session)
	if err != nil {
		return nil, err
	}
	box, err := s.Box(session.Binding.Ref)
	return &Route{Box: box, Binding: session.Binding, Tag: session.Tag, Env: setup.Env, Elsewhere: tx.LastWorked != session.Binding.Ref}, err
}

// trusted reports whether a command can be sent straight to a sandbox. A start
// that fails unclearly can never be run elsewhere, so where there is reason to
// expect a failure, a harmless probe goes first.
func (s *Service) trusted(tx state.Change, box *state.Sandbox) bool {
	if box == nil || !box.Running(tx.Now) || box.NeedsProbe || box.CheckAt != 0 {
		return false
	}
	b := s.backends[box.Provider]
	return b != nil && !b.sweep.Load().Failing
}

func expected(c *events.InSandbox, session *state.Session) error {
	if c.ExpectSandbox == "" || c.ExpectSandbox == session.Binding.String() {
		return nil
	}
	return events.Errorf(events.CodeSandboxChanged, "the session's sandbox is %q, not the expected %q; nothing ran", session.Binding.String(), c.ExpectSandbox)
}

// NoteWork records that a command may have changed files in a sandbox.
func (s *Service) NoteWork(ctx context.Context, userID string, ref state.Ref) error {
	_, err := s.records.changeBox(ctx, userID, ref, state.Change.WorkedIn)
	return err
}

// NoteBackground records that the session has a command which outlives its result.
func (s *Service) NoteBackground(ctx context.Context, userID, sessionID string) error {
	return s.records.changeSession(ctx, userID, sessionID, func(_ state.Change, session *state.Session) { session.Background = true })
}

// AddTerminal counts a terminal against its session's limit.
func (s *Service) AddTerminal(ctx context.Context, c *events.Terminal) error {
	var refusal error
	err := s.records.changeSession(ctx, c.UserID, c.SessionID, func(_ state.Change, session *state.Session) { refusal = session.AddTerminal(c.ID) })
	return errors.Join(err, refusal)
}

// RemoveTerminal undoes AddTerminal.
func (s *Service) RemoveTerminal(ctx context.Context, c *events.Terminal) error {
	return s.records.changeSession(ctx, c.UserID, c.SessionID, func(_ state.Change, session *state.Session) { session.RemoveTerminal(c.ID) })
}
