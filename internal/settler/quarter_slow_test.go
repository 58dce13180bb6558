//go:build slow

package settler_test

import (
	"encoding/json"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/klauspost/compress/zstd"
	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/ledger/ledgertest"
	"github.com/sandmeter/sandmeter/internal/settler/finance"
	"github.com/sandmeter/sandmeter/internal/test/testenv"
)

// writeQuarter gives the shell quarter.jsonl, and returns the totals by month. testdata/quarter.py made both.
func (d *deployment) writeQuarter() (totals map[string]map[string]int64) {
	packed, err := os.ReadFile("testdata/quarter.jsonl.zst")
	must(d.t, err)
	lines, err := zstd.DecodeTo(nil, packed)
	must(d.t, err)
	d.write("quarter.jsonl", string(lines))
	text, err := os.ReadFile("testdata/quarter-totals.json")
	must(d.t, err)
	must(d.t, json.Unmarshal(text, &totals))
	return totals
}

// wantStatement holds a closed month against the totals, for each user, customer and provider.
func (d *deployment) wantStatement(month string, totals map[string]int64) {
	d.t.Helper()
	var want []string
	for key, micros := range totals {
		want = append(want, fmt.Sprintf("%s|%d", key, micros))
	}
	got := d.Rows(d.t, `SELECT key, sum(amount_micros) FROM ledger.statement_lines,
		unnest(ARRAY['all', 'user:' || user_id, 'org:' || (labels ->> 'org'), 'provider:' || provider]) key WHERE month = '`+month+`-01' GROUP BY 1`)
	slices.Sort(got)
	slices.Sort(want)
	if !slices.Equal(got, want) {
		d.t.Fatalf("the statement for %s has\n%s\nwant\n%s", month, got, want)
	}
}

func TestAClosedMonthOutlastsAnImportAReplayAndItsServers(t *testing.T) {
	t.Parallel()
	// Messages this small make a close of many parts.
	small := testenv.Tune(func(o *server.Options) { o.MaxPayload = 16 << 10 })
	d := newDeployment(t, testenv.NATS(t, small), testenv.Database(t))
	d.startSettler()
	totals := d.writeQuarter()
	d.post("settler import quarter.jsonl", "Changed the past month 2026-11 by $38.526849.\n", "(100%)", "!warning")
	d.run("settler close --month 2026-11", 0, "José Müller", "Nothing was posted", "$38.526849")
	d.post("settler close --month 2026-11 --apply", "Closed November 2026", "$38.526849")
	d.wantStatement("2026-11", totals["2026-11"])
	d.Want(t, `SELECT sum(amount_micros) FROM ledger.entries WHERE in_opening`, fmt.Sprint(totals["2026-10"]["all"]))
	d.Want(t, `SELECT count(*) > 5 FROM ledger.settled_events WHERE provider = '~close'`, "t")
	d.run("settler close --month 2026-10 --apply", 1, "in the opening")
	d.run("settler close --month 2999-01 --apply", 1, "has not ended", "the next is December 2026")

	d.post("settler import testdata/backdated-credit.jsonl", "Changed the past month 2026-11 by -$20.00. It is closed")
	d.wantStatement("2026-11", totals["2026-11"])
	d.run("settler report --statement 2026-11 --strict", 0, "38.526849", "!warning", "!draft")
	d.run("settler report --statement 2026-12 --by period --user user-000", 0, "-20.000000", "draft")
	d.run("settler close --month 2026-12", 0, finance.Dollars(events.Micros(totals["2026-12"]["all"]-20_000_000)))
	whole := d.Rows(t, ledgertest.Everything)
	d.run("settler replay", 0, "differences mended: 0")
	d.Want(t, ledgertest.Everything, whole...)

	archive := d.run("settler archive", 0, "!warning")
	backwards := slices.Collect(strings.Lines(archive))
	slices.Reverse(backwards)
	for _, lines := range []string{archive, strings.Join(backwards, "")} {
		fresh := deploy(t)
		fresh.write("events.jsonl", lines)
		fresh.post("cat events.jsonl | TMPDIR=/nonexistent settler import -", "!warning", "!It is closed")
		fresh.Want(t, ledgertest.Everything, whole...)
		fresh.post("settler close --month 2026-11 --apply", "Nothing posted", "closed by maria")
		fresh.run("settler replay --check", 0)
	}
}

