package settle_test

import (
	"bytes"
	"encoding/hex"
	"errors"
	"fmt"
	"net/http"
	"os"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/ledger"
	"github.com/sandmeter/sandmeter/internal/ledger/ledgertest"
	"github.com/sandmeter/sandmeter/internal/settler/settle"
	"github.com/sandmeter/sandmeter/internal/streams"
	"github.com/sandmeter/sandmeter/internal/test/testenv"
)

func TestABadEventCostsOnlyItself(t *testing.T) {
	r := setup(t)
	first := ledgertest.Body(ledgertest.Minute("a", 1))
	edit := func(old, with string) []byte { return bytes.Replace(first, []byte(old), []byte(with), 1) }
	bad := [][]byte{
		{}, []byte("\x00\xff"), bytes.Repeat([]byte("x"), 1<<20), edit("acme", `\u0000`), edit("acme", "\xc3"),
		edit(":1815", ":99999999999999999999"), edit(":1815", ":1816"),
	}
	r.publish(first, edit(`"seq":1`, `"more": true, "seq": 1`))
	var want []string
	for i, body := range bad {
		r.publish(body)
		r.meter("a", int64(i+2), int64(i+2))
		want = append(want, fmt.Sprintf("%d|%s", 3+2*i, hex.EncodeToString(body)))
	}
	r.meter("gap", 2, 2)
	s := r.start()
	r.awaitMinutes("a|8", "gap|1")
	r.Want(t, `SELECT stream_seq, encode(payload, 'hex') FROM ledger.rejected_events ORDER BY 1`, want...)
	r.Want(t, `SELECT reason FROM ledger.rejected_events WHERE stream_seq = 15`, "conflict: reading 1 of e2b:a is already settled with a different body")
	s.awaitPage("/metrics", http.StatusOK, "\nsandmeter_settler_pending 0\n", "\nsandmeter_settler_rejected_events 7\n", "\nsandmeter_settler_gaps 1\n",
		`sandmeter_settler_events_total{outcome="repeat"} 1`, "\nsandmeter_settler_lag_seconds ")
}

func TestSettledThroughAdvancesWhileIdleAndPassesNoEvent(t *testing.T) {
	r := setup(t)
	r.start()
	r.await(`SELECT stream_seq, settled_through IS NOT NULL FROM ledger.status`, "0|t")
	conn := r.connect()
	var seen []ledger.Status
	for seq := range int64(300) {
		r.meter("a", seq+1, seq+1)
		status, err := conn.Ledger.Status(t.Context())
		check(t, err)
		seen = append(seen, status)
	}
	r.awaitMinutes("a|300")
	r.await(`SELECT settled_through > (SELECT max(booked_at) FROM ledger.entries) FROM ledger.status`, "t")
	stream, err := r.js.Stream(t.Context(), events.StreamUsage)
	check(t, err)
	for _, status := range seen {
		if next, err := stream.GetMsg(t.Context(), status.Seq+1); err == nil && !next.Time.Truncate(time.Microsecond).After(status.SettledThrough) {
			t.Fatalf("settled through %s, while message %d of %s was pending", status.SettledThrough, next.Sequence, next.Time)
		}
	}
}

func TestASecondSettlerStandsByAndTakesOver(t *testing.T) {
	r := setup(t)
	one, other := r.start(), r.start()
	var seq int64
	testenv.Eventually(t, "a settler to stand by", func() bool {
		seq++
		r.meter("a", seq, seq)
		return one.said("standing by") || other.said("standing by")
	})
	if one.said("standing by") {
		one, other = other, one
	}
	other.awaitPage("/readyz", http.StatusOK)
	one.stop()
	r.meter("a", seq+1, seq+5)
	r.awaitMinutes(fmt.Sprint("a|", seq+5))
}

func TestWaitsForNATSAndPostgres(t *testing.T) {
	t.Parallel()
	pg := testenv.Postgres(t, testenv.NoFsync())
	r := newRig(t, testenv.NATS(t), pg.URL())
	r.nats.Stop()
	r.nats.Wipe()
	pg.Stop()
	s := r.start()
	s.awaitPage("/readyz", http.StatusServiceUnavailable, "NATS", "Postgres")
	s.awaitPage("/healthz", http.StatusOK)
	r.nats.Start()
	r.meter("a", 1, 3)
	s.awaitPage("/metrics", http.StatusOK, "\nsandmeter_settler_pending 3\n")
	pg.Start()
	s.awaitPage("/readyz", http.StatusOK)
	r.awaitMinutes("a|3")

	pg.Crash()
	r.meter("a", 4, 5)
	r.nats.Restart()
	pg.Start()
	r.meter("a", 6, 6)
	r.awaitMinutes("a|6")
	if s.said("recreated") {
		t.Fatal("a restart was taken for another stream")
	}
}

