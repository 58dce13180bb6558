package reconcile

import (
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/sandmeter/sandmeter/internal/consumer/sandboxes"
	"github.com/sandmeter/sandmeter/internal/consumer/state"
)

func registerMetrics(reg prometheus.Registerer, s *scheduler, pools sandboxes.Pools) {
	gauge := func(name, help string, labels prometheus.Labels, count func() int) {
		opts := prometheus.GaugeOpts{Name: name, Help: help + " Every consumer reports the whole deployment.", ConstLabels: labels}
		promauto.With(reg).NewGaugeFunc(opts, func() float64 { return float64(count()) })
	}
	gauge("sandmeter_unsent_readings", "Readings that the usage stream has not acknowledged.", nil, func() (n int) {
		s.each(func(r *state.Record) { n += r.UrgentReadings() })
		return n
	})
	gauge("sandmeter_failing_checkpoints", "Running sandboxes whose latest checkpoint or restore failed.", nil, func() (n int) {
		s.each(func(r *state.Record) { n += r.FailingCheckpoints() })
		return n
	})
	gauge("sandmeter_oldest_checkpoint_age_seconds", "How long ago the running sandbox that has waited longest was last checkpointed.", nil, func() int {
		var oldest time.Duration
		s.each(func(r *state.Record) {
			oldest = max(oldest, state.Change{Record: r, Policy: s.policy, Now: s.now()}.OldestCheckpoint())
		})
		return int(oldest.Seconds())
	})
	for name, pool := range pools {
		provider := prometheus.Labels{"provider": name}
		gauge("sandmeter_running_sandboxes", "Sandboxes being metered.", provider, pool.Health.Running)
		gauge("sandmeter_stray_sandboxes", "Running sandboxes that bear our mark, but that we have no record of making.", provider, func() int {
			return s.count(name, func(box *state.Sandbox) bool { return box.Role == state.Stray })
		})
	}
}
