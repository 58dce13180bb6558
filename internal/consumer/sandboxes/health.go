package sandboxes

import (
	"log/slog"
	"sync"
	"sync/atomic"

	"github.com/sandmeter/sandmeter/internal/consumer/placement"
	"github.com/sandmeter/sandmeter/internal/consumer/state"
	"github.com/sandmeter/sandmeter/internal/consumer/store"
)

// Health is what this consumer knows of one provider. Package reconcile keeps it fresh.
type Health struct {
	log      *slog.Logger
	now      func() state.Time
	switches atomic.Pointer[store.Switch]
	sweep    atomic.Pointer[store.Sweep]
	running  atomic.Int64

	mu      sync.Mutex
	breaker placement.Breaker
}

func newHealth(log *slog.Logger, now func() state.Time) *Health {
	h := &Health{log: log, now: now}
	h.sweep.Store(&store.Sweep{})
	return h
}

// Drained reports whether an operator keeps new sessions away.
func (h *Health) Drained() bool {
	sw := h.switches.Load()
	return sw != nil && sw.Drained
}

// BreakerOpen reports whether no new sandbox is to be asked for.
func (h *Health) BreakerOpen() bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.breaker.Open(h.now().UTC())
}

// Skipped reports whether the provider is drained or its breaker is open.
func (h *Health) Skipped() bool { return h.Drained() || h.BreakerOpen() }

// Succeeded tells the breaker that a user got a sandbox.
func (h *Health) Succeeded() {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.breaker.Succeeded()
}

// Failed tells the breaker that a user got none, by the provider's fault.
func (h *Health) Failed(userID string) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.breaker.Failed(userID, h.now().UTC()) {
		h.log.Warn("the provider's breaker changed", "state", "open", "for", placement.BreakerPause)
	}
}

// KnowsSwitch reports whether the operator's switch has been read yet.
func (h *Health) KnowsSwitch() bool { return h.switches.Load() != nil }

// SetSwitch takes the operator's switch as it was just read. Any change to it closes the breaker.
func (h *Health) SetSwitch(sw store.Switch) {
	old := h.switches.Swap(&sw)
	if (old == nil && sw.Drained) || (old != nil && !old.Changed.Equal(sw.Changed)) {
		h.log.Info("an operator set the provider's switch", "drained", sw.Drained)
		h.mu.Lock()
		defer h.mu.Unlock()
		h.breaker = placement.Breaker{}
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
