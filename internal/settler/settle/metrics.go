package settle

import (
	"context"
	"sync"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"github.com/prometheus/client_golang/prometheus"

	"github.com/sandmeter/sandmeter/internal/ledger"
)

// counters count what this process did.
type counters struct {
	events            *prometheus.CounterVec
	rewinds, failures prometheus.Counter
}

func newCounters() *counters {
	c := &counters{
		events: prometheus.NewCounterVec(prometheus.CounterOpts{
			Name: "sandmeter_settler_events_total", Help: "Messages of the usage stream that this settler committed, by outcome.",
		}, []string{"outcome"}),
		rewinds: prometheus.NewCounter(prometheus.CounterOpts{
			Name: "sandmeter_settler_stream_resets_total", Help: "Times that the usage stream was found recreated, restored or trimmed past the ledger's position.",
		}),
		failures: prometheus.NewCounter(prometheus.CounterOpts{
			Name: "sandmeter_settler_failures_total", Help: "Attempts at settling that failed, and were made again.",
		}),
	}
	c.add(Counts{}) // so that a first rejection shows as an increase
	return c
}

func (c *counters) add(n Counts) {
	c.events.WithLabelValues("settled").Add(float64(n.Settled))
	c.events.WithLabelValues("repeat").Add(float64(n.Repeats))
	c.events.WithLabelValues("rejected").Add(float64(n.Rejected))
}

var (
	pendingDesc  = prometheus.NewDesc("sandmeter_settler_pending", "Messages of the usage stream that the ledger has yet to take.", nil, nil)
	lagDesc      = prometheus.NewDesc("sandmeter_settler_lag_seconds", "Time since the ledger's settled_through.", nil, nil)
	rejectedDesc = prometheus.NewDesc("sandmeter_settler_rejected_events", "Rows of ledger.rejected_events.", nil, nil)
	gapsDesc     = prometheus.NewDesc("sandmeter_settler_gaps", "Rows of ledger.gaps.", nil, nil)
)

// gauges describe the ledger, so every settler gives the same. They are read at
// each scrape. What cannot be read keeps its last value: with Postgres down,
// pending and lag go on growing from the last position seen.
type gauges struct {
	conn *Conn
	// started stands in for settled_through until one has been read.
	started time.Time

	mu      sync.Mutex
	status  ledger.Status
	health  ledger.Health
	pending uint64
}

func (*gauges) Describe(out chan<- *prometheus.Desc) {
	for _, desc := range []*prometheus.Desc{pendingDesc, lagDesc, rejectedDesc, gapsDesc} {
		out <- desc
	}
}

func (g *gauges) Collect(out chan<- prometheus.Metric) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.readLedger()
	ctx, cancel := context.WithTimeout(context.Background(), 2*time.Second)
	defer cancel()
	if state, err := streamState(ctx, g.conn.js); err == nil {
		g.pending = pending(state, g.status.Position)
	}

	out <- prometheus.MustNewConstMetric(pendingDesc, prometheus.GaugeValue, float64(g.pending))
	out <- prometheus.MustNewConstMetric(rejectedDesc, prometheus.GaugeValue, float64(g.health.Rejected))
	out <- prometheus.MustNewConstMetric(gapsDesc, prometheus.GaugeValue, float64(g.health.Gaps))
	since := g.status.SettledThrough
	if since.IsZero() {
		since = g.started
	}
	out <- prometheus.MustNewConstMetric(lagDesc, prometheus.GaugeValue, max(0, time.Since(since).Seconds()))
}

func (g *gauges) readLedger() {
	ctx, cancel := context.WithTimeout(context.Background(), 2*time.Second)
	defer cancel()
	if status, err := g.conn.Ledger.Status(ctx); err == nil {
		g.status = status
	}
	if health, err := g.conn.Ledger.Health(ctx); err == nil {
		g.health = health
	}
}

// pending counts the messages that follow at.
func pending(state jetstream.StreamState, at ledger.Position) uint64 {
	switch {
	case at.Seq > state.LastSeq, at.Seq == state.LastSeq && at.StoredNS != state.LastTime.UnixNano(), at.StoredNS < state.FirstTime.UnixNano():
		return state.Msgs // the position is in another stream, or before all of this one
	default:
		return min(state.LastSeq-at.Seq, state.Msgs)
	}
}
