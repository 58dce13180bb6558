package sandboxes

import (
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/sandmeter/sandmeter/internal/consumer/state"
	"github.com/sandmeter/sandmeter/internal/providers"
)

type metrics struct {
	acquisitions      *prometheus.CounterVec
	acquireSeconds    *prometheus.HistogramVec
	fallbacks         prometheus.Counter
	usageReadFailures prometheus.Counter
	choreFailures     *prometheus.CounterVec
}

func newMetrics(reg prometheus.Registerer, s *Service) *metrics {
	with := promauto.With(reg)
	m := &metrics{
		acquisitions: with.NewCounterVec(prometheus.CounterOpts{
			Name: "sandmeter_acquisitions_total", Help: "Attempts to get a session a sandbox, by provider and outcome.",
		}, []string{"provider", "outcome"}),
		acquireSeconds: with.NewHistogramVec(prometheus.HistogramOpts{
			Name: "sandmeter_acquire_seconds", Help: "Time until a session had a sandbox, fallback included, by the provider that gave it.",
			Buckets: prometheus.ExponentialBuckets(0.025, 2, 14),
		}, []string{"provider"}),
		fallbacks: with.NewCounter(prometheus.CounterOpts{
			Name: "sandmeter_fallbacks_total", Help: "Sessions that were sent to E2B because MIOSA gave no sandbox.",
		}),
		usageReadFailures: with.NewCounter(prometheus.CounterOpts{
			Name: "sandmeter_usage_read_failures_total", Help: "Reads of a provider's own cost that failed or timed out.",
		}),
		choreFailures: with.NewCounterVec(prometheus.CounterOpts{
			Name: "sandmeter_background_failures_total", Help: "Background calls to a provider that failed and will be tried again.",
		}, []string{"provider", "work"}),
	}
	gauge := func(name, help string, labels prometheus.Labels, count func() int) {
		with.NewGaugeFunc(prometheus.GaugeOpts{Name: name, Help: help + " Every consumer reports the whole deployment.", ConstLabels: labels},
			func() float64 { return float64(count()) })
	}
	gauge("sandmeter_unsent_readings", "Readings that the usage stream has not acknowledged.", nil, func() (n int) {
		s.agenda.each(func(r *state.Record) { n += r.Pressing() })
		return n
	})

	for name, b := range s.backends {
		m.acquisitions.WithLabelValues(name, "success")
		m.acquisitions.WithLabelValues(name, "failure")
		m.choreFailures.WithLabelValues(name, "sweep")
		for _, chore := range state.TaskKinds() {
			m.choreFailures.WithLabelValues(name, string(chore))
		}
		provider := prometheus.Labels{"provider": name}
		gauge("sandmeter_running_sandboxes", "Sandboxes being metered.", provider, func() int { return int(b.running.Load()) })
		gauge("sandmeter_stray_sandboxes", "Running sandboxes that bear our mark, but that we have no record of making.", provider, func() int {
			return s.agenda.count(name, func(box *state.Sandbox) bool { return box.Role == state.Stray })
		})
		with.NewGaugeFunc(prometheus.GaugeOpts{
			Name: "sandmeter_provider_skipped", Help: "1 while new sessions skip the provider: it is drained, or its breaker is open.", ConstLabels: provider,
		}, func() float64 {
			if b.closedTo() != nil {
				return 1
			}
			return 0
		})
		for lane, label := range map[providers.Lane]string{providers.Work: "work", providers.Urgent: "urgent", providers.Background: "background"} {
			with.NewCounterFunc(prometheus.CounterOpts{
				Name: "sandmeter_provider_requests_total", Help: "Requests to a provider, by whose share of its rate limit they use.",
				ConstLabels: prometheus.Labels{"provider": name, "lane": label},
			}, func() float64 { return float64(b.Pacer.Requests(lane)) })
		}
	}
	return m
}
