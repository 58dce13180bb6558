package settle_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"testing"

	"github.com/jackc/pgx/v5"
	"golang.org/x/sync/errgroup"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/ledger"
	"github.com/sandmeter/sandmeter/internal/ledger/ledgertest"
	"github.com/sandmeter/sandmeter/internal/settler/settle"
	"github.com/sandmeter/sandmeter/internal/test/testenv"
)

// settled gives a ledger of two sandboxes, a repeat, an adjustment and a rejected message.
func (r *rig) settled() (*settle.Conn, []string) {
	r.meter("a", 1, 3)
	r.meter("b", 1, 2)
	r.meter("a", 2, 2)
	r.publish(ledgertest.AdjustmentBody(events.Adjustment{ID: "c1", UserID: "u1", AmountMicros: -5, Reason: "Sorry"}), []byte("bad"))
	conn := r.connect()
	check(r.t, conn.CatchUp(r.t.Context()))
	return conn, r.Rows(r.t, ledgertest.Everything)
}

func (r *rig) wantDifferences(conn *settle.Conn, want ...string) {
	r.t.Helper()
	found, err := conn.Check(r.t.Context(), nil)
	check(r.t, err)
	var got []string
	for _, d := range found.Differences {
		got = append(got, d.Name+" "+d.Detail)
	}
	if !slices.Equal(got, want) || found.Total != int64(len(want)) {
		r.t.Fatalf("the check found %d: %q, want %q", found.Total, got, want)
	}
}

func (r *rig) replay(conn *settle.Conn) {
	r.t.Helper()
	_, err := conn.Replay(r.t.Context(), nil)
	check(r.t, err)
}

func TestCheckFindsOneBadRowAndReplayMendsIt(t *testing.T) {
	r := setup(t)
	conn, whole := r.settled()
	r.wantDifferences(conn)
	const copyOf = `CREATE TEMP TABLE x AS SELECT * FROM ledger.%[1]s WHERE sandbox_id = 'b' LIMIT 1; UPDATE x SET %[2]s; INSERT INTO ledger.%[1]s TABLE x`
	for _, c := range []struct{ sql, want string }{
		{`UPDATE ledger.entry_rows SET amount_micros = 1 WHERE sandbox_id = 'a' AND seq = 2`, "e2b:a entries: 1 changed"},
		{`UPDATE ledger.entry_rows SET booked_at = booked_at - interval '1 microsecond' WHERE sandbox_id = 'b' AND seq = 1`, "e2b:b entries: 1 changed"},
		{`UPDATE ledger.entry_rows SET reason = NULL WHERE adjustment_id = 'c1'`, "adjustment c1 entries: 1 changed"},
		{`DELETE FROM ledger.entry_rows WHERE sandbox_id = 'b' AND seq = 2`, "e2b:b entries: 1 missing"},
		{fmt.Sprintf(copyOf, "entry_rows", "line = 9"), "e2b:b entries: 1 extra"},
		{`UPDATE ledger.sandbox_sums SET amount_micros = 0 WHERE sandbox_id = 'a'`, "e2b:a sandbox total: 1 changed"},
		{`DELETE FROM ledger.sandbox_sums WHERE sandbox_id = 'a'`, "e2b:a sandbox total: 1 missing"},
		{`UPDATE ledger.entry_sums SET running_ms = 1 WHERE sandbox_id = 'b'`, "e2b:b totals: 1 changed"},
		{`DELETE FROM ledger.entry_sums WHERE kind = 'adjustment'`, "adjustments of user u1 totals: 1 missing"},
		{fmt.Sprintf(copyOf, "entry_sums", "grain = gen_random_uuid()"), "e2b:b totals: 1 extra"},
		{`UPDATE ledger.settled_events SET body = 'x' WHERE name = 'a' AND seq = 1`, "e2b:a events: 1 changed"},
		{`DELETE FROM ledger.rejections`, "rejected message 8 rejected events: 1 missing"},
	} {
		r.Tamper(t, c.sql)
		r.wantDifferences(conn, c.want)
		r.replay(conn)
		r.Want(t, ledgertest.Everything, whole...)
	}
	r.wantDifferences(conn)
}

func TestCheckLeavesOutWhatIsYetToBeSettled(t *testing.T) {
	r := setup(t)
	conn, whole := r.settled()
	r.meter("a", 4, 6)
	if found, err := conn.Check(t.Context(), nil); err != nil || found.Total != 0 || found.Messages != 8 || found.Unsettled != 3 {
		t.Fatalf("got %+v, %v", found, err)
	}
	r.Want(t, ledgertest.Everything, whole...)
}

