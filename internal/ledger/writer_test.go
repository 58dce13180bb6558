package ledger_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/ledger"
	"github.com/sandmeter/sandmeter/internal/ledger/ledgertest"
	"github.com/sandmeter/sandmeter/internal/test/testenv"
)

// history is a few sandboxes' readings of every kind, over several days, and some adjustments.
func history(rng *rand.Rand) (all [][]byte) {
	kinds := []events.Kind{events.KindCompute, events.KindIdle, events.KindCorrection, events.KindTrueUp}
	states := []events.State{events.StateRunning, events.StatePaused, events.StateDestroyed}
	for n := range 6 {
		var ms int64
		var micros events.Micros
		for seq := range 1 + rng.Int64N(12) {
			r := ledgertest.Minute(fmt.Sprint("box", n/2), seq+1)
			r.Provider, r.UserID, r.State = []string{events.E2B, events.MIOSA}[n%2], fmt.Sprint("u", n%3), states[rng.IntN(3)]
			r.From = r.From.AddDate(0, 0, rng.IntN(3))
			r.To, r.Entries = r.From, nil
			for range rng.IntN(4) {
				e := events.Entry{Kind: kinds[rng.IntN(4)], RunningMS: rng.Int64N(9000) - 1000, AmountMicros: events.Micros(rng.Int64N(9000) - 1000)}
				if e.Kind != events.KindIdle {
					e.SessionID, e.Labels = fmt.Sprint("s", rng.IntN(2)), events.Labels{"org": fmt.Sprint(rng.IntN(2)), "q": "\"\\\n\u2028"}
				}
				ms, micros, r.Entries = ms+e.RunningMS, micros+e.AmountMicros, append(r.Entries, e)
			}
			if r.TotalRunningMS, r.TotalMicros = ms, micros; rng.IntN(3) == 0 {
				r.ReportedMicros = new(events.Micros(rng.Int64N(90_000)))
			}
			all = append(all, ledgertest.Body(r))
		}
		all = append(all, ledgertest.AdjustmentBody(events.Adjustment{ID: fmt.Sprint("box", n), UserID: "u1", AmountMicros: -7, Reason: "r"}))
	}
	return all
}

// totalsUnlikeEntries gives the rows of totals that are not the sums of entries.
const totalsUnlikeEntries = `
	(SELECT day::text, user_id, provider, amount_micros FROM ledger.daily_totals
		EXCEPT SELECT (period_start AT TIME ZONE 'UTC')::date::text, user_id, provider, sum(amount_micros) FROM ledger.entries GROUP BY 1, 2, 3)
	UNION ALL (SELECT session_id, sandbox_id, provider, sum(running_ms) FROM ledger.entries WHERE session_id IS NOT NULL GROUP BY 1, 2, 3
		EXCEPT SELECT session_id, sandbox_id, provider, running_ms FROM ledger.session_totals)
	UNION ALL (SELECT labels::text || kind, user_id, provider, sum(amount_micros) FROM ledger.entries GROUP BY 1, 2, 3
		EXCEPT SELECT labels::text || kind, user_id, provider, amount_micros FROM ledger.invoice_lines)`

const everyGap = `SELECT warning_id, period_start, period_end, problem FROM ledger.warnings ORDER BY 1`

func TestOrderRepeatsAndBatchingChangeNothing(t *testing.T) {
	t.Parallel()
	b := setup(t)
	empty := func() {
		b.Tamper(t, `DELETE FROM ledger.settled_events; DELETE FROM ledger.entry_rows; DELETE FROM ledger.sandbox_sums; DELETE FROM ledger.entry_sums; DELETE FROM ledger.gap_rows`)
	}
	for seed := range uint64(15) {
		rng := rand.New(rand.NewPCG(seed, 0))
		all := history(rng)
		empty()
		b.settle(all)
		want, warnings := b.Rows(t, ledgertest.Everything), b.Rows(t, everyGap)

		empty()
		for range len(all) / 2 {
			all = append(all, append([]byte(" "), all[rng.IntN(len(all))]...))
		}
		rng.Shuffle(len(all), func(i, j int) { all[i], all[j] = all[j], all[i] })
		batches := slices.Collect(slices.Chunk(all, 1+rng.IntN(20)))
		for transaction := range slices.Chunk(batches, 1+rng.IntN(3)) {
			b.settle(transaction...)
		}
		t.Logf("seed %d", seed)
		b.Want(t, ledgertest.Everything, want...)
		b.Want(t, everyGap, warnings...)
		b.Want(t, totalsUnlikeEntries+`; SELECT problem FROM ledger.warnings WHERE warning_id SIMILAR TO '(missing|totals) %'; TABLE ledger.rejected_events`)
	}
}

