package sessions

import (
	"context"
	"errors"
	"log/slog"
	"time"

	"github.com/sandmeter/sandmeter/internal/consumer/placement"
	"github.com/sandmeter/sandmeter/internal/consumer/rollout"
	"github.com/sandmeter/sandmeter/internal/consumer/sandboxes"
	"github.com/sandmeter/sandmeter/internal/consumer/state"
	"github.com/sandmeter/sandmeter/internal/consumer/store"
	"github.com/sandmeter/sandmeter/internal/consumer/workspace"
	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/guest"
)

// placed is a session on a sandbox that has just been seen to work.
type placed struct {
	session *state.Session
	box     *state.Sandbox
	facts   guest.Facts
}

// seeker is the session that a search is for, as it was when the search began.
type seeker struct {
	userID, sessionID string
	workspace         state.WorkspaceName
	binds             int
	// keeps is its keep_workspace.
	keeps bool
	// tools are the programs that its acquire asked about.
	tools []string
}

// errOvertaken means that another search has given the session a sandbox meanwhile.
var errOvertaken = errors.New("the session was placed by another command")

// working gives the session, unless the search has to end.
func (s seeker) working(rec state.Change, next state.Ref) (*state.Session, error) {
	session, err := rec.Working(s.sessionID)
	if err != nil {
		return nil, err
	}
	if held := rec.Held(session); held != nil && session.Binds != s.binds && held.Ref != next {
		return nil, errOvertaken
	}
	return session, nil
}

// search is one session's search for a sandbox, over as many providers as it takes.
type search struct {
	store      *store.Store
	records    *store.Records
	pools      sandboxes.Pools
	workspaces *workspace.Service
	rules      placement.Rules
	rollout    *rollout.Rollout
	log        *slog.Logger
	metrics    *metrics

	seeker seeker
	// visits has the providers that have been asked.
	visits map[string]*visit
}

// visit is what a search remembers of one provider.
type visit struct {
	deadline time.Time
	setAside bool
	// failed is why the session's own sandbox failed, where the provider would only offer that one again.
	failed *failure
}

func (s *Service) newSearch(userID string, session *state.Session, tools []string) *search {
	return &search{
		store: s.store, records: s.records, pools: s.pools, workspaces: s.workspaces, rules: s.rules, rollout: s.rollout, log: s.log, metrics: s.metrics,
		seeker: seeker{userID: userID, sessionID: session.ID, workspace: session.Workspace, binds: session.Binds, keeps: session.KeepWorkspace, tools: tools},
		visits: map[string]*visit{},
	}
}

// place gives an open session a sandbox that works: the one it has, if possible.
func (s *Service) place(ctx context.Context, userID, sessionID string, tools ...string) (*placed, error) {
	for {
		rec, err := s.records.Read(ctx, userID)
		if err != nil {
			return nil, err
		}
		session, err := rec.Working(sessionID)
		if err != nil {
			return nil, err
		}
		if got, err := s.newSearch(userID, session, tools).run(ctx, rec, session); !errors.Is(err, errOvertaken) {
			return got, err
		}
	}
}

func (f *search) run(ctx context.Context, rec state.Change, session *state.Session) (*placed, error) {
	began, own := time.Now(), session.Binding
	if session.KeepWorkspace && own.Ref != (state.Ref{}) && !rec.GaveUp(session) {
		got, err := f.try(ctx, own, own.Ref, false)
		return got, keptOrUnavailable(ctx, own.Ref, err)
	}
	if rec.Held(session) != nil {
		got, err := f.try(ctx, own, own.Ref, len(f.rules.Order(own.Provider)) > 1)
		failed := providerFailure(ctx, err)
		if failed == nil {
			return got, err
		}
		if !failed.replaced() {
			f.visit(own.Provider).failed = failed
		}
	}

	got, choice, err := f.choose(ctx, rec, session)
	if err == nil {
		took := time.Since(began)
		f.metrics.acquireSeconds.WithLabelValues(got.box.Provider).Observe(took.Seconds())
		f.rollout.Completed(f.seeker.userID, choice, got.session.Binding.Describe(), took)
		f.log.Info("session has a sandbox", "provider", got.box.Provider, "sandbox_id", got.box.ID,
			"session_id", session.ID, "boot", got.session.Binding.Boot, "reason", choice.Reason)
	}
	return got, err
}

// choose finds the preferred provider, and tries it and then its fallbacks.
func (f *search) choose(ctx context.Context, rec state.Change, session *state.Session) (*placed, placement.Choice, error) {
	if own := session.Binding; own.FallbackFrom != "" && !session.KeepWorkspace {
		// A session that has fallen back starts from where it fell.
		got, err := f.acquireInOrder(ctx, state.Binding{Ref: state.Ref{Provider: own.Provider}, Reason: own.Reason, FallbackFrom: own.FallbackFrom})
		return got, placement.Choice{Provider: own.FallbackFrom, Reason: own.Reason}, err
	}
	setup, err := f.store.Setups.Load(ctx, session)
	if err != nil {
		return nil, placement.Choice{}, err
	}
	lastWorked := rec.LastWorked(session.Workspace)
	need := placement.Need{Requested: session.Requested, LastWorked: lastWorked.Provider, KeepWorkspace: session.KeepWorkspace}
	choice := f.rules.Choose(need, func() placement.Flag { return f.rollout.Ask(ctx, f.seeker.userID, setup.Properties) })
	if err := f.expose(ctx, session, choice); err != nil {
		return nil, choice, err
	}
	binding := state.Binding{Ref: state.Ref{Provider: choice.Provider}, Reason: choice.Reason}
	if choice.Reason == events.ReasonWorkspaceKept {
		got, err := f.acquire(ctx, binding, lastWorked, false)
		return got, choice, keptOrUnavailable(ctx, lastWorked, err)
	}
	got, err := f.acquireInOrder(ctx, binding)
	return got, choice, err
}

