package sessions

import (
	"context"
	"errors"
	"log/slog"
	"time"

	"github.com/sandmeter/sandmeter/internal/consumer/rollout"
	"github.com/sandmeter/sandmeter/internal/consumer/sandboxes"
	"github.com/sandmeter/sandmeter/internal/consumer/state"
	"github.com/sandmeter/sandmeter/internal/consumer/store"
	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/guest"
)

// placed is a session on a sandbox that has just been seen to work.
type placed struct {
	session *state.Session
	box     *state.Sandbox
	facts   guest.Facts
}

// search is one session's search for a sandbox.
type search struct {
	store   *store.Store
	records *store.Records
	pools   sandboxes.Pools
	rollout *rollout.Rollout
	policy  *state.Policy
	log     *slog.Logger
	metrics *metrics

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

func (s *Service) newSearch(userID string, session *state.Session) *search {
	return &search{
		store: s.store, records: s.records, pools: s.pools, rollout: s.rollout, policy: s.policy, log: s.log, metrics: s.metrics,
		userID: userID, sessionID: session.ID, began: time.Now(), binds: session.Binds, keeps: session.KeepWorkspace,
		deadlines: map[string]time.Time{}, unreachable: map[string]error{},
	}
}

// errOvertaken means that another search has given the session a sandbox meanwhile.
var errOvertaken = errors.New("the session was placed by another command")

// working gives the session, unless the search has to end.
func (f *search) working(rec state.Change, next state.Ref) (*state.Session, error) {
	session, err := rec.Working(f.sessionID)
	if err != nil {
		return nil, err
	}
	if held := rec.Held(session); held != nil && session.Binds != f.binds && held.Ref != next {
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
	rec, err := s.records.Read(ctx, userID)
	if err != nil {
		return nil, err
	}
	session, err := rec.Working(sessionID)
	if err != nil {
		return nil, err
	}
	f := s.newSearch(userID, session)
	own := session.Binding
	kept := session.KeepWorkspace && own.Ref != state.Ref{} && !rec.GaveUp(session)
	if rec.Held(session) != nil || kept {
		got, err := f.try(ctx, own, own.Ref)
		switch {
		case !providerFailed(ctx, err):
			return got, err
		case kept:
			return nil, workspaceUnavailable(own.Ref, err)
		case !errors.Is(err, sandboxes.ErrUnusable):
			f.unreachable[own.Provider] = err
		}
	}

	got, choice, err := f.choose(ctx, rec, session)
	if err == nil {
		took := time.Since(f.began)
		s.metrics.acquireSeconds.WithLabelValues(got.box.Provider).Observe(took.Seconds())
		s.rollout.Completed(userID, choice, got.session.Binding.Describe(), took)
		s.log.Info("session has a sandbox", "provider", got.box.Provider, "sandbox_id", got.box.ID, "session_id", sessionID, "boot", got.session.Binding.Boot, "reason", choice.Reason)
	}
	return got, err
}

// choose asks the rollout for a provider, tries it, and falls back from MIOSA to E2B.
func (f *search) choose(ctx context.Context, rec state.Change, session *state.Session) (*placed, rollout.Choice, error) {
	if own := session.Binding; own.FallbackFrom != "" && !session.KeepWorkspace {
		// A session that has fallen back stays where it fell.
		got, err := f.acquire(ctx, own, state.Ref{})
		return got, rollout.Choice{Provider: own.FallbackFrom, Reason: own.Reason}, unavailable(ctx, err)
	}
	setup, err := f.store.Setups.Load(ctx, session)
	if err != nil {
		return nil, rollout.Choice{}, err
	}
	lastWorked := rec.LastWorked(session.Workspace)
	choice := f.rollout.Choose(ctx, rollout.Need{
		UserID: f.userID, Requested: session.Requested, LastWorked: lastWorked.Provider,
		KeepWorkspace: session.KeepWorkspace, Properties: setup.Properties,
	})
	if err := f.expose(ctx, session, choice); err != nil {
		return nil, choice, err
	}
	binding := state.Binding{Ref: state.Ref{Provider: choice.Provider}, Reason: choice.Reason}
	if choice.Reason == events.ReasonWorkspaceKept {
		got, err := f.acquire(ctx, binding, lastWorked)
		if providerFailed(ctx, err) {
			err = workspaceUnavailable(lastWorked, err)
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
	err := f.records.ChangeSession(ctx, f.userID, f.sessionID, func(_ state.Change, session *state.Session) {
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
	pool := f.pools[provider]
	if pool != nil && !pool.Health.KnowsSwitch() {
		if sw, err := f.store.Switches.Read(ctx, provider); err == nil {
			pool.Health.SetSwitch(sw)
		}
	}
	switch {
	case pool == nil:
		err = &failure{provider: provider, cause: errUnconfigured}
	case f.unreachable[provider] != nil:
		err = f.unreachable[provider]
	case pool.Health.Skipped() != nil:
		err = &failure{provider: provider, cause: pool.Health.Skipped()}
	default:
		got, err = f.try(ctx, binding, only)
	}
	if err == nil {
		pool.Health.Count(f.userID, false, nil)
		f.metrics.acquisitions.WithLabelValues(provider, "success").Inc()
	} else if fail, ok := errors.AsType[*failure](err); ok && ctx.Err() == nil {
		if fail.providersFault() {
			pool.Health.Count(f.userID, fail.ownSandbox, err)
		}
		f.metrics.acquisitions.WithLabelValues(provider, "failure").Inc()
		f.rollout.Failed(f.userID, provider, errorCode(err), time.Since(began))
		f.log.Warn("could not acquire a sandbox", "provider", provider, "session_id", f.sessionID, "error", err)
	}
	return got, err
}
