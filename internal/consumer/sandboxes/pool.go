// Package sandboxes takes one sandbox through its life at its provider: it
// creates, wakes, observes, pauses and destroys it, and records each outcome in
// its user's record. It also keeps what this consumer knows of a provider's health.
//
// Many functions take two contexts. Calls to the provider end with callCtx, and
// changes to the record only with ctx, so that running out of time never leaves
// anything unrecorded.
package sandboxes

import (
	"log/slog"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/sandmeter/sandmeter/internal/clock"
	"github.com/sandmeter/sandmeter/internal/consumer/state"
	"github.com/sandmeter/sandmeter/internal/consumer/store"
	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/guest"
	"github.com/sandmeter/sandmeter/internal/providers"
)

// Backend is a provider, and the pacer that its requests go through.
type Backend struct {
	providers.Provider
	Pacer *providers.Pacer
}

// Options is what Pools are made of.
type Options struct {
	Backends   []Backend
	Records    *store.Records
	Policy     *state.Policy
	Deployment string
	Log        *slog.Logger
	Metrics    prometheus.Registerer
}

// Pool is this deployment's sandboxes at one provider. It is safe for concurrent use.
type Pool struct {
	Provider providers.Provider
	Pacer    *providers.Pacer
	Health   *Health
	// ClockOffset is how far the provider's clock is ahead of the deployment's time.
	ClockOffset clock.Offset

	records    *store.Records
	policy     *state.Policy
	deployment string
	log        *slog.Logger
	metrics    *metrics
}

// Pools has a Pool for each provider that has a key, by name.
type Pools map[string]*Pool

// New does no I/O.
func New(o Options) Pools {
	pools, m := Pools{}, newMetrics(o.Metrics)
	for _, b := range o.Backends {
		log := o.Log.With("provider", b.Name())
		pools[b.Name()] = &Pool{
			Provider: b.Provider, Pacer: b.Pacer, Health: newHealth(log, o.Records.Now),
			records: o.Records, policy: o.Policy, deployment: o.Deployment, log: log, metrics: m,
		}
		m.register(o.Metrics, pools[b.Name()])
	}
	return pools
}

// Box gives the way into a sandbox.
func (ps Pools) Box(ref state.Ref) (guest.Box, error) {
	p, ok := ps[ref.Provider]
	if !ok {
		return guest.Box{}, events.Errorf(events.CodeProviderUnavailable, "this consumer has no key for %s", ref.Provider)
	}
	return p.Box(ref.ID), nil
}

// Name is the provider's name.
func (p *Pool) Name() string { return p.Provider.Name() }

// Ref names one of the pool's sandboxes.
func (p *Pool) Ref(id string) state.Ref { return state.Ref{Provider: p.Name(), ID: id} }

// Box gives the way into one of the pool's sandboxes.
func (p *Pool) Box(id string) guest.Box {
	return guest.Box{Provider: p.Provider, ID: id, Silence: max(p.policy.AckWait, 3*time.Second)}
}

func (p *Pool) now() state.Time { return p.records.Now() }

// ttl is how far ahead the provider's own deadline is kept: long enough to stay
// out of the way of our pausing, and for renewals to take a third of the background share at most.
func (p *Pool) ttl() time.Duration {
	const renewalsPerTTL, shares = 2, 3
	affordable := time.Duration(float64(p.Health.Running()) * renewalsPerTTL * shares / p.Pacer.BackgroundRate() * float64(time.Second))
	return min(max(2*(p.policy.SessionLease+p.policy.IdlePauseAfter), 15*time.Minute, affordable), p.Provider.Traits().MaxTTL).Truncate(time.Second)
}
