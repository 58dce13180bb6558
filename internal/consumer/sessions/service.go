// Package sessions gives sessions their sandboxes: it acquires, falls back,
// releases and terminates for commands, and keeps leases alive while they run.
//
// All that matters is in the user's record, so any consumer can serve any
// session, and a crash loses nothing.
package sessions

import (
	"context"
	"crypto/rand"
	"log/slog"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/sandmeter/sandmeter/internal/consumer/placement"
	"github.com/sandmeter/sandmeter/internal/consumer/rollout"
	"github.com/sandmeter/sandmeter/internal/consumer/sandboxes"
	"github.com/sandmeter/sandmeter/internal/consumer/state"
	"github.com/sandmeter/sandmeter/internal/consumer/store"
	"github.com/sandmeter/sandmeter/internal/consumer/workspace"
	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/guest"
)

// Options is what a Service is made of.
type Options struct {
	Store      *store.Store
	Pools      sandboxes.Pools
	Workspaces *workspace.Service
	Rules      placement.Rules
	Rollout    *rollout.Rollout
	Policy     *state.Policy
	// UsageBackedUp reports whether readings have gone unsent for so long that no session may open.
	UsageBackedUp func() bool
	Log           *slog.Logger
	Metrics       prometheus.Registerer
}

// Service is safe for concurrent use.
type Service struct {
	store         *store.Store
	records       *store.Records
	pools         sandboxes.Pools
	workspaces    *workspace.Service
	rules         placement.Rules
	rollout       *rollout.Rollout
	policy        *state.Policy
	usageBackedUp func() bool
	log           *slog.Logger
	metrics       *metrics
	leases        leases
}

// New does no I/O.
func New(o Options) *Service {
	return &Service{
		store: o.Store, records: o.Store.Records, pools: o.Pools, workspaces: o.Workspaces, rules: o.Rules, rollout: o.Rollout, policy: o.Policy,
		usageBackedUp: o.UsageBackedUp, log: o.Log, metrics: newMetrics(o.Metrics, o.Pools),
		leases: leases{self: rand.Text()[:8], kept: map[sessionKey]*lease{}},
	}
}

// Now is the deployment's time, which is the only one to store or to compare with what NATS stamped.
func (s *Service) Now() time.Time { return s.records.Now().UTC() }

// Box gives the way into a sandbox.
func (s *Service) Box(ref state.Ref) (guest.Box, error) { return s.pools.Box(ref) }

// find gives a session, open or closed, and the record that it was looked for in.
func (s *Service) find(ctx context.Context, userID, sessionID string) (state.Change, *state.Session, error) {
	rec, err := s.records.Read(ctx, userID)
	if err != nil {
		return rec, nil, err
	}
	session := rec.Session(sessionID, rec.Now)
	if session == nil {
		if session, err = s.store.ClosedSessions.Load(ctx, userID, sessionID); session == nil && err == nil {
			err = state.NoSession(sessionID)
		}
	}
	return rec, session, err
}

// Usage gives a session's sandbox and its cost so far. It calls no provider and writes nothing.
func (s *Service) Usage(ctx context.Context, userID, sessionID string) (*events.Sandbox, *events.Cost, error) {
	rec, session, err := s.find(ctx, userID, sessionID)
	if err != nil {
		return nil, nil, err
	}
	return describe(rec, session), rec.Cost(session), nil
}