func TestRivalClosesPostOneStatement(t *testing.T) {
	t.Parallel()
	d := newDeployment(t, testenv.NATS(t, testenv.Tune(func(o *server.Options) { o.MaxPayload = 32 << 10 })), testenv.Database(t))
	d.startSettler()
	totals := d.writeQuarter()
	d.post("settler import quarter.jsonl")
	for _, month := range []string{"2026-10", "2026-11"} {
		var rivals []*testenv.Process
		for i := range 5 {
			rivals = append(rivals, d.start(fmt.Sprintf("settler close --month %s --apply --author rival-%d", month, i)))
		}
		var winners []string
		for i, p := range rivals {
			if p.Wait() != 0 {
				t.Fatalf("a rival failed: %s", p.Output())
			}
			if !strings.Contains(p.Stdout(), "Nothing posted") {
				winners = append(winners, fmt.Sprint("rival-", i))
			}
		}
		d.awaitSettled()
		d.Want(t, `SELECT closed_by FROM ledger.statements WHERE month = '`+month+`-01'`, winners...)
		d.wantStatement(month, totals[month])
	}
	position := d.Rows(t, `SELECT stream_seq FROM ledger.status`)
	d.post("settler close --month 2026-10 --apply", "Nothing posted")
	d.Want(t, `SELECT stream_seq FROM ledger.status; TABLE ledger.warnings`, position...)
	d.run("settler replay --check", 0)
}

func TestAForcedChangeToAClosedMonthIsNamed(t *testing.T) {
	t.Parallel()
	d := deploy(t)
	d.importReadings([]events.Reading{minuteOn("a", 1, time.May, 3), minuteOn("a", 2, time.May, 3), minuteOn("a", 3, time.June, 3)})
	d.post("settler close --month 2026-05 --apply")
	d.post("settler close --month 2026-06 --apply")
	whole := d.Rows(t, ledgertest.Everything)
	for _, force := range []string{
		`UPDATE ledger.entry_rows SET amount_micros = 0 WHERE seq = 1`,
		`UPDATE ledger.entry_rows SET user_id = 'somebody else' WHERE seq = 1`,
		`UPDATE ledger.entry_rows SET amount_micros = amount_micros + 2 * seq - 3 WHERE seq < 3`,
		`DELETE FROM ledger.entry_rows WHERE seq = 2`,
		`UPDATE ledger.statement_rows SET amount_micros = 0 WHERE month = '2026-05-01'`,
		`UPDATE ledger.statement_members SET last_seq = 1 WHERE month = '2026-05-01'`,
	} {
		if _, err := d.Try(t.Context(), force); err == nil {
			t.Fatalf("the database allowed %s", force)
		}
		d.Tamper(t, force)
		d.run("settler replay --check", 1, "the statement for 2026-05 has changed", "!2026-06")
		d.run("settler report --statement 2026-05 --strict", 1, "The statement for 2026-05 has changed")
		d.run("settler replay", 0)
		d.Want(t, ledgertest.Everything, whole...)
	}

	archive := d.run("settler archive", 0)
	for _, edited := range []string{strings.Replace(archive, `"acme"`, `"globex"`, 1), archive[strings.Index(archive, "\n")+1:]} {
		fresh := deploy(t)
		fresh.write("edited.jsonl", edited)
		fresh.post("settler import edited.jsonl")
		fresh.run("settler replay --check", 1, "the statement for 2026-05 has changed")
		fresh.run("settler replay", 1, "the statement for 2026-05 has changed")
	}
}

