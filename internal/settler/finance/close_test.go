package finance_test

import (
	"bytes"
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/ledger"
	"github.com/sandmeter/sandmeter/internal/ledger/ledgertest"
	"github.com/sandmeter/sandmeter/internal/settler/finance"
	"github.com/sandmeter/sandmeter/internal/settler/finance/financetest"
	"github.com/sandmeter/sandmeter/internal/settler/settle"
	"github.com/sandmeter/sandmeter/internal/streams"
	"github.com/sandmeter/sandmeter/internal/test/testenv"
)

var closeSeeds = flag.Int("close-seeds", 2, "how many seeds the test of closing takes")

// history is a random year of a ledger, beside what the rules say that each statement must take.
type history struct {
	*financetest.Office
	t   *testing.T
	rng *rand.Rand
	db  ledgertest.DB

	// posted is every micro-dollar that has been published.
	posted events.Micros
	hours  int
	// next is the month to close, and places where each entry has been put by a close: "opening" or its month.
	next   time.Time
	places map[string]string
	// statements is what the closed months looked like when the last was closed.
	statements []string
	rates      *finance.Repricing
}

const showStatements = `SELECT s::text FROM ledger.statements s UNION ALL SELECT l::text FROM ledger.statement_lines l ORDER BY 1`

var historyBegins = time.Date(2026, 1, 1, 0, 0, 0, 0, time.UTC)

func TestEveryMicroDollarIsInOnePlaceAndNoStatementMoves(t *testing.T) {
	t.Parallel()
	for seed := range *closeSeeds {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			t.Parallel()
			o := financetest.New(t)
			h := &history{Office: o, t: t, rng: rand.New(rand.NewPCG(uint64(seed), 14)), db: ledgertest.DB(o.OwnerURL), next: historyBegins.AddDate(0, 2, 0)}
			steps := []func(){h.meter, h.meter, h.meter, h.meter, h.trueUp, h.credit, h.reprice, h.importCredit, h.importEarlierCopy}
			for range 4 {
				for range 10 {
					steps[h.rng.IntN(len(steps))]()
					if h.rng.IntN(2) == 0 {
						h.Settle()
						h.db.Want(t, showStatements, h.statements...)
					}
				}
				h.closeMonth()
			}
			h.importEarlierCopy()
			h.importCredit()
			h.Settle()
			h.check(h.db)
			h.replay(o)
			h.check(h.db)
			h.moveToNewServers()
		})
	}
}

// someHour is one that no reading has used, in any of the first eight months.
func (h *history) someHour() time.Time {
	h.hours++
	return historyBegins.AddDate(0, h.rng.IntN(8), 0).Add(time.Duration(h.hours) * time.Hour)
}

// use is booked up to two months late, and now and then early, as by a clock that is ahead.
func (h *history) use() financetest.Use {
	const layout = "2006-01-02 15:04"
	n, from := h.rng.IntN(3), h.someHour()
	return financetest.Use{
		Provider: events.MIOSA, Sandbox: fmt.Sprint("m", n), User: fmt.Sprint("u", n), Session: "s", Org: "acme",
		From: from.Format(layout), Booked: from.AddDate(0, 0, h.rng.IntN(75)-15).Format(layout),
	}
}

func (h *history) meter() {
	u := h.use()
	u.Time = time.Duration(1+h.rng.IntN(60)) * time.Minute
	h.posted += h.Meter(u)
}

func (h *history) trueUp() {
	u := h.use()
	u.TrueUp = events.Micros(1 + h.rng.IntN(50_000))
	h.posted += h.Meter(u)
}

func (h *history) newCredit() events.Adjustment {
	day := finance.DayOf(h.someHour())
	a := events.Adjustment{ID: fmt.Sprint("CN/", h.hours), UserID: "u1", AmountMicros: -events.Micros(1 + h.rng.IntN(90_000)), Reason: "Sorry", Author: "maria"}
	if h.posted += a.AmountMicros; h.rng.IntN(3) > 0 {
		a.From, a.To = day.Start, day.End
	}
	return a
}

func (h *history) credit() {
	_, err := finance.Adjust(h.t.Context(), h.Ledger, openStream(h.t, h.Office), h.newCredit(), h.newCredit())
	must(h.t, err)
}

func (h *history) reprice() {
	prices := map[string]string{events.MIOSA: fmt.Sprintf("0.%02d", 2+2*h.rng.IntN(9))}
	h.rates = &finance.Repricing{Period: finance.Period{Start: historyBegins, End: historyBegins.AddDate(0, 8, 0)}, Rates: hourly(h.t, historyBegins, prices)}
	h.repriceAgain()
}

func (h *history) repriceAgain() {
	h.Settle()
	p := plan(h.t, h.Office, *h.rates)
	apply(h.t, h.Office, p)
	h.posted += p.Net()
}

func (h *history) importLines(o *financetest.Office, lines string) {
	_, err := settle.Import(h.t.Context(), streams.Config{URL: o.NATS.URL()}, strings.NewReader(lines), settle.ImportOptions{}, testenv.Logger(h.t))
	must(h.t, err)
}

func withBooking(body string, at time.Time) string {
	return fmt.Sprintf(`%s,"bookedat":%q}`, strings.TrimSuffix(body, "}"), at.Format(time.RFC3339))
}

func (h *history) importCredit() {
	at := h.someHour()
	body, err := events.Marshal(events.NewAdjustmentEvent(h.newCredit(), at))
	must(h.t, err)
	h.importLines(h.Office, withBooking(string(body), at))
}