func TestARecreatedStreamLosesNeitherOldRowsNorNewEvents(t *testing.T) {
	r := setup(t)
	s := r.start()
	r.meter("old", 1, 3)
	r.awaitMinutes("old|3")
	check(t, r.js.DeleteStream(t.Context(), events.StreamUsage))
	r.meter("new", 1, 5)
	r.meter("old", 3, 4)
	r.awaitMinutes("new|5", "old|4")
	s.awaitLog("recreated")
}

// A restored stream has the old creation time, and here more messages than the ledger has read.
func TestAStreamRestoredToAnEarlierPointIsNoticed(t *testing.T) {
	r := setup(t)
	r.publish([]byte("bad"))
	r.meter("a", 1, 2)
	backup := t.TempDir()
	r.nats.Stop()
	check(t, os.CopyFS(backup, os.DirFS(r.nats.StoreDir())))
	r.nats.Start()
	r.meter("a", 3, 3)
	r.publish([]byte("worse"))
	s := r.start()
	r.await(`SELECT stream_seq FROM ledger.status`, "5")
	s.stop()

	r.nats.Stop()
	check(t, errors.Join(os.RemoveAll(r.nats.StoreDir()), os.CopyFS(r.nats.StoreDir(), os.DirFS(backup))))
	r.nats.Start()
	r.meter("b", 1, 1)
	r.publish([]byte("worst"))
	r.meter("b", 2, 3)
	s = r.start()
	r.awaitMinutes("a|3", "b|3")
	r.Want(t, `SELECT stream_seq, payload_text FROM ledger.rejected_events ORDER BY stored_at`, "1|bad", "5|worse", "5|worst")
	s.awaitLog("restored")
}

func (r *rig) trimTo(messages int64) {
	stream, err := r.js.Stream(r.t.Context(), events.StreamUsage)
	check(r.t, err)
	cfg := stream.CachedInfo().Config
	for _, limit := range []int64{messages, -1} {
		cfg.MaxMsgs, cfg.Discard = limit, jetstream.DiscardOld
		_, err = r.js.UpdateStream(r.t.Context(), cfg)
		check(r.t, err)
	}
}

func TestAStreamTrimmedPastThePositionShowsAsAGap(t *testing.T) {
	r := setup(t)
	r.meter("a", 1, 2)
	check(t, r.connect().CatchUp(t.Context()))
	r.meter("a", 3, 6)
	r.trimTo(2)
	s := r.start()
	r.awaitMinutes("a|4")
	r.Want(t, `SELECT problem FROM ledger.gaps`, "missing 2 of readings 1 to 6")
	s.awaitLog("trimmed past")
}

func TestSettlingOutlivesAnyNodeOfACluster(t *testing.T) {
	t.Parallel()
	cluster, database := testenv.Cluster(t), testenv.Database(t)
	r := &rig{DB: ledgertest.DB(database), t: t, js: cluster.JetStream(t)}
	r.cfg = settle.Config{NATS: streams.Config{URL: cluster.URL(), Replicas: 3}, DatabaseURL: database}
	s := r.start()
	s.awaitPage("/readyz", http.StatusOK)
	publish := func(seq int64) {
		testenv.Eventually(t, "a publish", func() bool {
			_, err := r.js.Publish(t.Context(), "sandbox.usage.e2b.a", ledgertest.Body(ledgertest.Minute("a", seq)))
			return err == nil
		})
	}
	publish(1)
	r.awaitMinutes("a|1")
	stream, err := r.js.Stream(t.Context(), events.StreamUsage)
	check(t, err)
	cluster.Stop(int(stream.CachedInfo().Cluster.Leader[1] - '0'))
	publish(2)
	r.awaitMinutes("a|2")
}

func TestAnInterruptedMigrationStopsStartUp(t *testing.T) {
	r := setup(t)
	check(t, r.connect().CatchUp(t.Context()))
	r.Rows(t, `UPDATE ledger.schema_migrations SET dirty = true`)
	if err := settle.Run(t.Context(), r.cfg, testenv.Logger(t)); !errors.Is(err, ledger.ErrUnusable) {
		t.Fatalf("got %v", err)
	}
}
