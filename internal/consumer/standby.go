package consumer

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/sandmeter/sandmeter/internal/consumer/store"
	"github.com/sandmeter/sandmeter/internal/streams"
	"github.com/sandmeter/sandmeter/internal/wait"
)

// standby keeps a consumer from starting while one of an older format is alive.
// That one would refuse every record that we had written, so a rolling deploy
// would fail commands at random. It is a courtesy, not a fence: an older
// consumer that returns later is only reported, and the formats keep it from harm.
type standby struct {
	presence *store.Presence
	log      *slog.Logger

	older, standing prometheus.Gauge
	// trouble is what /readyz says until work has begun.
	trouble atomic.Pointer[error]
	begins  atomic.Pointer[time.Time]
}

const (
	// standbyPoll is how soon work starts after the last older presence has expired.
	standbyPoll = 250 * time.Millisecond
	// startUp is how long a consumer that stood by stays ready while it attaches to the queue.
	startUp = 5 * time.Second
)

func newStandby(presence *store.Presence, log *slog.Logger, metrics prometheus.Registerer) *standby {
	gauge := func(name, help string) prometheus.Gauge {
		return promauto.With(metrics).NewGauge(prometheus.GaugeOpts{Namespace: "sandmeter", Name: name, Help: help})
	}
	s := &standby{
		presence: presence, log: log,
		older:    gauge("older_consumers", "Live consumers of an older release's format."),
		standing: gauge("standing_by", "1 while this consumer waits for older ones to stop."),
	}
	s.trouble.Store(new(errors.New("still looking for older consumers")))
	return s
}

// ready passes on what the working parts say, once they have started. It is nil
// while standing by, so that a rolling deploy goes on to stop the older ones.
func (s *standby) ready(working error) error {
	if begins := s.begins.Load(); begins != nil && !time.Now().Before(*begins) {
		return working
	}
	return *s.trouble.Load()
}

// await returns true once no older consumer is alive, or false if ctx ends first.
func (s *standby) await(ctx context.Context) bool {
	retry, waited := wait.Loop.Backoff(), false
	for {
		older, err := s.presence.Older(ctx)
		if err != nil {
			s.trouble.Store(new(fmt.Errorf("look for older consumers: %w", err)))
			if !retry.Failed(ctx, "looking for older consumers", err) {
				return false
			}
			continue
		}
		retry.Reset()
		s.older.Set(float64(older))
		s.standing.Set(float64(min(older, 1)))
		if older == 0 {
			break
		}
		s.trouble.Store(new(error))
		if !waited {
			s.log.Info("standing by until the consumers of the older release have stopped", "older_consumers", older)
		}
		if waited = true; !wait.For(ctx, standbyPoll) {
			return false
		}
	}
	begins := time.Now()
	if waited {
		begins = begins.Add(startUp)
		s.trouble.Store(new(error))
		s.log.Info("the consumers of the older release have stopped; starting work")
	}
	s.begins.Store(&begins)
	return true
}

// watch reports an older consumer that comes back.
func (s *standby) watch(ctx context.Context) {
	for before := 0; wait.For(ctx, streams.PresenceTTL/3); {
		older, err := s.presence.Older(ctx)
		if err != nil {
			continue // the keeper of the streams reports trouble with NATS
		}
		if older > before {
			s.log.Error("a consumer of an older release is running, and fails the commands that it takes; stop it", "older_consumers", older)
		}
		s.older.Set(float64(older))
		before = older
	}
}
