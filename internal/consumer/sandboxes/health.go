package sandboxes

import (
	"context"
	"errors"
	"log/slog"
	"sync/atomic"
	"time"

	"github.com/google/uuid"
	lru "github.com/hashicorp/golang-lru/v2"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/sony/gobreaker/v2"

	"github.com/sandmeter/sandmeter/internal/consumer/state"
	"github.com/sandmeter/sandmeter/internal/streams"
	"github.com/sandmeter/sandmeter/internal/wait"
)

const (
	breakerFailures = 3
	breakerPause    = 30 * time.Second
)

// Why a provider was not even asked.
var (
	errDrained      = errors.New("drained by an operator")
	errBreakerOpen  = errors.New("skipped after three failed acquisitions")
	errUnconfigured = errors.New("no key is set for it")
)

// backend is a provider and what this consumer knows of its health.
type backend struct {
	Backend
	log      *slog.Logger
	breaker  atomic.Pointer[gobreaker.TwoStepCircuitBreaker[struct{}]]
	switches atomic.Pointer[Switch]
	sweep    atomic.Pointer[sweepState]
	// failedFor holds the users whose own sandboxes have failed since the last success.
	failedFor *lru.Cache[string, struct{}]
	// running is the number of its sandboxes that were running at the last look.
	running atomic.Int64
}

// Switch is an operator's say over a provider.
type Switch struct {
	// Drained keeps new sessions away. Its sandboxes are still metered, paused and terminated.
	Drained bool      `json:"drained"`
	Changed time.Time `json:"changed"`
}

func switchKey(provider string) string { return "switch." + provider }

// SetDrained drains or enables a provider on every consumer, which takes about a
// second. Enabling also closes its breaker.
func SetDrained(ctx context.Context, js jetstream.JetStream, provider string, drained bool) error {
	raw, err := streams.Encode(&Switch{Drained: drained, Changed: time.Now().UTC()})
	if err != nil {
		return err
	}
	return streams.OpenBucket(js, streams.BucketIndex).Put(ctx, switchKey(provider), raw)
}

// ReadSwitch gives a provider's switch; one never set is the zero Switch.
func ReadSwitch(ctx context.Context, js jetstream.JetStream, provider string) (Switch, error) {
	return readSwitch(ctx, streams.OpenBucket(js, streams.BucketIndex), provider)
}

func readSwitch(ctx context.Context, index *streams.Bucket, provider string) (Switch, error) {
	raw, _, err := index.Get(ctx, switchKey(provider))
	if err != nil {
		return Switch{}, err
	}
	sw, err := streams.Decode[Switch](raw)
	if sw == nil {
		return Switch{}, err
	}
	return *sw, nil
}

func newBackend(b Backend, log *slog.Logger) *backend {
	n := &backend{Backend: b, log: log.With("provider", b.Name()), failedFor: newCache[struct{}](breakerFailures)}
	n.sweep.Store(&sweepState{})
	n.resetBreaker()
	return n
}

func (b *backend) resetBreaker() {
	b.breaker.Store(gobreaker.NewTwoStepCircuitBreaker[struct{}](gobreaker.Settings{
		Timeout:     breakerPause,
		ReadyToTrip: func(c gobreaker.Counts) bool { return c.ConsecutiveFailures >= breakerFailures },
		OnStateChange: func(_ string, _, to gobreaker.State) {
			b.log.Warn("the provider's breaker changed", "state", to.String())
		},
	}))
}

// closedTo says why new sessions must skip the provider, or gives nil.
func (b *backend) closedTo() error {
	if sw := b.switches.Load(); sw != nil && sw.Drained {
		return errDrained
	}
	if b.breaker.Load().State() == gobreaker.StateOpen {
		return errBreakerOpen
	}
	return nil
}

// count tells the breaker how an acquisition went. A failure of a user's own
// sandbox may be that sandbox's alone, so each user counts once in a run of them.
func (b *backend) count(userID string, ownSandbox bool, err error) {
	if err == nil {
		b.failedFor.Purge()
	} else if ownSandbox {
		if again, _ := b.failedFor.ContainsOrAdd(userID, struct{}{}); again {
			return
		}
	}
	if done, refused := b.breaker.Load().Allow(); refused == nil {
		done(err)
	}
}

// ttl is how far ahead the provider's own deadline is kept: long enough to stay
// out of the way of our pausing, and for renewals to take a third of the background share at most.
func (b *backend) ttl(p *state.Policy) time.Duration {
	const renewalsPerTTL, shares = 2, 3
	affordable := time.Duration(float64(b.running.Load()) * renewalsPerTTL * shares / b.Pacer.BackgroundRate() * float64(time.Second))
	return min(max(2*(p.SessionLease+p.IdlePauseAfter), 15*time.Minute, affordable), b.Traits().MaxTTL).Truncate(time.Second)
}

// tend keeps the operator's switch and the count of running sandboxes fresh.
func (s *Service) tend(ctx context.Context, b *backend) {
	for ok := true; ok; ok = wait.For(ctx, time.Second) {
		s.refreshSwitch(ctx, b)
		b.running.Store(int64(s.agenda.count(b.Name(), func(*state.Sandbox) bool { return true })))
	}
}

func (s *Service) refreshSwitch(ctx context.Context, b *backend) {
	sw, err := readSwitch(ctx, s.shelf.index, b.Name())
	if err != nil {
		return
	}
	if old := b.switches.Swap(&sw); old == nil && sw.Drained || old != nil && !old.Changed.Equal(sw.Changed) {
		b.log.Info("an operator set the provider's switch", "drained", sw.Drained)
		b.resetBreaker()
	}
}

// announce says that this consumer is alive, and divides each provider's rate limit by the number that are.
func (s *Service) announce(ctx context.Context) {
	presence, self := streams.OpenBucket(s.js, streams.BucketPresence), uuid.NewString()
	for ok := true; ok; ok = wait.For(ctx, streams.PresenceTTL/3) {
		raw, err := streams.Encode(new(time.Now().UTC()))
		if err != nil || presence.Put(ctx, self, raw) != nil {
			continue
		}
		if stream, err := s.js.Stream(ctx, streams.BucketStream(streams.BucketPresence)); err == nil {
			for _, b := range s.backends {
				b.Pacer.Share(int(stream.CachedInfo().State.Msgs))
			}
		}
	}
}
