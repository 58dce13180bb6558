package settle_test

import (
	"bytes"
	"encoding/json"
	"errors"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"golang.org/x/text/encoding/unicode"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/ledger"
	"github.com/sandmeter/sandmeter/internal/ledger/ledgertest"
	"github.com/sandmeter/sandmeter/internal/settler/settle"
	"github.com/sandmeter/sandmeter/internal/streams"
	"github.com/sandmeter/sandmeter/internal/test/testenv"
)

func (r *rig) recreateStream() {
	r.nats.DeleteStream(r.js, events.StreamUsage)
	check(r.t, streams.Ensure(r.t.Context(), r.js, 1, streams.Usage()))
}

func (r *rig) archive(conn *settle.Conn) string {
	var out strings.Builder
	_, err := settle.Archive(r.t.Context(), conn.Ledger, &out)
	check(r.t, err)
	return out.String()
}

func (r *rig) wantImport(archive string, added, present int) {
	r.t.Helper()
	r.wantImported(archive, settle.Imported{Added: added, Present: present})
}

func (r *rig) wantImported(archive string, want settle.Imported) {
	r.t.Helper()
	got, err := settle.Import(r.t.Context(), r.cfg.NATS, strings.NewReader(archive), settle.ImportOptions{}, testenv.Logger(r.t))
	if err != nil || got.Added != want.Added || got.Present != want.Present || got.Rivals != want.Rivals {
		r.t.Fatalf("import gave %+v, %v; want %+v", got, err, want)
	}
}

func TestAnArchiveRebuildsTheLedgerWithoutTheOldNATS(t *testing.T) {
	r := setup(t)
	var spread bytes.Buffer
	check(t, json.Indent(&spread, ledgertest.Body(ledgertest.Minute("c", 1)), "", "\t"))
	r.publish(bytes.Replace(spread.Bytes(), []byte("{"), []byte(`{"bookedat":"2001-01-01T00:00:00Z","later":{"bookedat":"<é>"},`), 1))
	conn, whole := r.settled()
	archive := r.archive(conn)
	if !strings.HasPrefix(archive, `{"later":{"bookedat":"<é>"},"specversion"`) || strings.Count(archive, "\n") != 7 {
		t.Fatalf("want seven lines, unknown fields kept:\n%s", archive)
	}
	r.wantImport(archive, 0, 7)

	fresh := newRig(t, testenv.NATS(t), testenv.Database(t))
	check(t, fresh.js.DeleteStream(t.Context(), events.StreamUsage))
	fresh.wantImport(archive+archive, 7, 7)
	fresh.wantImport(archive, 0, 7)
	conn = fresh.connect()
	fresh.replay(conn)
	fresh.Want(t, ledgertest.Everything, whole...)
	if again := fresh.archive(conn); again != archive {
		t.Fatalf("the second archive differs:\n%s\n%s", archive, again)
	}
}

// The new stream gets reading 3 again, and a rival for reading 2, before the archive.
func TestReplayKeepsTheBookingsOfAnEarlierStream(t *testing.T) {
	r := setup(t)
	conn, whole := r.settled()
	archive := r.archive(conn)
	r.recreateStream()
	rival := ledgertest.Minute("a", 2)
	rival.Entries[0].AmountMicros = 1
	r.publish(ledgertest.Body(rival))
	r.meter("a", 1, 1)
	r.meter("a", 3, 3)
	r.meter("b", 1, 2)
	r.publish(ledgertest.AdjustmentBody(events.Adjustment{ID: "c1", UserID: "u1", AmountMicros: -5, Reason: "Sorry"}))
	check(t, conn.CatchUp(t.Context()))
	if found, err := conn.Replay(t.Context(), nil); !errors.Is(err, ledger.ErrEventsLost) || found.LostEvents != 1 {
		t.Fatalf("with only the rival in the stream: %+v, %v", found, err)
	}
	r.meter("a", 2, 2)
	r.replay(conn)
	r.Want(t, ledgertest.Everything, whole...)
	r.wantImported(archive, settle.Imported{Added: 6, Rivals: 1})
	r.replay(conn)
	r.Want(t, ledgertest.Everything, whole...)
	r.Want(t, `SELECT stream_seq FROM ledger.rejected_events ORDER BY stored_at`, "8", "1")
	r.wantDifferences(conn)
}

