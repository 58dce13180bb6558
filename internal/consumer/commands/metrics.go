package commands

import (
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/sandmeter/sandmeter/internal/events"
)

type metrics struct {
	commands               *prometheus.CounterVec
	seconds                *prometheus.HistogramVec
	queued, queueAge       *prometheus.GaugeVec
	takeovers, deadLetters prometheus.Counter
}

func newMetrics(reg prometheus.Registerer, r *Runner) *metrics {
	with := promauto.With(reg)
	with.NewGaugeFunc(prometheus.GaugeOpts{Name: "sandmeter_running_commands", Help: "Commands that count towards this consumer's MAX_RUNNING."},
		func() float64 { return float64(r.running.Load()) })
	m := &metrics{
		commands: with.NewCounterVec(prometheus.CounterOpts{
			Name: "sandmeter_commands_total", Help: "Results, by op and by error code or ok.",
		}, []string{"op", "outcome"}),
		seconds: with.NewHistogramVec(prometheus.HistogramOpts{
			Name: "sandmeter_command_seconds", Help: "Time from a command's being stored to its result.", Buckets: prometheus.ExponentialBuckets(0.001, 4, 11),
		}, []string{"op"}),
		queued: with.NewGaugeVec(prometheus.GaugeOpts{
			Name: "sandmeter_queued_commands", Help: "Commands that no consumer has taken yet.",
		}, []string{"lane"}),
		queueAge: with.NewGaugeVec(prometheus.GaugeOpts{
			Name: "sandmeter_queue_age_seconds", Help: "Age of the oldest command that no consumer has taken yet.",
		}, []string{"lane"}),
		takeovers: with.NewCounter(prometheus.CounterOpts{
			Name: "sandmeter_takeovers_total", Help: "Unfinished commands taken over from another handler.",
		}),
		deadLetters: with.NewCounter(prometheus.CounterOpts{
			Name: "sandmeter_dead_letters_total", Help: "Commands sent to SANDBOX_DEAD.",
		}),
	}
	for _, l := range r.lanes {
		m.queued.WithLabelValues(l.name)
		m.queueAge.WithLabelValues(l.name)
	}
	m.commands.WithLabelValues(string(events.OpExec), string(events.CodeOutcomeUnknown))
	return m
}

func (m *metrics) count(result events.Result, took time.Duration) {
	op, outcome := "unknown", "ok"
	if result.Op.Known() {
		op = string(result.Op)
	}
	if result.Error != nil {
		outcome = string(result.Error.Code)
	}
	m.commands.WithLabelValues(op, outcome).Inc()
	m.seconds.WithLabelValues(op).Observe(took.Seconds())
}
