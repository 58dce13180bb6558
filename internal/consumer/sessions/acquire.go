package sessions

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/sandmeter/sandmeter/internal/consumer/state"
	"github.com/sandmeter/sandmeter/internal/consumer/store"
	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/meter"
	"github.com/sandmeter/sandmeter/internal/streams"
)

// Acquire opens or renews a session and gives it a working sandbox. stored is when the command entered the queue.
func (s *Service) Acquire(ctx context.Context, c *events.Acquire, stored time.Time) (*events.Sandbox, error) {
	opened, err := s.open(ctx, c, stored)
	if err != nil {
		return nil, errors.Join(err, s.eraseUnusedSetup(ctx, c, stored))
	}
	defer s.Keep(ctx, c.UserID, c.SessionID)()
	s.keepClosely(ctx, c.UserID, opened)

	got, err := s.place(ctx, c.UserID, c.SessionID, c.Tools...)
	if errors.Is(err, state.NoSession(c.SessionID)) {
		// It has been closed and archived since it opened.
		if rec, session, findErr := s.find(ctx, c.UserID, c.SessionID); findErr == nil && !session.Open() {
			err = rec.Refusal(session)
		} else {
			err = events.Errorf(events.CodeProviderUnavailable, "another acquire of session %s failed meanwhile", c.SessionID)
		}
	}
	if err != nil {
		_, dropErr := s.records.Change(ctx, c.UserID, func(rec state.Change) error {
			rec.Discard(c.SessionID, c.ID)
			return nil
		})
		return nil, errors.Join(err, dropErr, s.eraseUnusedSetup(ctx, c, stored))
	}
	sandbox := got.session.Binding.Describe()
	sandbox.Capabilities = &events.Capabilities{
		Terminal: got.facts.Terminal, Root: got.facts.Root, Home: got.facts.Home, Tools: got.facts.Tools,
		Template: got.box.Template, VCPUs: got.box.Meter.VCPUs, MemoryMB: got.box.Meter.MemoryMB,
	}
	return sandbox, nil
}

// open records the session, and stores what its record refers to.
func (s *Service) open(ctx context.Context, c *events.Acquire, stored time.Time) (*state.Session, error) {
	rec, err := s.records.Change(ctx, c.UserID, func(rec state.Change) (err error) {
		o := state.Opening{
			SessionID: c.SessionID, CommandID: c.ID, Stored: meter.At(stored), Requested: c.Provider, Labels: store.LabelsKey(c.Labels),
			Workspace: c.Workspace, Fresh: c.Fresh, KeepWorkspace: c.KeepWorkspace, Budget: c.BudgetMicros, Lease: c.Lease(0), Stalled: s.usageBackedUp(),
		}
		before := rec.Session(c.SessionID, rec.Now)
		if before == nil {
			// Read after the record, because a session is archived before it leaves the record.
			if o.Archived, err = s.store.ClosedSessions.Load(ctx, c.UserID, c.SessionID); err != nil {
				return err
			}
			before = cmp.Or(o.Archived, &state.Session{})
		}
		earlier := before.Setup
		// A lapsed session's setup is stored anew, since a terminate may have erased it.
		if c.Env != nil || c.FlagProperties != nil || (earlier != "" && !before.Open()) {
			o.Setup = store.SetupName(c.UserID, c.SessionID, stored)
		}
		session, err := rec.Open(o)
		if err == nil && o.Setup != "" && session.Setup == o.Setup {
			err = s.store.Setups.Save(ctx, o.Setup, earlier, store.Setup{Env: c.Env, Properties: c.FlagProperties})
		}
		if err != nil {
			return err
		}
		return s.store.Labels.Keep(ctx, rec, session, c.Labels)
	})
	if errors.Is(err, streams.ErrTooLarge) {
		s.log.Error("refused a session that NATS has no room to record", "user_id", c.UserID, "error", err)
		err = events.Errorf(events.CodeLimitExceeded, "this user's sessions take more room than NATS allows one message; release some")
	}
	if err != nil {
		return nil, err
	}
	return rec.Session(c.SessionID, rec.Now), nil
}

// eraseUnusedSetup follows an acquire that failed. What it stored goes, unless its session can still use that.
func (s *Service) eraseUnusedSetup(ctx context.Context, c *events.Acquire, stored time.Time) error {
	if c.Env == nil && c.FlagProperties == nil {
		return nil
	}
	_, session, err := s.find(ctx, c.UserID, c.SessionID)
	if (err == nil && session.Final()) || errors.Is(err, state.NoSession(c.SessionID)) {
		return s.store.Setups.EraseVersion(ctx, store.SetupName(c.UserID, c.SessionID, stored))
	}
	return ctx.Err()
}
