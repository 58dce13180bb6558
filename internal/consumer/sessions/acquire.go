package sessions

import (
	"context"
	"errors"
	"time"

	"github.com/sandmeter/sandmeter/internal/consumer/state"
	"github.com/sandmeter/sandmeter/internal/consumer/store"
	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/meter"
)

// Acquire opens or renews a session and gives it a working sandbox. stored is when the command entered the queue.
func (s *Service) Acquire(ctx context.Context, c *events.Acquire, stored time.Time) (*events.Sandbox, error) {
	opening, err := s.prepare(ctx, c, stored)
	if err != nil {
		return nil, err
	}
	var opened *state.Session
	_, err = s.records.Change(ctx, c.UserID, func(rec state.Change) (err error) {
		// Read after the record, because a session is archived before it leaves the record.
		if rec.Session(c.SessionID, rec.Now) == nil {
			if opening.Archived, err = s.store.ClosedSessions.Load(ctx, c.UserID, c.SessionID); err != nil {
				return err
			}
		}
		opened, err = rec.Open(opening)
		return err
	})
	if err != nil {
		return nil, err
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
		return nil, errors.Join(err, dropErr)
	}
	sandbox := got.session.Binding.Describe()
	sandbox.Capabilities = &events.Capabilities{
		Terminal: got.facts.Terminal, Root: got.facts.Root, Home: got.facts.Home, Tools: got.facts.Tools,
		Template: got.box.Template, VCPUs: got.box.Meter.VCPUs, MemoryMB: got.box.Meter.MemoryMB,
	}
	return sandbox, nil
}

// prepare stores what the session's record will refer to.
func (s *Service) prepare(ctx context.Context, c *events.Acquire, stored time.Time) (o state.Opening, err error) {
	o = state.Opening{
		SessionID: c.SessionID, CommandID: c.ID, Stored: meter.At(stored), Requested: c.Provider,
		Workspace: c.Workspace, Fresh: c.Fresh, KeepWorkspace: c.KeepWorkspace, Budget: c.BudgetMicros, Lease: c.Lease(0), Stalled: s.usageBackedUp(),
	}
	if o.Labels, err = s.store.Labels.Save(ctx, c.Labels); err != nil || c.Env == nil && c.FlagProperties == nil {
		return o, err
	}
	next := store.Setup{Env: c.Env, Properties: c.FlagProperties}
	if c.Env == nil || c.FlagProperties == nil {
		// What this acquire leaves out stays as an earlier one gave it.
		var earlier store.Setup
		if _, session, err := s.find(ctx, c.UserID, c.SessionID); err == nil {
			earlier, _ = s.store.Setups.Load(ctx, session) // if it is lost, this acquire is the way to mend that
		}
		if c.Env == nil {
			next.Env = earlier.Env
		} else {
			next.Properties = earlier.Properties
		}
	}
	o.Setup, err = s.store.Setups.Save(ctx, next)
	return o, err
}
