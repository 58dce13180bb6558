package bench_test

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/nats-io/nats-server/v2/server"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/ledger"
	"github.com/sandmeter/sandmeter/internal/test/testenv"
)

// usageLoad is a history in which each sandbox has twenty readings a month, in two
// sessions, and each user ten sandboxes. The sandboxes take turns, as they do when
// all are metered every interval, so neighbouring events share no row of any total.
type usageLoad struct{ sandboxes, months int }

const readingsPerMonth = 20

func (u usageLoad) events() int { return u.sandboxes * u.months * readingsPerMonth }

func loadProvider(n int) string { return []string{events.E2B, events.MIOSA}[n%2] }

// Providers' IDs are random, so ours must not come in index order.
func loadSandbox(n int) string { return fmt.Sprintf("i%020x", uint64(n+1)*0x9e3779b97f4a7c15) }
func loadUser(n int) string    { return fmt.Sprintf("auth0|%08x", uint32(n/10+1)*0x9e3779b9) }
func loadSession(n, round int) string {
	return fmt.Sprintf("run-%016x", uint64(n*1000+round/10+1)*0x9e3779b97f4a7c15)
}

var loadBegins = time.Date(2026, 1, 10, 9, 0, 0, 0, time.UTC)

func (u usageLoad) reading(i int) events.Reading {
	n, round := i%u.sandboxes, i/u.sandboxes
	from := loadBegins.AddDate(0, round/readingsPerMonth, 0).Add(time.Duration(round%readingsPerMonth) * time.Minute)
	seq := int64(round + 1)
	return events.Reading{
		Provider: loadProvider(n), SandboxID: loadSandbox(n), Seq: seq, UserID: loadUser(n), State: events.StateRunning,
		From: from, To: from.Add(time.Minute), VCPUs: 2, MemoryMB: 512, USDPerHour: "0.1089",
		Entries: []events.Entry{{
			Kind: events.KindCompute, SessionID: loadSession(n, round), RunningMS: 60_000, AmountMicros: 1815, Labels: events.Labels{"org": "acme"},
		}},
		TotalRunningMS: 60_000 * seq, TotalMicros: events.Micros(1815 * seq),
	}
}

// write writes the load as an archive, which books each reading in its own month.
func (u usageLoad) write(path string) error {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	out := bufio.NewWriterSize(file, 64<<10)
	for i := 0; i < u.events() && err == nil; i++ {
		r := u.reading(i)
		var body []byte
		if body, err = events.Marshal(events.NewUsageEvent(r, r.To)); err == nil {
			_, err = fmt.Fprintf(out, "%s,\"bookedat\":%q}\n", body[:len(body)-1], r.To.Format(time.RFC3339))
		}
	}
	return errors.Join(err, out.Flush(), file.Close())
}

// fill gives a NATS server that holds the load and syncs every write, and the peak memory of
// the import that filled it. That is done through a pipe, and before syncing is turned on.
func (u usageLoad) fill(b *testing.B) (_ *testenv.NATSServer, importMB float64) {
	var filled atomic.Bool
	srv := testenv.NATS(b, testenv.Tune(func(o *server.Options) { o.SyncAlways = filled.Load() }))
	pipe := filepath.Join(b.TempDir(), "events.jsonl")
	must(b, syscall.Mkfifo(pipe, 0o600))
	written := make(chan error, 1)
	go func() { written <- u.write(pipe) }()
	verb, _ := startSettler(b, benchLedger{}, srv, "import", pipe)
	importMB = awaitVerb(b, verb)
	must(b, <-written)
	filled.Store(true)
	srv.Restart()
	return srv, importMB
}

// benchLedger is a migrated, empty database.
type benchLedger struct {
	url string
	*pgxpool.Pool
}

func newBenchLedger(b *testing.B, pg *testenv.PostgresServer) benchLedger {
	url := pg.Database(b)
	l, err := ledger.Open(b.Context(), url)
	must(b, err)
	defer l.Close()
	must(b, l.Migrate(b.Context()))
	cfg, err := pgxpool.ParseConfig(url)
	must(b, err)
	cfg.MaxConns = perEventWorkers
	pool, err := pgxpool.NewWithConfig(context.Background(), cfg)
	must(b, err)
	b.Cleanup(pool.Close)
	return benchLedger{url, pool}
}

func (db benchLedger) exec(b *testing.B, sql string) {
	_, err := db.Exec(b.Context(), sql)
	must(b, err)
}

// rest does the upkeep that a run has left behind, so that the next does not pay for it.
func (db benchLedger) rest(b *testing.B) {
	db.exec(b, `VACUUM ANALYZE`)
	db.exec(b, `CHECKPOINT`)
}

// verify fails unless every view holds the whole load.
func (db benchLedger) verify(b *testing.B, u usageLoad) {
	for _, view := range []string{"entries", "sandbox_totals", "session_totals", "daily_totals", "invoice_lines", "provider_months"} {
		var micros int
		must(b, db.QueryRow(b.Context(), `SELECT sum(amount_micros) FROM ledger.`+view).Scan(&micros))
		if micros != 1815*u.events() {
			b.Fatalf("ledger.%s adds up to %d micros, want %d", view, micros, 1815*u.events())
		}
	}
}