func TestEventAddedBehindAWritersBackIsNotSettledTwice(t *testing.T) {
	t.Parallel()
	b := setup(t)
	b.settle(bodies(ledgertest.Minute("a", 1)))
	second := ledgertest.Body(ledgertest.Minute("a", 2))
	b.Tamper(t, fmt.Sprintf(`INSERT INTO ledger.settled_events VALUES (2, now(), 'a', 'e2b', '\x%x')`, second))
	event, err := events.DecodeUsage(second)
	if err != nil {
		t.Fatal(err)
	}
	add := func() (ledger.Outcome, error) {
		tx, err := b.Begin(t.Context(), b.at)
		if err != nil {
			t.Fatal(err)
		}
		defer tx.Close(t.Context())
		return tx.Add(t.Context(), []ledger.Record{{Body: second, Event: event}})
	}
	// The first try goes by what the last transaction knew.
	if outcome, err := add(); err == nil {
		t.Errorf("got %+v, want the primary key's refusal", outcome)
	}
	if outcome, err := add(); err != nil || outcome.Repeats() != 1 {
		t.Errorf("got %+v, %v, want one repeat", outcome, err)
	}
}

func TestSumsBeyondOneStatementAreAllWritten(t *testing.T) {
	t.Parallel()
	b := setup(t)
	var batch [][]byte
	for n := range 4100 {
		batch = append(batch, ledgertest.Body(ledgertest.Minute(fmt.Sprint("box", n), 1)))
	}
	b.settle(batch)
	b.Want(t, `SELECT count(*) FROM ledger.sandbox_totals UNION ALL SELECT count(*) FROM ledger.session_totals`, "4100", "4100")
	b.Want(t, totalsUnlikeEntries)
}

func TestOnlyAWriterAtTheLedgersPositionMayBegin(t *testing.T) {
	t.Parallel()
	b := setup(t)
	b.settle(bodies(ledgertest.Minute("a", 1)))
	for _, from := range []ledger.Position{{}, {Seq: 2, StoredNS: b.at.StoredNS}, {Seq: 1, StoredNS: b.at.StoredNS + 1}} {
		if tx, err := b.Begin(t.Context(), from); !errors.Is(err, ledger.ErrMoved) {
			t.Errorf("from %+v: got %v, want ErrMoved", from, err)
			if err == nil {
				tx.Close(t.Context())
			}
		}
	}
}

// No timeout of Postgres ends a client that stops in the middle of a COPY.
func TestAWriterFrozenInACopyIsEnded(t *testing.T) {
	t.Parallel()
	b := setup(t)
	cfg, err := pgx.ParseConfig(string(b.DB))
	check(t, err)
	cfg.RuntimeParams["application_name"] = "sandmeter-settler"
	frozen, err := pgx.ConnectConfig(t.Context(), cfg)
	check(t, err)
	defer func() { _ = frozen.Close(context.Background()) }()
	_, err = frozen.Exec(t.Context(), `BEGIN; SELECT FROM ledger.stream_position FOR UPDATE`)
	check(t, err)
	rows, thaw := io.Pipe()
	copied := make(chan error)
	go func() {
		_, err := frozen.PgConn().CopyFrom(t.Context(), rows, `COPY ledger.entry_rows FROM STDIN`)
		copied <- err
	}()

	ctx, cancel := context.WithTimeout(t.Context(), testenv.Patience)
	defer cancel()
	tx, err := b.Begin(ctx, b.at)
	check(t, errors.Join(err, thaw.Close()))
	defer tx.Close(ctx)
	check(t, tx.Commit(ctx, b.at, time.Time{}))
	if err := <-copied; err == nil {
		t.Fatal("the frozen writer's connection survived")
	}
}

// What the decoder accepts, Postgres must store: an event that failed there would stop the settler for good.
func FuzzWhateverIsDecodedIsStored(f *testing.F) {
	edge := ledgertest.Minute("a.b *", 1<<63-1)
	edge.From, edge.To, edge.USDPerHour = time.Unix(0, 0), time.Date(9999, 12, 31, 23, 59, 59, 999_999_999, time.UTC), "1E+99"
	edge.VCPUs, edge.MemoryMB, edge.ReportedMicros = 1<<31-1, 1<<31-1, new(events.Micros(-events.MaxQuantity))
	edge.Entries[0].RunningMS, edge.Entries[0].Labels = events.MaxCharge, events.Labels{"": "\x01\"\\\u2028😀"}
	for i := range 2000 {
		edge.Entries[0].Labels[fmt.Sprint(i*7919)] = fmt.Sprint(i * 104729)
	}
	f.Add(ledgertest.Body(edge))
	f.Add(ledgertest.Body(ledgertest.Minute("a", 1)))
	f.Add(ledgertest.AdjustmentBody(events.Adjustment{ID: "a", UserID: "'; --", AmountMicros: -1, Reason: "two\nlines"}))
	f.Add([]byte("\x00\xff"))
	f.Add([]byte{})
	b := setup(f)
	f.Fuzz(func(t *testing.T, body []byte) {
		b.t = t
		b.settle([][]byte{body})
		b.Rows(t, ledgertest.Everything)
		b.Tamper(t, `DELETE FROM ledger.settled_events; DELETE FROM ledger.entry_rows; DELETE FROM ledger.sandbox_sums; DELETE FROM ledger.entry_sums`)
	})
}