func TestCheckSeesImportedEventsBeforeTheSettlerDoes(t *testing.T) {
	r := setup(t)
	conn, _ := r.settled()
	archive := r.archive(conn)
	r.recreateStream()
	r.meter("c", 1, 1)
	check(t, conn.CatchUp(t.Context()))
	r.wantDifferences(conn, "adjustment c1 events: 1 no longer in the stream", "e2b:a events: 3 no longer in the stream", "e2b:b events: 2 no longer in the stream")
	r.wantImport(archive, 6, 0)
	r.meter("c", 2, 2)
	r.wantDifferences(conn)
}

func TestAnImportRestoresTheBookingOfAnEventThatWasSentAgain(t *testing.T) {
	r := setup(t)
	conn, _ := r.settled()
	old := r.archive(conn)
	var archive strings.Builder
	for line := range strings.Lines(old) {
		before, _, _ := strings.Cut(line, `"bookedat"`)
		archive.WriteString(before + `"bookedat":"2025-12-01T00:00:00.000001Z"}` + "\n")
	}
	r.wantImport(archive.String(), 6, 0)
	check(t, conn.CatchUp(t.Context()))
	r.Want(t, `SELECT month, sum(amount_micros) FROM ledger.invoice_lines GROUP BY 1`, "2025-12-01|9070")
	r.Want(t, `SELECT count(*) FROM ledger.entries WHERE booked_at = '2025-12-01T00:00:00.000001Z'`, "6")
	r.wantDifferences(conn)
	r.wantImport(old, 0, 6)
}

func TestAnImportRestoresTheTimeOfAnAdjustmentThatWasPostedAgain(t *testing.T) {
	r := setup(t)
	credit := events.Adjustment{ID: "c1", UserID: "u1", AmountMicros: -5, Reason: "Sorry"}
	r.publish(ledgertest.AdjustmentBody(credit))
	conn := r.connect()
	check(t, conn.CatchUp(t.Context()))
	first, err := events.Marshal(events.NewAdjustmentEvent(credit, time.Date(2025, 11, 20, 0, 0, 0, 0, time.UTC)))
	check(t, err)
	archive := strings.TrimSuffix(string(first), "}") + `,"archiveversion":2,"archiveevents":1,"archiveend":true,"bookedat":"2025-11-20T00:00:00.000001Z"}` + "\n"
	r.wantImport(archive, 1, 0)
	check(t, conn.CatchUp(t.Context()))
	r.Want(t, `SELECT day, amount_micros FROM ledger.daily_totals`, "2025-11-20|-5")
	r.Want(t, `SELECT count(*) FROM ledger.entries WHERE period_end = '2025-11-20T00:00:00Z'`, "1")
	if again := r.archive(conn); again != archive {
		t.Fatalf("the archive is now %s, want %s", again, archive)
	}
	r.wantDifferences(conn)
}

func TestNoMonthClosesInTheMidstOfAnImport(t *testing.T) {
	r := setup(t)
	r.wantImport(`{"bookedat":"2025-11-20T00:00:00Z",`+string(ledgertest.Body(ledgertest.Minute("a", 1)))[1:], 1, 0)
	// CatchUp stops at the last message, before it could know that no more follow.
	check(t, r.connect().CatchUp(t.Context()))
	r.Want(t, `SELECT stream_seq, settled_through FROM ledger.status`, "1|-")
	r.start()
	r.await(`SELECT settled_through > '2025-12-01T00:00:00Z' FROM ledger.status`, "t")
}

func TestAnImportRefusesTheClosesOfAnotherLedger(t *testing.T) {
	r := setup(t)
	closeOf := func(id, month string) string {
		body, err := events.Marshal(events.NewCloseEvent(events.Close{
			ID: id, Month: month, ClosedAt: ledgertest.Start, Author: "maria", Digest: strings.Repeat("0", 64), Part: 1, Parts: 1,
		}))
		check(t, err)
		return string(body) + "\n"
	}
	may, june, july := closeOf("ours1", "2025-05"), closeOf("ours2", "2025-06"), closeOf("ours3", "2025-07")
	reading := string(ledgertest.Body(ledgertest.Minute("a", 1))) + "\n"
	r.wantImport(may+june, 2, 0)
	for _, foreign := range []string{closeOf("theirs", "2025-06"), closeOf("theirs", "2025-07"), may + closeOf("theirs", "2025-06")} {
		_, err := settle.Import(t.Context(), r.cfg.NATS, strings.NewReader(reading+foreign), settle.ImportOptions{}, testenv.Logger(t))
		if !errors.Is(err, settle.ErrOtherCloses) {
			t.Errorf("%s: got %v", foreign, err)
		}
	}
	// An older archive of the same ledger imports, and so does a newer one.
	r.wantImport(reading+may, 1, 1)
	r.wantImport(may+june+july, 1, 2)
}

