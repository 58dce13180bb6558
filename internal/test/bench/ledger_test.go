package bench_test

import (
	"fmt"
	"syscall"
	"testing"
	"time"

	"github.com/sandmeter/sandmeter/internal/test/testenv"
)

// ledgerRuns are the samples of one load. Rates are events a second, memory is peak MB.
type ledgerRuns struct {
	settle, replay, replayNew  []float64
	settleMemory, replayMemory []float64
	// db holds the whole load.
	db benchLedger
}

const ledgerRounds = 3

// BenchmarkLedger times the settler binary, from its start to its last commit, on a Postgres with its default settings.
func BenchmarkLedger(b *testing.B) {
	pg := testenv.Postgres(b)
	load := usageLoad{sandboxes: scaled(10_000), months: 1}
	srv, _ := load.fill(b)
	js, scratch := srv.JetStream(b), newBenchLedger(b, pg)

	// The sides take turns, so that a change in the machine's speed falls on all of them.
	var base ledgerRuns
	var copied, perEvent []float64
	for range ledgerRounds {
		copied = append(copied, copyRate(b, scratch, load))
		perEvent = append(perEvent, perEventRate(b, scratch, js, max(load.events()/40, 1)))
		base.settleAndReplay(b, pg, srv, load)
		fresh := newBenchLedger(b, pg)
		rate, _ := replayRate(b, fresh, srv, load)
		base.replayNew = append(base.replayNew, rate)
	}
	settling := fmt.Sprintf("Settle %d events over %d sandboxes", load.events(), load.sandboxes)
	const plainCopy = "COPY into a plain 16-column table with a primary key and two indexes"
	record(b, comparison{settling, plainCopy, "/s", base.settle, copied, atLeast(0.35)})
	record(b, comparison{"The same", "A transaction per event, 8 workers, on a fortieth of them", "/s", base.settle, perEvent, atLeast(5)})
	record(b, comparison{"Replay them over the full ledger", plainCopy, "/s", base.replay, copied, atLeast(0.4)})
	record(b, comparison{"Replay them into a new database", plainCopy, "/s", base.replayNew, copied, atLeast(0.4)})
}

// BenchmarkLedgerTenTimes gives the same sandboxes ten months of history, on a Postgres with the settings of docker-compose.yaml.
func BenchmarkLedgerTenTimes(b *testing.B) {
	pg := testenv.Postgres(b, testenv.Setting("shared_buffers", "512MB"), testenv.Setting("max_wal_size", "4GB"))
	load, large := usageLoad{sandboxes: scaled(10_000), months: 1}, usageLoad{sandboxes: scaled(10_000), months: 10}
	smaller, at := fmt.Sprintf("The same at %d", load.events()), fmt.Sprintf(" at %d events", large.events())
	srv, importMemory := load.fill(b)
	largeSrv, largeImportMemory := large.fill(b)
	record(b, comparison{"Import's peak memory" + at, smaller, "MB", []float64{largeImportMemory}, []float64{importMemory}, atMost(1.25)})

	// The large load takes minutes, so it runs once, between two runs of the small.
	var base, ten ledgerRuns
	base.settleAndReplay(b, pg, srv, load)
	ten.settleAndReplay(b, pg, largeSrv, large)
	base.settleAndReplay(b, pg, srv, load)
	record(b, comparison{"Settling" + at, smaller, "/s", ten.settle, base.settle, atLeast(0.75)})
	record(b, comparison{"Replay" + at, smaller, "/s", ten.replay, base.replay, atLeast(0.75)})
	record(b, comparison{"The settler's peak memory" + at, smaller, "MB", ten.settleMemory, base.settleMemory, atMost(1.25)})
	record(b, comparison{"Replay's peak memory" + at, smaller, "MB", ten.replayMemory, base.replayMemory, atMost(1.25)})

	for _, q := range ledgerQueries {
		var few, many []float64
		for i := range 300 {
			args := q.args(i * 37 % load.sandboxes)
			few, many = append(few, queryTime(b, base.db, q.sql, args)), append(many, queryTime(b, ten.db, q.sql, args))
		}
		record(b, comparison{q.name + at, smaller, "ms", many, few, atMost(2)})
	}
	monthEnd(b, newOffice(b, base.db, srv, load), newOffice(b, ten.db, largeSrv, large))
}

