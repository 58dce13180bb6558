package commands

import (
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/streams"
)

// The values of the label "limit".
const (
	limitRunning = "running"
	limitMemory  = "memory"
	limitReads   = "reads"
	limitResults = "results"
)

type metrics struct {
	limited                *prometheus.CounterVec
	storeBytes, storeLimit *prometheus.GaugeVec
	commands               *prometheus.CounterVec
	seconds                *prometheus.HistogramVec
	queued, queueAge       *prometheus.GaugeVec
	takeovers, deadLetters prometheus.Counter
}

func newMetrics(reg prometheus.Registerer, r *Runner) *metrics {
	with := promauto.With(reg)
	with.NewGaugeFunc(prometheus.GaugeOpts{Name: "sandmeter_running_commands", Help: "Commands that count towards this consumer's MAX_RUNNING."},
		func() float64 { return float64(r.running.inUse()) })
	with.NewGaugeFunc(prometheus.GaugeOpts{Name: "sandmeter_command_memory_bytes", Help: "Memory set aside for the commands in hand."}, func() float64 {
		total := r.excerpts.inUse() + r.chunks.inUse() + r.reads.inUse()
		for _, l := range r.lanes {
			total += l.memory.inUse()
		}
		return float64(total)
	})
	m := &metrics{
		limited: with.NewCounterVec(prometheus.CounterOpts{
			Name: "sandmeter_limited_total", Help: "Times that a command was refused or had to wait, because its user had their share of a limit.",
		}, []string{"limit"}),
		storeBytes: with.NewGaugeVec(prometheus.GaugeOpts{
			Name: "sandmeter_command_store_bytes", Help: "Bytes in each part of COMMAND_STORE_BYTES.",
		}, []string{"part"}),
		storeLimit: with.NewGaugeVec(prometheus.GaugeOpts{
			Name: "sandmeter_command_store_limit_bytes", Help: "Size of each part of COMMAND_STORE_BYTES.",
		}, []string{"part"}),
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
	for _, limit := range []string{limitRunning, limitMemory, limitReads, limitResults} {
		m.limited.WithLabelValues(limit)
	}
	m.commands.WithLabelValues(string(events.OpExec), string(events.CodeOutcomeUnknown))
	return m
}

func (m *metrics) setSpace(space streams.Space) {
	for part, use := range map[string]streams.Use{"results": space.Results, "output": space.Output, "dead": space.Dead} {
		m.storeBytes.WithLabelValues(part).Set(float64(use.Bytes))
		m.storeLimit.WithLabelValues(part).Set(float64(use.Limit))
	}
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