func TestArchivesAsPeopleSaveThem(t *testing.T) {
	r := setup(t)
	conn, _ := r.settled()
	clean := r.archive(conn)
	utf16, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(strings.ReplaceAll(clean, "\n", "\r\n"))
	check(t, err)
	for name, archive := range map[string]string{
		"byte-order mark":   "\ufeff" + clean,
		"CRLF":              strings.ReplaceAll(clean, "\n", "\r\n"),
		"CR":                strings.ReplaceAll(clean, "\n", "\r"),
		"blank lines":       "\n \t\n" + strings.ReplaceAll(clean, "\n", " \n\n"),
		"no final newline":  strings.TrimSpace(clean),
		"UTF-16":            utf16,
		"prices as numbers": strings.ReplaceAll(clean, `"0.1089"`, `0.1089`),
		"capitals":          strings.ReplaceAll(clean, `"e2b"`, `"E2B"`),
	} {
		t.Log(name)
		r.recreateStream()
		r.wantImport(archive, 6, 0)
		r.wantImport(clean, 0, 6)
	}
}

func TestImportNamesEveryBadLineAndAddsNothing(t *testing.T) {
	r := setup(t)
	good := string(ledgertest.Body(ledgertest.Minute("a", 1)))
	booked := func(value string) string { return `{"bookedat":` + value + `,` + good[1:] }
	archive := strings.Join([]string{good, "", good[:40], booked(`12`), booked(`"9000-01-01T00:00:00Z"`), good}, "\r\n")
	_, err := settle.Import(t.Context(), r.cfg.NATS, strings.NewReader(archive), settle.ImportOptions{}, testenv.Logger(t))
	for _, want := range []string{"line 3: the event cannot be read as JSON", "line 4: bookedat must be", "line 5: bookedat is in the future"} {
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
	r.wantImport(good, 1, 0)
	r.wantImport(good, 0, 1)
}

func TestAnImportWhoseEventsFillTheirMessagesIsStillMarked(t *testing.T) {
	t.Parallel()
	const maxPayload, headerRoom = 4096, 80
	r := newRig(t, testenv.NATS(t, testenv.Tune(func(o *server.Options) { o.MaxPayload = maxPayload })), testenv.Database(t))
	var archive strings.Builder
	for seq := range int64(2) {
		body := string(ledgertest.Body(ledgertest.Minute("a", seq+1)))
		padding := strings.Repeat("x", maxPayload-headerRoom-len(body)-len(`"note":"",`))
		archive.WriteString(`{"bookedat":"2025-12-01T00:00:00.000001Z","note":"` + padding + `",` + body[1:] + "\n")
	}
	r.wantImport(archive.String(), 2, 0)
	check(t, r.connect().CatchUp(t.Context()))
	r.Want(t, `SELECT stream_seq FROM ledger.status; SELECT count(*) FROM ledger.entries; TABLE ledger.warnings`, "4", "2")
}

func TestAnImportSaysWhichMonthsAnEarlierCopyMovesAnEntryBetween(t *testing.T) {
	r := setup(t)
	bookedOn := func(day string) string {
		return `{"bookedat":"` + day + `T00:00:00Z",` + string(ledgertest.Body(ledgertest.Minute("a", 1)))[1:]
	}
	r.wantImport(bookedOn("2026-02-01"), 1, 0)
	got, err := settle.Import(t.Context(), r.cfg.NATS, strings.NewReader(bookedOn("2025-12-01")), settle.ImportOptions{}, testenv.Logger(t))
	want := []settle.MonthChange{{Month: "2025-12", Entries: 1, Amount: 1815}, {Month: "2026-02", Entries: -1, Amount: -1815}}
	if err != nil || !slices.Equal(got.Months, want) {
		t.Fatalf("got %+v, %v; want %+v", got.Months, err, want)
	}
}
