// Package inprocess puts a consumer's core together for unit tests: a real NATS,
// two providers in memory, and a clock that moves only when the test moves it.
package inprocess

import (
	"cmp"
	"crypto/rand"
	"log/slog"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"github.com/prometheus/client_golang/prometheus"

	"github.com/sandmeter/sandmeter/internal/consumer/placement"
	"github.com/sandmeter/sandmeter/internal/consumer/reconcile"
	"github.com/sandmeter/sandmeter/internal/consumer/rollout"
	"github.com/sandmeter/sandmeter/internal/consumer/sandboxes"
	"github.com/sandmeter/sandmeter/internal/consumer/sessions"
	"github.com/sandmeter/sandmeter/internal/consumer/state"
	"github.com/sandmeter/sandmeter/internal/consumer/store"
	"github.com/sandmeter/sandmeter/internal/consumer/workspace"
	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/meter/metertest"
	"github.com/sandmeter/sandmeter/internal/providers"
	"github.com/sandmeter/sandmeter/internal/streams"
	"github.com/sandmeter/sandmeter/internal/test/testenv"
)

// Deployment marks the sandboxes of every Core.
const Deployment = "test"

// Core is a consumer without its queue of commands. Its settings are the defaults, and it does no background work unless asked.
type Core struct {
	MIOSA, E2B *Provider
	NATS       *testenv.NATSServer
	JS         jetstream.JetStream
	Policy     *state.Policy
	Store      *store.Store
	Pools      sandboxes.Pools
	Sessions   *sessions.Service

	t   testing.TB
	now atomic.Int64
}

// New takes the setting FALLBACKS, or "" for its default.
func New(t testing.TB, fallbacks string) *Core {
	t.Helper()
	server := testenv.NATS(t)
	c := &Core{
		t: t, NATS: server, JS: server.JetStream(t),
		MIOSA: &Provider{name: events.MIOSA, boxes: map[string]*sandbox{}}, E2B: &Provider{name: events.E2B, boxes: map[string]*sandbox{}},
	}
	c.now.Store(time.Date(2026, 12, 1, 12, 0, 0, 0, time.UTC).UnixMilli())
	c.must(streams.Ensure(t.Context(), c.JS, 1, streams.All()...))
	c.Policy = &state.Policy{
		Rates: metertest.Rates(), Traits: map[string]providers.Traits{events.MIOSA: c.MIOSA.Traits(), events.E2B: c.E2B.Traits()},
		MeterInterval: time.Minute, IdlePauseAfter: 2 * time.Minute, SessionLease: 7 * time.Minute, AcquireTimeout: time.Minute, AckWait: 15 * time.Second,
	}
	names, log, reg := []string{events.MIOSA, events.E2B}, testenv.Logger(t), prometheus.NewRegistry()
	rules, err := placement.NewRules(placement.Settings{
		Known: names, Configured: names, Treatment: events.MIOSA, Control: events.E2B, Fallbacks: cmp.Or(fallbacks, "miosa:e2b"),
	})
	c.must(err)
	flags, err := rollout.New(rollout.Config{}, log) // without a key, it calls nobody
	c.must(err)
	const perMinute = 60_000
	c.Store = store.New(c.JS, c.Policy, c.Now)
	c.Pools = sandboxes.New(sandboxes.Options{
		Backends: []sandboxes.Backend{
			{Provider: c.MIOSA, Pacer: providers.NewPacer(nil, perMinute)}, {Provider: c.E2B, Pacer: providers.NewPacer(nil, perMinute)},
		},
		Records: c.Store.Records, Policy: c.Policy, Deployment: Deployment, Log: log, Metrics: reg,
	})
	workspaces := workspace.New(workspace.Options{Records: c.Store.Records, Pools: c.Pools, Log: log, Metrics: reg}) // it has no store
	t.Cleanup(workspaces.Close)
	c.Sessions = sessions.New(sessions.Options{
		Store: c.Store, Pools: c.Pools, Workspaces: workspaces, Rules: rules, Rollout: flags, Policy: c.Policy,
		UsageBackedUp: func() bool { return false }, Log: log, Metrics: reg,
	})
	return c
}

func (c *Core) must(err error) {
	c.t.Helper()
	if err != nil {
		c.t.Fatal(err)
	}
}

// Now is the deployment's time.
func (c *Core) Now() state.Time { return state.Time(c.now.Load()) }

// Pass moves the clock on.
func (c *Core) Pass(d time.Duration) { c.now.Add(d.Milliseconds()) }

// Reconciler makes one that is not running yet.
func (c *Core) Reconciler(log *slog.Logger) *reconcile.Reconciler {
	return reconcile.New(reconcile.Options{
		JetStream: c.JS, Store: c.Store, Pools: c.Pools, Policy: c.Policy, Serving: func() error { return nil }, Log: log, Metrics: prometheus.NewRegistry(),
	})
}

// Acquire opens or renews a session. Each of with changes the command first.
func (c *Core) Acquire(userID, sessionID, provider string, with ...func(*events.Acquire)) (*events.Sandbox, error) {
	command := &events.Acquire{Provider: provider}
	command.ID, command.UserID, command.SessionID = rand.Text(), userID, sessionID
	for _, change := range with {
		change(command)
	}
	c.Pass(time.Millisecond) // no two commands are stored at once
	return c.Sessions.Acquire(c.t.Context(), command, c.Now().UTC())
}

// Open is an Acquire that must succeed.
func (c *Core) Open(userID, sessionID, provider string, with ...func(*events.Acquire)) *events.Sandbox {
	c.t.Helper()
	box, err := c.Acquire(userID, sessionID, provider, with...)
	c.must(err)
	return box
}

// Release must succeed.
func (c *Core) Release(userID, sessionID string) {
	c.t.Helper()
	c.must(c.Sessions.Release(c.t.Context(), userID, sessionID))
}

// Record is a user's record as it is stored.
func (c *Core) Record(userID string) state.Change {
	c.t.Helper()
	rec, err := c.Store.Records.Read(c.t.Context(), userID)
	c.must(err)
	return rec
}

// Ref names a sandbox of a result.
func Ref(box *events.Sandbox) state.Ref { return state.Ref{Provider: box.Provider, ID: box.ID} }

// Claim claims a task, and gives the record for doing it, or nil if it is not due.
func (c *Core) Claim(userID string, task state.Task) *state.Record {
	c.t.Helper()
	won := false
	rec, err := c.Store.Records.Change(c.t.Context(), userID, func(rec state.Change) error {
		won = rec.Claim(task)
		return nil
	})
	if c.must(err); !won {
		return nil
	}
	return rec.Record
}

// Work does a user's tick and the tasks that are due, as the reconciler would, until none is.
func (c *Core) Work(userID string) {
	c.t.Helper()
	for worked := true; worked; {
		rec, err := c.Store.Records.Change(c.t.Context(), userID, func(rec state.Change) error {
			rec.Tick(0, func(string) state.Time { return 0 })
			return nil
		})
		c.must(err)
		worked = false
		for task := range rec.Plan(0).Tasks {
			if record := c.Claim(userID, task); record != nil {
				c.Pools[task.Provider].Do(c.t.Context(), record, task)
				worked = true
			}
		}
	}
}