var ledgerQueries = []struct {
	name, sql string
	args      func(sandbox int) []any
}{
	{
		"One user's month of invoice_lines", `SELECT * FROM ledger.invoice_lines WHERE user_id = $1 AND month = '2026-01-01'`,
		func(n int) []any { return []any{loadUser(n)} },
	},
	{
		"One user's month of daily_totals", `SELECT * FROM ledger.daily_totals WHERE user_id = $1 AND day BETWEEN '2026-01-01' AND '2026-01-31'`,
		func(n int) []any { return []any{loadUser(n)} },
	},
	{
		"One user's month of entries", `SELECT * FROM ledger.entries WHERE user_id = $1 AND booked_at >= '2026-01-01Z' AND booked_at < '2026-02-01Z'`,
		func(n int) []any { return []any{loadUser(n)} },
	},
	{
		"One session's totals", `SELECT * FROM ledger.session_totals WHERE user_id = $1 AND session_id = $2`,
		func(n int) []any { return []any{loadUser(n), loadSession(n, 0)} },
	},
	{
		"One sandbox's totals", `SELECT * FROM ledger.sandbox_totals WHERE sandbox_id = $1`,
		func(n int) []any { return []any{loadSandbox(n)} },
	},
}

func queryTime(b *testing.B, db benchLedger, sql string, args []any) float64 {
	began := time.Now()
	found, err := db.Exec(b.Context(), sql, args...)
	took := time.Since(began)
	if must(b, err); found.RowsAffected() == 0 {
		b.Fatalf("no rows for %v in %s", args, sql)
	}
	return milliseconds(took)
}

func (runs *ledgerRuns) settleAndReplay(b *testing.B, pg *testenv.PostgresServer, srv *testenv.NATSServer, load usageLoad) {
	if runs.db.Pool != nil {
		runs.db.exec(b, `DROP SCHEMA ledger CASCADE`) // to give its disk space back
	}
	runs.db = newBenchLedger(b, pg)
	rate, memory := settleRate(b, runs.db, srv, load)
	runs.settle, runs.settleMemory = append(runs.settle, rate), append(runs.settleMemory, memory)
	rate, memory = replayRate(b, runs.db, srv, load)
	runs.replay, runs.replayMemory = append(runs.replay, rate), append(runs.replayMemory, memory)
}

func startSettler(b *testing.B, db benchLedger, srv *testenv.NATSServer, args ...string) (*testenv.Process, time.Time) {
	binary, env := testenv.Build(b, "settler"), []string{"NATS_URL=" + srv.URL(), "DATABASE_URL=" + db.url, "HTTP_ADDR=" + testenv.FreeAddr(b)}
	began := time.Now()
	return testenv.Start(b, binary, env, args...), began
}

func settleRate(b *testing.B, db benchLedger, srv *testenv.NATSServer, load usageLoad) (rate, memoryMB float64) {
	settler, began := startSettler(b, db, srv)
	for seq := 0; seq < load.events(); {
		select {
		case <-settler.Done():
			b.Fatalf("the settler ended: %s", settler.Output())
		case <-time.After(20 * time.Millisecond):
		}
		must(b, db.QueryRow(b.Context(), `SELECT stream_seq FROM ledger.status`).Scan(&seq))
	}
	rate, memoryMB = perSecond(load.events(), began), peakMemoryMB(settler.PID())
	settler.Signal(syscall.SIGTERM)
	settler.Wait()
	db.verify(b, load)
	db.rest(b)
	return rate, memoryMB
}

func replayRate(b *testing.B, db benchLedger, srv *testenv.NATSServer, load usageLoad) (rate, memoryMB float64) {
	replay, began := startSettler(b, db, srv, "replay")
	memoryMB = awaitVerb(b, replay)
	rate = perSecond(load.events(), began)
	db.verify(b, load)
	db.rest(b)
	return rate, memoryMB
}

// awaitVerb waits for one of the settler's verbs to succeed, and gives its peak memory.
func awaitVerb(b *testing.B, verb *testenv.Process) (memoryMB float64) {
	for {
		select {
		case <-verb.Done():
			if verb.Wait() != 0 {
				b.Fatalf("the settler failed: %s", verb.Output())
			}
			return memoryMB
		case <-time.After(20 * time.Millisecond):
			memoryMB = max(memoryMB, peakMemoryMB(verb.PID()))
		}
	}
}