func TestAnImportThatStoppedWarnsAndBlocksTheCloseUntilItIsFinished(t *testing.T) {
	t.Parallel()
	d := deploy(t)
	totals := d.writeQuarter()
	stream, err := d.js.Stream(t.Context(), events.StreamUsage)
	must(t, err)
	limit := func(messages int64) {
		cfg := stream.CachedInfo().Config
		cfg.MaxMsgs, cfg.Discard = messages, jetstream.DiscardNew
		_, err := d.js.UpdateStream(t.Context(), cfg)
		must(t, err)
	}
	limit(2000)
	d.run("settler import quarter.jsonl", 1, "the import is unfinished")
	limit(-1)
	d.awaitSettled()
	d.run("settler replay", 0, "differences mended: 0")
	d.run("settler report --month 2026-11", 0, "is unfinished")
	d.run("NATS_URL= settler report --month 2026-11", 0, "is unfinished")
	d.run("settler report --month 2026-09", 0, "!is unfinished")
	d.run("settler archive > part.jsonl", 0, "is unfinished")
	d.run("settler close --month 2026-11 --apply", 1, "is unfinished")

	// Another file brings the rest, so the first has nothing left to publish but that it has ended.
	d.post("tail -n +2 quarter.jsonl | settler import -", "the stream already had 1999")
	d.run("settler close --month 2026-11 --apply", 1, "is unfinished")
	d.post("settler import quarter.jsonl", "Nothing to import")
	d.post("settler close --month 2026-11 --apply")
	d.wantStatement("2026-11", totals["2026-11"])
	d.Want(t, `TABLE ledger.warnings`)
	d.run("settler replay --check", 0)
}

func TestAnArchiveThatWasCutShortIsNoticed(t *testing.T) {
	t.Parallel()
	old := deploy(t)
	old.importReadings([]events.Reading{minuteOn("a", 1, time.May, 3), minuteOn("b", 1, time.May, 4), minuteOn("c", 1, time.June, 3)})
	d := deploy(t)
	d.write("events.jsonl", old.run("settler archive", 0))
	d.run("head -n 2 events.jsonl | settler import -", 1, "cut short: it has 2 of its 3 events")
	d.run("head -c 1000 events.jsonl | settler import -", 1, "cut short", "line 2")
	d.run("(head -n 1 events.jsonl; cat events.jsonl) | settler import -", 1, "cut short")
	d.run(`sed 's/"archiveversion":2/"archiveversion":3/' events.jsonl | settler import -`, 1, "use a newer one")
	d.Want(t, `SELECT stream_seq FROM ledger.status`, "0")

	d.post("head -n 1 events.jsonl | settler import --partial -", "Imported 1 events", "lacks 2 of its events")
	d.run("settler close --month 2026-06 --apply", 1, "is unfinished")
	d.post("settler import events.jsonl", "Imported 2 events", "!warning")
	d.post("settler close --month 2026-05 --apply")
	d.post("sed 2d events.jsonl | settler import -", "lacks 1 of the events")

	lost := deploy(t)
	lost.post("head -n 1 " + d.dir + "/events.jsonl | settler import --partial -")
	lost.post("settler accept --import --reason 'The rest is gone'")
	lost.post("settler close --month 2026-05 --apply", "1 entry")
}

func TestReplayFindsNothingToMendInASoundLedgerThatIsInUse(t *testing.T) {
	t.Parallel()
	d := deploy(t)
	d.writeQuarter()
	d.post("settler import quarter.jsonl")
	var consumer sync.WaitGroup
	stop := make(chan struct{})
	consumer.Go(func() {
		for seq, tick := int64(0), time.Tick(2*time.Millisecond); ; seq++ {
			select {
			case <-stop:
				return
			case <-tick:
			}
			if _, err := d.js.Publish(t.Context(), "sandbox.usage.e2b.x", ledgertest.Body(ledgertest.Minute(fmt.Sprint("s", seq%11), seq/11+1))); err != nil {
				t.Error(err)
			}
		}
	})
	defer consumer.Wait()
	defer close(stop)
	for _, month := range []string{"2026-10", "2026-11"} {
		d.run("settler close --apply --month "+month, 0, "Closed")
		d.run("settler replay", 0, "differences mended: 0")
		d.run("settler replay --check", 0)
	}
	// A ledger that is only behind is sound too.
	d.settler.Signal(syscall.SIGTERM)
	d.settler.Wait()
	_, err := d.js.Publish(t.Context(), "sandbox.usage.e2b.x", ledgertest.Body(ledgertest.Minute("unsettled", 1)))
	must(t, err)
	d.run("settler close --month 2026-12", 0, "The ledger is behind")
	d.run("settler replay", 0, "differences mended: 0")
}