// expose tells PostHog the session's arm, once.
func (f *search) expose(ctx context.Context, session *state.Session, choice placement.Choice) error {
	if !choice.ByFlag() || session.Exposed {
		return nil
	}
	first := false
	err := f.records.ChangeSession(ctx, f.seeker.userID, session.ID, func(_ state.Change, session *state.Session) { first = session.Expose() })
	if first && err == nil {
		f.rollout.Exposed(f.seeker.userID, choice)
	}
	return err
}

func (f *search) acquireInOrder(ctx context.Context, binding state.Binding) (*placed, error) {
	var failures []*failure
	order := f.rules.Order(binding.Provider)
	for i, provider := range order {
		if i > 0 {
			f.metrics.fallbacks.Inc()
			f.rollout.FellBack(f.seeker.userID, order[i-1], provider, causeOf(failures[i-1].err))
			binding.Provider, binding.FallbackFrom = provider, order[0]
		}
		got, err := f.acquire(ctx, binding, state.Ref{}, i < len(order)-1)
		failed := providerFailure(ctx, err)
		if failed == nil {
			return got, err
		}
		failures = append(failures, failed)
	}
	return nil, providerUnavailable(failures)
}

// acquire is one acquisition at one provider, as the breaker, the metrics and PostHog count them.
func (f *search) acquire(ctx context.Context, binding state.Binding, only state.Ref, canFallBack bool) (got *placed, err error) {
	began, provider := time.Now(), binding.Provider
	pool := f.pools[provider]
	switch earlier := f.visit(provider).failed; {
	case earlier != nil:
		err = earlier
	case pool != nil && f.drained(ctx, pool):
		err = &failure{provider: provider, err: errDrained}
	default:
		got, err = f.try(ctx, binding, only, canFallBack)
	}
	if err == nil {
		pool.Health.Succeeded()
		f.metrics.acquisitions.WithLabelValues(provider, "success").Inc()
	} else if failed := providerFailure(ctx, err); failed != nil {
		cause := causeOf(failed.err)
		if cause.CountsForBreaker(failed.made) {
			pool.Health.Failed(f.seeker.userID)
		}
		f.metrics.acquisitions.WithLabelValues(provider, "failure").Inc()
		f.rollout.Failed(f.seeker.userID, provider, cause, time.Since(began))
		f.log.Warn("could not acquire a sandbox", "provider", provider, "session_id", f.seeker.sessionID, "error", err)
	}
	return got, err
}

func (f *search) drained(ctx context.Context, pool *sandboxes.Pool) bool {
	if !pool.Health.KnowsSwitch() {
		if sw, err := f.store.Switches.Read(ctx, pool.Name()); err == nil {
			pool.Health.SetSwitch(sw)
		}
	}
	return pool.Health.Drained()
}

func (f *search) visit(provider string) *visit {
	if f.visits[provider] == nil {
		f.visits[provider] = &visit{}
	}
	return f.visits[provider]
}

// try binds the session to a working sandbox of binding's provider: the one given, or else the workspace's
// current one there. A provider has ACQUIRE_TIMEOUT from when it is first asked, and as long again once a sandbox is set aside.
func (f *search) try(ctx context.Context, binding state.Binding, only state.Ref, canFallBack bool) (*placed, error) {
	pool, v := f.pools[binding.Provider], f.visit(binding.Provider)
	if pool == nil {
		return nil, &failure{provider: binding.Provider, err: errUnconfigured}
	}
	if v.deadline.IsZero() {
		v.deadline = time.Now().Add(placement.TimeFor(f.records.Policy().AcquireTimeout, pool.Health.BreakerOpen(), canFallBack))
	}
	callCtx, cancel := context.WithDeadline(ctx, v.deadline)
	defer cancel()
	now := f.records.Now()
	a := &attempt{
		records: f.records, pool: pool, workspaces: f.workspaces, seeker: f.seeker, binding: binding, only: only,
		canFallBack: canFallBack, setAside: v.setAside, callCtx: callCtx, began: now, trying: now,
	}
	got, err := a.run(ctx)
	failed := providerFailure(ctx, err)
	switch {
	case failed == nil:
		return got, err
	case failed.step == placement.SetAside:
		v.deadline, v.setAside = time.Time{}, true
		if only == (state.Ref{}) {
			return f.try(ctx, binding, only, canFallBack)
		}
		return nil, failed
	}
	_, err = f.records.Change(ctx, f.seeker.userID, func(rec state.Change) error {
		rec.TakeBack(f.seeker.workspace, binding.Provider)
		return nil
	})
	if err != nil {
		return nil, err
	}
	return nil, failed
}
