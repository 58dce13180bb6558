package sandboxes

import (
	"context"
	"errors"
	"time"

	"github.com/sandmeter/sandmeter/internal/consumer/rollout"
	"github.com/sandmeter/sandmeter/internal/consumer/state"
	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/guest"
	"github.com/sandmeter/sandmeter/internal/meter"
)

// Acquire opens or renews a session and gives it a working sandbox. stored is when the command entered the queue.
func (s *Service) Acquire(ctx context.Context, c *events.Acquire, stored time.Time) (*events.Sandbox, error) {
	opening, err := s.prepare(ctx, c, stored)
	if err != nil {
		return nil, err
	}
	_, err = s.records.change(ctx, c.UserID, func(tx state.Change) (err error) {
		// Read after the record, because a session is archived before it leaves the record.
		if tx.Session(c.SessionID, tx.Now) == nil {
			if opening.Archived, err = s.shelf.closed(ctx, c.UserID, c.SessionID); err != nil {
				return err
			}
		}
		_, err = tx.Open(opening)
		return err
	})
	if err != nil {
		return nil, err
	}
	defer s.Keep(ctx, c.UserID, c.SessionID)()

	got, err := s.place(ctx, c.UserID, c.SessionID)
	if errors.Is(err, state.NoSession(c.SessionID)) {
		// It has been closed and archived since it opened.
		if tx, session, findErr := s.find(ctx, c.UserID, c.SessionID); findErr == nil && !session.Open() {
			err = tx.Refusal(session)
		} else {
			err = events.Errorf(events.CodeProviderUnavailable, "another acquire of session %s failed meanwhile", c.SessionID)
		}
	}
	if err != nil {
		_, dropErr := s.records.change(ctx, c.UserID, func(tx state.Change) error {
			tx.Discard(c.SessionID, c.ID)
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
		KeepWorkspace: c.KeepWorkspace, Budget: c.BudgetMicros, Stalled: s.stalled.Load().backedUp(),
	}
	if o.Labels, err = s.shelf.saveLabels(ctx, c.Labels); err != nil || c.Env == nil && c.FlagProperties == nil {
		return o, err
	}
	next := setup{Env: c.Env, Properties: c.FlagProperties}
	if c.Env == nil || c.FlagProperties == nil {
		// What this acquire leaves out stays as an earlier one gave it.
		var earlier setup
		if _, session, err := s.find(ctx, c.UserID, c.SessionID); err == nil {
			earlier, _ = s.shelf.setup(ctx, session) // if it is lost, this acquire is the way to mend that
		}
		if c.Env == nil {
			next.Env = earlier.Env
		} else {
			next.Properties = earlier.Properties
		}
	}
	o.Setup, err = s.shelf.saveSetup(ctx, next)
	return o, err
}

// placed is a session on a sandbox that has just been seen to work.
type placed struct {
	session *state.Session
	box     *state.Sandbox
	facts   guest.Facts
}

// search is one session's search for a sandbox.
type search struct {
	*Service
	userID, sessionID string
	began             time.Time
	// binds is the session's count when the search began.
	binds int
	// keeps is the session's keep_workspace.
	keeps bool
	// deadlines gives each provider ACQUIRE_TIMEOUT from when it is first asked.
	deadlines map[string]time.Time
	// unreachable is why the session's own sandbox failed, where its provider would only offer that one again.
	unreachable map[string]error
}

// errOvertaken means that another search has given the session a sandbox meanwhile.
var errOvertaken = errors.New("the session was placed by another command")

// working gives the session, unless the search has to end.
func (f *search) working(tx state.Change, next state.Ref) (*state.Session, error) {
	session, err := tx.Working(f.sessionID)
	if err != nil {
		return nil, err
	}
	if held := tx.Held(session); held != nil && session.Binds != f.binds && held.Ref != next {
		return nil, errOvertaken
	}
	return session, nil
}

// place gives an open session a sandbox that works: the one it has, if possible.
func (s *Service) place(ctx context.Context, userID, sessionID string) (*placed, error) {
	for {
		if got, err := s.placeOnce(ctx, userID, sessionID); !errors.Is(err, errOvertaken) {
			return got, err
		}
	}
}

func (s *Service) placeOnce(ctx context.Context, userID, sessionID string) (*placed, error) {
	tx, err := s.records.read(ctx, userID)
	if err != nil {
		return nil, err
	}
	session, err := tx.Working(sessionID)
	if err != nil {
		return nil, err
	}
	f := &search{s, userID, sessionID, time.Now(), session.Binds, session.KeepWorkspace, map[string]time.Time{}, map[string]error{}}
	own := session.Binding
	kept := session.KeepWorkspace && own.Ref != state.Ref{} && !tx.GaveUp(session)
	if tx.Held(session) != nil || kept {
		got, err := f.try(ctx, own, own.Ref)
		switch {
		case !providerFailed(ctx, err):
			return got, err
		case kept:
			return nil, workspaceUnavailable(own.Ref, err)
		case !errors.Is(err, errUnusable):
			f.unreachable[own.Provider] = err
		}
	}

	got, choice, err := f.choose(ctx, tx, session)
	if err == nil {
		took := time.Since(f.began)
		s.metrics.acquireSeconds.WithLabelValues(got.box.Provider).Observe(took.Seconds())
		s.rollout.Completed(userID, choice, got.session.Binding.Describe(), took)
		s.logFor(got.box.Ref).Info("session has a sandbox", "session_id", sessionID, "boot", got.session.Binding.Boot, "reason", choice.Reason)
	}
	return got, err
}

// choose asks the rollout for a provider, tries it, and falls back from MIOSA to E2B.
func (f *search) choose(ctx context.Context, tx state.Change, session *state.Session) (*placed, rollout.Choice, error) {
	if own := session.Binding; own.FallbackFrom != "" && !session.KeepWorkspace {
		// A session that has fallen back stays where it fell.
		got, err := f.acquire(ctx, own, state.Ref{})
		return got, rollout.Choice{Provider: own.FallbackFrom, Reason: own.Reason}, unavailable(ctx, err)
	}
	setup, err := f.shelf.setup(ctx, session)
	if err != nil {
		return nil, rollout.Choice{}, err
	}
	choice := f.rollout.Choose(ctx, rollout.Need{
		UserID: f.userID, Requested: session.Requested, LastWorked: tx.LastWorked.Provider,
		KeepWorkspace: session.KeepWorkspace, Properties: setup.Properties,
	})
	if err := f.expose(ctx, session, choice); err != nil {
		return nil, choice, err
	}
	binding := state.Binding{Ref: state.Ref{Provider: choice.Provider}, Reason: choice.Reason}
	if choice.Reason == events.ReasonWorkspaceKept {
		got, err := f.acquire(ctx, binding, tx.LastWorked)
		if providerFailed(ctx, err) {
			err = workspaceUnavailable(tx.LastWorked, err)
		}
		return got, choice, err
	}

	got, err := f.acquire(ctx, binding, state.Ref{})
	if !providerFailed(ctx, err) || !f.fallsBack(choice.Provider) {
		return got, choice, unavailable(ctx, err)
	}
	f.metrics.fallbacks.Inc()
	f.rollout.FellBack(f.userID, events.MIOSA, events.E2B, errorCode(err))
	binding.Provider, binding.FallbackFrom = events.E2B, events.MIOSA
	got, second := f.acquire(ctx, binding, state.Ref{})
	if providerFailed(ctx, second) {
		second = events.Errorf(events.CodeProviderUnavailable, "%v; then %v", err, second)
	}
	return got, choice, second
}

// expose tells PostHog the session's arm, once.
func (f *search) expose(ctx context.Context, session *state.Session, choice rollout.Choice) error {
	if !choice.ByFlag() || session.Exposed {
		return nil
	}
	first := false
	err := f.records.changeSession(ctx, f.userID, f.sessionID, func(_ state.Change, session *state.Session) {
		first, session.Exposed = !session.Exposed, true
	})
	if first && err == nil {
		f.rollout.Exposed(f.userID, choice)
	}
	return err
}

// acquire is one acquisition at one provider, as the breaker, the metrics and PostHog count them.
func (f *search) acquire(ctx context.Context, binding state.Binding, only state.Ref) (got *placed, err error) {
	began, provider := time.Now(), binding.Provider
	b := f.backends[provider]
	if b != nil && b.switches.Load() == nil {
		f.refreshSwitch(ctx, b)
	}
	switch {
	case b == nil:
		err = &failure{provider: provider, cause: errUnconfigured}
	case f.unreachable[provider] != nil:
		err = f.unreachable[provider]
	case b.closedTo() != nil:
		err = &failure{provider: provider, cause: b.closedTo()}
	default:
		got, err = f.try(ctx, binding, only)
	}
	if err == nil {
		b.count(f.userID, false, nil)
		f.metrics.acquisitions.WithLabelValues(provider, "success").Inc()
	} else if fail, ok := errors.AsType[*failure](err); ok && ctx.Err() == nil {
		if fail.providersFault() {
			b.count(f.userID, fail.ownSandbox, err)
		}
		f.metrics.acquisitions.WithLabelValues(provider, "failure").Inc()
		f.rollout.Failed(f.userID, provider, errorCode(err), time.Since(began))
		f.log.Warn("could not acquire a sandbox", "provider", provider, "session_id", f.sessionID, "error", err)
	}
	return got, err
}