// importEarlierCopy moves the booking of a settled event of any kind, if the new one is earlier.
func (h *history) importEarlierCopy() {
	h.Settle()
	if bodies := h.db.Rows(h.t, `SELECT convert_from(body, 'UTF8') FROM ledger.settled_events ORDER BY name, seq`); bodies != nil {
		h.importLines(h.Office, withBooking(bodies[h.rng.IntN(len(bodies))], h.someHour()))
	}
}

type placedEntry struct {
	Key, Place   string
	Booked, From time.Time
}

func (h *history) entries(db ledgertest.DB) []placedEntry {
	conn, err := pgx.Connect(h.t.Context(), string(db))
	must(h.t, err)
	defer func() { must(h.t, conn.Close(h.t.Context())) }()
	rows, _ := conn.Query(h.t.Context(), `
		SELECT concat_ws(' ', sandbox_id, seq, line, adjustment_id), concat(to_char(statement, 'YYYY-MM'), CASE WHEN in_opening THEN 'opening' END),
		       booked_at, period_start FROM ledger.entries`)
	all, err := pgx.CollectRows(rows, pgx.RowToStructByPos[placedEntry])
	must(h.t, err)
	return all
}

func (h *history) closeMonth() {
	if h.rates != nil {
		h.repriceAgain() // for any true-up that has come since
	}
	h.Settle()
	month, first := finance.MonthOf(h.next), h.places == nil
	if first {
		h.places = map[string]string{}
	}
	for _, e := range h.entries(h.db) {
		switch {
		case h.places[e.Key] != "":
		case first && e.Booked.Before(month.Start):
			h.places[e.Key] = "opening"
		case e.Booked.Before(month.End) || e.From.Before(month.End):
			h.places[e.Key] = month.Start.Format(finance.MonthLayout)
		}
	}
	h.db.Want(h.t, showStatements, h.statements...)
	_, err := finance.Close(h.t.Context(), h.Ledger, openStream(h.t, h.Office), month, "maria")
	must(h.t, err)
	h.Settle()
	after := h.db.Rows(h.t, showStatements)
	if slices.ContainsFunc(h.statements, func(row string) bool { return !slices.Contains(after, row) }) {
		h.t.Fatalf("closing %s changed\n%s\nto\n%s", month, h.statements, after)
	}
	h.next, h.statements = month.End, after
	h.check(h.db)
}

func (h *history) check(db ledgertest.DB) {
	h.t.Helper()
	got := map[string]string{}
	for _, e := range h.entries(db) {
		if e.Place != "" {
			got[e.Key] = e.Place
		}
	}
	if !maps.Equal(got, h.places) {
		h.t.Fatalf("entries are placed as\n%v\nwant\n%v", got, h.places)
	}
	db.Want(h.t, showStatements, h.statements...)
	for _, closed := range []string{"statements", "statement_lines"} {
		db.Want(h.t, `SELECT sum(amount_micros) FROM (SELECT amount_micros FROM ledger.entries WHERE in_opening
			UNION ALL SELECT amount_micros FROM ledger.`+closed+` UNION ALL SELECT amount_micros FROM ledger.open_entries) everywhere`, fmt.Sprint(int64(h.posted)))
	}
	h.checkDrafts(db)
}

// checkDrafts wants each open entry in the draft of exactly one month. Only a credit that names no period is for the present one.
func (h *history) checkDrafts(db ledgertest.DB) {
	l, err := ledger.Open(h.t.Context(), string(db))
	must(h.t, err)
	defer l.Close()
	var entries int64
	var amount events.Micros
	must(h.t, l.Read(h.t.Context(), func(snapshot *ledger.Snapshot) error {
		for month := h.next; month.Before(time.Now()); month = month.AddDate(0, 1, 0) {
			draft, err := snapshot.Contents(h.t.Context(), month)
			if err != nil {
				return err
			}
			entries, amount = entries+draft.Entries, amount+draft.Amount
		}
		return nil
	}))
	db.Want(h.t, `SELECT count(*), coalesce(sum(amount_micros), 0) FROM ledger.open_entries`, fmt.Sprintf("%d|%d", entries, amount))
}

func (h *history) replay(o *financetest.Office) {
	conn, err := settle.Connect(h.t.Context(), settle.Config{NATS: streams.Config{URL: o.NATS.URL()}, DatabaseURL: o.OwnerURL}, streams.RoleSettler, testenv.Logger(h.t))
	must(h.t, err)
	defer conn.Close()
	if found, err := conn.Replay(h.t.Context(), nil); err != nil || found.Total > 0 || found.Changed != nil {
		h.t.Fatalf("the replay found %+v, %v", found, err)
	}
}

// moveToNewServers imports the archive shuffled and in two parts, so that a close can come before its members.
func (h *history) moveToNewServers() {
	l, err := ledger.Open(h.t.Context(), h.OwnerURL)
	must(h.t, err)
	defer l.Close()
	var archive bytes.Buffer
	_, err = settle.Archive(h.t.Context(), l, &archive)
	must(h.t, err)
	lines := slices.Collect(strings.Lines(archive.String()))
	rest := lines[1:]
	h.rng.Shuffle(len(rest), func(i, j int) { rest[i], rest[j] = rest[j], rest[i] })
	fresh := financetest.New(h.t)
	for _, part := range [][]string{rest[:len(rest)/2], lines} {
		h.importLines(fresh, strings.Join(part, ""))
		fresh.Settle()
	}
	h.check(ledgertest.DB(fresh.OwnerURL))
	h.replay(fresh)
}