func TestReplayIntoANewDatabaseGivesTheSameRows(t *testing.T) {
	r := setup(t)
	_, whole := r.settled()
	fresh := newRig(t, r.nats, testenv.Database(t))
	fresh.replay(fresh.connect())
	fresh.Want(t, ledgertest.Everything, whole...)
	const rest = `TABLE ledger.rejected_events; SELECT stream_seq FROM ledger.status`
	fresh.Want(t, rest, r.Rows(t, rest)...)
}

func TestReplayDisturbsNeitherReadersNorSettlers(t *testing.T) {
	r := setup(t)
	conn, _ := r.settled()
	r.Rows(t, `CREATE VIEW public.mine AS SELECT sum(amount_micros) AS micros FROM ledger.entries WHERE sandbox_id = 'b';
		GRANT SELECT ON ledger.entries TO PUBLIC`)
	r.Tamper(t, `UPDATE ledger.entry_rows SET amount_micros = 1 WHERE sandbox_id = 'b'`)
	// One reader has a snapshot from before the replay, and a lock on the entries throughout.
	reader, err := pgx.Connect(t.Context(), string(r.DB))
	check(t, err)
	defer func() { check(t, reader.Close(t.Context())) }()
	_, err = reader.Exec(t.Context(), `BEGIN ISOLATION LEVEL REPEATABLE READ; TABLE public.mine`)
	check(t, err)

	r.start()
	var replays errgroup.Group
	done := make(chan struct{})
	replays.Go(func() (err error) {
		defer close(done)
		for i := 0; i < 3 && err == nil; i++ {
			_, err = conn.Replay(t.Context(), nil)
		}
		return err
	})
	seq := int64(3)
	for ended := false; !ended; {
		seq++
		r.meter("a", seq, seq)
		r.Want(t, `SELECT micros IN (2, 3630) FROM public.mine`, "t")
		select {
		case <-done:
			ended = true
		default:
		}
	}
	check(t, replays.Wait())

	var old int
	if check(t, reader.QueryRow(t.Context(), `TABLE public.mine`).Scan(&old)); old != 2 {
		t.Errorf("the old snapshot sees %d micros, want 2", old)
	}
	r.Want(t, `SELECT micros, has_table_privilege('public', 'ledger.entries', 'SELECT') FROM public.mine`, "3630|t")
	r.await(`SELECT amount_micros FROM ledger.sandbox_totals WHERE sandbox_id = 'a'`, fmt.Sprint(1815*seq))
	r.wantDifferences(conn)
}

func TestAnInterruptedReplayLeavesTheOldLedger(t *testing.T) {
	r := setup(t)
	conn, whole := r.settled()
	r.meter("a", 4, 5)
	ctx, interrupt := context.WithCancel(t.Context())
	defer interrupt()
	if _, err := conn.Replay(ctx, func(_, _ uint64) { interrupt() }); !errors.Is(err, context.Canceled) {
		t.Fatalf("got %v", err)
	}
	r.Want(t, ledgertest.Everything, whole...)
}

func TestReplayRefusesToDropEvents(t *testing.T) {
	t.Parallel()
	for name, lose := range map[string]func(*rig, *settle.Conn){
		"trimmed":   func(r *rig, _ *settle.Conn) { r.trimTo(7) },
		"recreated": func(r *rig, _ *settle.Conn) { r.recreateStream() },
		"recreated and settled past the old position": func(r *rig, conn *settle.Conn) {
			r.recreateStream()
			r.meter("c", 1, 20)
			check(r.t, conn.CatchUp(r.t.Context()))
		},
	} {
		t.Run(name, func(t *testing.T) {
			r := setup(t)
			conn, _ := r.settled()
			lose(r, conn)
			before := r.Rows(t, ledgertest.Everything)
			if _, err := r.connect().Replay(t.Context(), nil); !errors.Is(err, ledger.ErrEventsLost) {
				t.Fatalf("got %v", err)
			}
			r.Want(t, ledgertest.Everything, before...)
			if found, err := r.connect().Check(t.Context(), nil); err != nil || found.LostEvents == 0 {
				t.Fatalf("the check gave %+v, %v", found, err)
			}
		})
	}
}
