package consumer

import (
	"context"
	"errors"
	"log/slog"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/sandmeter/sandmeter/internal/clock"
	"github.com/sandmeter/sandmeter/internal/consumer/sandboxes"
	"github.com/sandmeter/sandmeter/internal/streams"
	"github.com/sandmeter/sandmeter/internal/wait"
)

// clockSyncInterval is also how long a consumer may disagree with the others after its machine was suspended, or NATS's clock was set.
const clockSyncInterval = 2 * time.Second

// timekeeper keeps this consumer on the deployment's time, and reports the clocks that are far from it.
type timekeeper struct {
	clock  *clock.Clock
	source clock.Source
	log    *slog.Logger
	// offsets gives how far each clock is ahead: this machine's, and each provider's.
	offsets map[string]func() time.Duration
	// reported is each clock's offset when the log last spoke of it.
	reported map[string]time.Duration
}

func newTimekeeper(c *clock.Clock, source clock.Source, pools sandboxes.Pools, log *slog.Logger, reg prometheus.Registerer) *timekeeper {
	k := &timekeeper{
		clock: c, source: source, log: log,
		offsets: map[string]func() time.Duration{"consumer": c.MachineOffset}, reported: map[string]time.Duration{},
	}
	for name, pool := range pools {
		k.offsets[name] = func() time.Duration {
			offset, _ := pool.ClockOffset.Get()
			return offset
		}
	}
	for name, offset := range k.offsets {
		promauto.With(reg).NewGaugeFunc(prometheus.GaugeOpts{
			Name: "sandmeter_clock_offset_seconds", Help: "How far this consumer's clock, or a provider's, is ahead of NATS's.",
			ConstLabels: prometheus.Labels{"clock": name},
		}, func() float64 { return offset().Round(time.Millisecond).Seconds() })
	}
	return k
}

// start sets the clock before any work is stamped with it. It reports false if ctx ended first.
func (k *timekeeper) start(ctx context.Context) bool {
	const samples = 3 // the quickest answer sets the precision
	for range samples {
		if streams.RetryForeverErr(ctx, func() error { return k.sync(ctx) }) != nil {
			return false
		}
	}
	k.report()
	return true
}

func (k *timekeeper) run(ctx context.Context) {
	for wait.For(ctx, clockSyncInterval) {
		_ = k.sync(ctx) // the clock runs on by itself, and trouble with NATS is reported elsewhere
		k.report()
	}
}

func (k *timekeeper) sync(ctx context.Context) error {
	if err := k.clock.Sync(ctx, k.source); !errors.Is(err, streams.ErrNoTime) {
		return err
	}
	return nil // this machine's clock has to do
}

func (k *timekeeper) report() {
	for name, read := range k.offsets {
		offset, before := read(), k.reported[name]
		switch {
		case offset.Abs() >= clock.Large && (offset-before).Abs() >= clock.Large:
			k.log.Warn("a clock is "+clock.Describe(offset)+" NATS's; charges allow for that, but check NTP on both", "clock", name, "offset_ms", offset.Milliseconds())
			k.reported[name] = offset
		case offset.Abs() < clock.Large/2 && before != 0:
			k.log.Info("a clock agrees with NATS's again", "clock", name)
			delete(k.reported, name)
		}
	}
}
