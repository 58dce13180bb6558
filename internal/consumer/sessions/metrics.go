package sessions

import (
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/sandmeter/sandmeter/internal/consumer/sandboxes"
)

type metrics struct {
	acquisitions   *prometheus.CounterVec
	acquireSeconds *prometheus.HistogramVec
	fallbacks      prometheus.Counter
}

func newMetrics(reg prometheus.Registerer, pools sandboxes.Pools) *metrics {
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
			Name: "sandmeter_fallbacks_total", Help: "Sessions that were sent to another provider because the first gave no sandbox.",
		}),
	}
	for name := range pools {
		m.acquisitions.WithLabelValues(name, "success")
		m.acquisitions.WithLabelValues(name, "failure")
	}
	return m
}
