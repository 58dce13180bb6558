package ledger_test

import (
	"testing"
	"time"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/ledger"
	"github.com/sandmeter/sandmeter/internal/ledger/ledgertest"
	"github.com/sandmeter/sandmeter/internal/test/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m, testenv.CheckLeaks()) }

// book is a ledger, and a stream that exists only as a position.
type book struct {
	*ledger.Ledger
	ledgertest.DB
	t  testing.TB
	at ledger.Position
	// now is when the next message is stored.
	now time.Time
}

func open(t testing.TB, url string) *book {
	l, err := ledger.Open(t.Context(), url)
	check(t, err)
	t.Cleanup(l.Close)
	return &book{Ledger: l, DB: ledgertest.DB(url), t: t, now: ledgertest.Start}
}

func setup(t testing.TB) *book {
	b := open(t, testenv.Database(t))
	check(t, b.Migrate(t.Context()))
	return b
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// settle commits the batches in one transaction.
func (b *book) settle(batches ...[][]byte) {
	b.t.Helper()
	ctx := b.t.Context()
	tx, err := b.Begin(ctx, b.at)
	check(b.t, err)
	defer tx.Close(ctx)
	for _, bodies := range batches {
		var records []ledger.Record
		for _, body := range bodies {
			b.at = ledger.Position{Seq: b.at.Seq + 1, StoredNS: b.now.UnixNano()}
			r := ledger.Record{Position: b.at, Subject: "sandbox.usage.e2b.x", Body: body}
			r.Event, r.Problem = events.DecodeUsage(body)
			records = append(records, r)
		}
		_, err := tx.Add(ctx, records)
		check(b.t, err)
	}
	check(b.t, tx.Commit(ctx, b.at, b.now))
}

func bodies(readings ...events.Reading) (all [][]byte) {
	for _, r := range readings {
		all = append(all, ledgertest.Body(r))
	}
	return all
}
