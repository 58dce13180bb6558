package workspace

import (
	"errors"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/sandmeter/sandmeter/internal/consumer/workspace/objects"
	"github.com/sandmeter/sandmeter/internal/consumer/workspace/transfer"
)

type metrics struct {
	checkpoints, restores                 *prometheus.CounterVec
	storedBytes, conflicts, eraseFailures prometheus.Counter
	checkpointSeconds, restoreSeconds     prometheus.Histogram
}

func newMetrics(reg prometheus.Registerer) *metrics {
	f := promauto.With(reg)
	outcomes := func(name, help string, values ...string) *prometheus.CounterVec {
		counters := f.NewCounterVec(prometheus.CounterOpts{Name: name, Help: help}, []string{"outcome"})
		for _, value := range append(values, "too_large", "store_full", "unreachable", "failed") {
			counters.WithLabelValues(value)
		}
		return counters
	}
	counter := func(name, help string) prometheus.Counter {
		return f.NewCounter(prometheus.CounterOpts{Name: name, Help: help})
	}
	seconds := func(name, help string) prometheus.Histogram {
		return f.NewHistogram(prometheus.HistogramOpts{Name: name, Help: help, Buckets: prometheus.ExponentialBuckets(0.05, 3, 9)})
	}
	return &metrics{
		checkpoints:       outcomes("sandmeter_checkpoints_total", "Attempts to checkpoint a sandbox.", "stored", "unchanged"),
		restores:          outcomes("sandmeter_restores_total", "Attempts to bring a sandbox's files up to date.", "restored", "unchanged", "busy"),
		storedBytes:       counter("sandmeter_checkpoint_stored_bytes_total", "What checkpoints have added to the workspace store."),
		conflicts:         counter("sandmeter_restore_conflicts_total", "Versions that restores have set aside."),
		eraseFailures:     counter("sandmeter_checkpoint_erase_failures_total", "Failed tries at erasing a terminated workspace's checkpoints."),
		checkpointSeconds: seconds("sandmeter_checkpoint_seconds", "How long a checkpoint that stored something took."),
		restoreSeconds:    seconds("sandmeter_restore_seconds", "How long a restore that wrote something took."),
	}
}

func outcome(changed bool, word string, err error) string {
	switch {
	case errors.Is(err, transfer.ErrBusy):
		return "busy"
	case errors.Is(err, transfer.ErrTooLarge):
		return "too_large"
	case errors.Is(err, objects.ErrFull):
		return "store_full"
	case unreachable(err):
		return "unreachable"
	case err != nil:
		return "failed"
	case changed:
		return word
	}
	return "unchanged"
}

func (m *metrics) countCheckpoint(saved transfer.Saved, err error, took time.Duration) {
	m.checkpoints.WithLabelValues(outcome(saved.Changed, "stored", err)).Inc()
	m.storedBytes.Add(float64(saved.StoredBytes))
	if saved.Changed {
		m.checkpointSeconds.Observe(took.Seconds())
	}
}

func (m *metrics) countRestore(r transfer.Restored, err error, took time.Duration) {
	m.restores.WithLabelValues(outcome(r.Wrote, "restored", err)).Inc()
	m.storedBytes.Add(float64(r.Saved.StoredBytes))
	if r.Wrote {
		m.conflicts.Add(float64(len(r.Conflicts)))
		m.restoreSeconds.Observe(took.Seconds())
	}
}
