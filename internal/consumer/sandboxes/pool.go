// Package sandboxes is the I/O around package state: it acquires, falls back,
// releases and terminates for commands, and in the background it meters,
// pauses and reconciles.
//
// Every consumer runs the same loops over the same records, and work is claimed
// by compare-and-set. What a Service keeps in memory only says when to look at
// a record; a crash loses nothing.
package sandboxes

import (
	"context"
	"errors"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"github.com/prometheus/client_golang/prometheus"

	"github.com/sandmeter/sandmeter/internal/consumer/rollout"
	"github.com/sandmeter/sandmeter/internal/consumer/state"
	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/guest"
	"github.com/sandmeter/sandmeter/internal/meter"
	"github.com/sandmeter/sandmeter/internal/providers"
	"github.com/sandmeter/sandmeter/internal/streams"
)

// Backend is a provider, and the pacer that its requests go through.
type Backend struct {
	providers.Provider
	Pacer *providers.Pacer
}

// Options is what a Service is made of.
type Options struct {
	JetStream jetstream.JetStream
	Backends  []Backend
	Rollout   *rollout.Rollout
	// Policy's Traits are filled in from Backends.
	Policy     state.Policy
	Deployment string
	Log        *slog.Logger
	Metrics    prometheus.Registerer
}

// Service is safe for concurrent use.
type Service struct {
	js         jetstream.JetStream
	policy     *state.Policy
	deployment string
	log        *slog.Logger
	rollout    *rollout.Rollout
	backends   map[string]*backend

	records *records
	shelf   *shelf
	usage   *streams.Stream
	agenda  *agenda
	leases  leases
	metrics *metrics

	// stalled is why the usage stream takes no readings, or nil.
	stalled atomic.Pointer[stall]
}

// New does no I/O. Nothing is metered until Run is called.
func New(o Options) *Service {
	s := &Service{
		js: o.JetStream, policy: &o.Policy, deployment: o.Deployment, log: o.Log, rollout: o.Rollout,
		backends: map[string]*backend{}, shelf: newShelf(o.JetStream), usage: streams.Open(o.JetStream, events.StreamUsage),
	}
	s.policy.Traits = map[string]providers.Traits{}
	for _, b := range o.Backends {
		s.backends[b.Name()] = newBackend(b, o.Log)
		s.policy.Traits[b.Name()] = b.Traits()
	}
	s.agenda = newAgenda(s.policy, s.backends)
	s.records = newRecords(o.JetStream, s.policy, s.agenda)
	s.metrics = newMetrics(o.Metrics, s)
	return s
}

// Run does the background work until ctx ends.
func (s *Service) Run(ctx context.Context) {
	var wg sync.WaitGroup
	defer s.agenda.clear()
	defer wg.Wait()
	wg.Go(func() { s.watch(ctx) })
	wg.Go(func() { s.announce(ctx) })
	wg.Go(func() { s.dispatchTicks(ctx) })
	for _, b := range s.backends {
		wg.Go(func() { s.tend(ctx, b) })
		wg.Go(func() { s.sweepWhenDue(ctx, b) })
		for _, chore := range state.TaskKinds() {
			wg.Go(func() { s.dispatchChores(ctx, b, chore) })
		}
	}
}

// Ready says why sessions cannot be served or metered, or gives nil.
func (s *Service) Ready() error {
	if !s.agenda.loaded.Load() {
		return errors.New("still reading the user records")
	}
	if stall := s.stalled.Load(); stall.ongoing() {
		return stall.err
	}
	return nil
}

// Box gives the way into a sandbox.
func (s *Service) Box(ref state.Ref) (guest.Box, error) {
	b, ok := s.backends[ref.Provider]
	if !ok {
		return guest.Box{}, events.Errorf(events.CodeProviderUnavailable, "this consumer has no key for %s", ref.Provider)
	}
	return guest.Box{Provider: b.Provider, ID: ref.ID, Silence: max(s.policy.AckWait, 3*time.Second)}, nil
}

func now() state.Time { return meter.At(time.Now()) }

func (s *Service) logFor(ref state.Ref) *slog.Logger {
	return s.log.With("provider", ref.Provider, "sandbox_id", ref.ID)
}
