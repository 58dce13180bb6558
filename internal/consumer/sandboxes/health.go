package sandboxes

import (
	"errors"
	"log/slog"
	"sync/atomic"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"
	"github.com/sony/gobreaker/v2"

	"github.com/sandmeter/sandmeter/internal/consumer/store"
)

const (
	breakerFailures = 3
	breakerPause    = 30 * time.Second
)

// Why new sessions skip a provider.
var (
	ErrDrained     = errors.New("drained by an operator")
	ErrBreakerOpen = errors.New("skipped after three failed acquisitions")
)

// Health is what this consumer knows of one provider. Package reconcile keeps it fresh.
type Health struct {
	log      *slog.Logger
	breaker  atomic.Pointer[gobreaker.TwoStepCircuitBreaker[struct{}]]
	switches atomic.Pointer[store.Switch]
	sweep    atomic.Pointer[store.Sweep]
	// failedFor holds the users whose own sandboxes have failed since the last success.
	failedFor *lru.Cache[string, struct{}]
	running   atomic.Int64
}

func newHealth(log *slog.Logger) *Health {
	h := &Health{log: log}
	h.failedFor, _ = lru.New[string, struct{}](breakerFailures) // fails only for a size below 1
	h.sweep.Store(&store.Sweep{})
	h.resetBreaker()
	return h
}

func (h *Health) resetBreaker() {
	h.breaker.Store(gobreaker.NewTwoStepCircuitBreaker[struct{}](gobreaker.Settings{
		Timeout:     breakerPause,
		ReadyToTrip: func(c gobreaker.Counts) bool { return c.ConsecutiveFailures >= breakerFailures },
		OnStateChange: func(_ string, _, to gobreaker.State) {
			h.log.Warn("the provider's breaker changed", "state", to.String())
		},
	}))
}

// Skipped says why new sessions must skip the provider, or gives nil.
func (h *Health) Skipped() error {
	if sw := h.switches.Load(); sw != nil && sw.Drained {
		return ErrDrained
	}
	if h.breaker.Load().State() == gobreaker.StateOpen {
		return ErrBreakerOpen
	}
	return nil
}

// Count tells the breaker how an acquisition went. A failure of a user's own
// sandbox may be that sandbox's alone, so each user counts once in a run of them.
func (h *Health) Count(userID string, ownSandbox bool, err error) {
	if err == nil {
		h.failedFor.Purge()
	} else if ownSandbox {
		if again, _ := h.failedFor.ContainsOrAdd(userID, struct{}{}); again {
			return
		}
	}
	if done, refused := h.breaker.Load().Allow(); refused == nil {
		done(err)
	}
}

// KnowsSwitch reports whether the operator's switch has been read yet.
func (h *Health) KnowsSwitch() bool { return h.switches.Load() != nil }

// SetSwitch takes the operator's switch as it was just read. Any change to it closes the breaker.
func (h *Health) SetSwitch(sw store.Switch) {
	old := h.switches.Swap(&sw)
	if (old == nil && sw.Drained) || (old != nil && !old.Changed.Equal(sw.Changed)) {
		h.log.Info("an operator set the provider's switch", "drained", sw.Drained)
		h.resetBreaker()
	}
}

// Sweep is how the provider's sweeps stood at the last look.
func (h *Health) Sweep() store.Sweep { return *h.sweep.Load() }

// SetSweep sets what Sweep gives.
func (h *Health) SetSweep(sweep store.Sweep) { h.sweep.Store(&sweep) }

// Running is the number of the provider's sandboxes that were running at the last look.
func (h *Health) Running() int { return int(h.running.Load()) }

// SetRunning sets what Running gives.
func (h *Health) SetRunning(n int) { h.running.Store(int64(n)) }
