package sandboxes

import (
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/sandmeter/sandmeter/internal/consumer/state"
	"github.com/sandmeter/sandmeter/internal/providers"
)

type metrics struct {
	usageReadFailures prometheus.Counter
	taskFailures      *prometheus.CounterVec
}

func newMetrics(reg prometheus.Registerer) *metrics {
	with := promauto.With(reg)
	return &metrics{
		usageReadFailures: with.NewCounter(prometheus.CounterOpts{
			Name: "sandmeter_usage_read_failures_total", Help: "Reads of a provider's own cost that failed or timed out.",
		}),
		taskFailures: with.NewCounterVec(prometheus.CounterOpts{
			Name: "sandmeter_background_failures_total", Help: "Background calls to a provider that failed and will be tried again.",
		}, []string{"provider", "work"}),
	}
}

// register adds one provider's series.
func (m *metrics) register(reg prometheus.Registerer, p *Pool) {
	with := promauto.With(reg)
	m.taskFailures.WithLabelValues(p.Name(), "sweep")
	for _, kind := range state.TaskKinds() {
		m.taskFailures.WithLabelValues(p.Name(), string(kind))
	}
	with.NewGaugeFunc(prometheus.GaugeOpts{
		Name: "sandmeter_provider_skipped", Help: "1 while new sessions skip the provider: it is drained, or its breaker is open.",
		ConstLabels: prometheus.Labels{"provider": p.Name()},
	}, func() float64 {
		if p.Health.Skipped() {
			return 1
		}
		return 0
	})
	for lane, label := range map[providers.Lane]string{providers.Work: "work", providers.Urgent: "urgent", providers.Background: "background"} {
		with.NewCounterFunc(prometheus.CounterOpts{
			Name: "sandmeter_provider_requests_total", Help: "Requests to a provider, by whose share of its rate limit they use.",
			ConstLabels: prometheus.Labels{"provider": p.Name(), "lane": label},
		}, func() float64 { return float64(p.Pacer.Requests(lane)) })
	}
}

// CountFailure counts background work at the provider that failed and will be tried again.
func (p *Pool) CountFailure(work string) {
	p.metrics.taskFailures.WithLabelValues(p.Name(), work).Inc()
}
