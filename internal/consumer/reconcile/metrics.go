package reconcile

import (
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
		s.each(func(r *state.Record) { n += r.Pressing() })
		return n
	})
	for name, pool := range pools {
		provider := prometheus.Labels{"provider": name}
		gauge("sandmeter_running_sandboxes", "Sandboxes being metered.", provider, pool.Health.Running)
		gauge("sandmeter_stray_sandboxes", "Running sandboxes that bear our mark, but that we have no record of making.", provider, func() int {
			return s.count(name, func(box *state.Sandbox) bool { return box.Role == state.Stray })
		})
	}
}
