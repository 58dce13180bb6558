package finance_test

import (
	"errors"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/ledger"
	"github.com/sandmeter/sandmeter/internal/settler/finance"
	"github.com/sandmeter/sandmeter/internal/settler/finance/financetest"
)

func openStream(t *testing.T, o *financetest.Office) *finance.Stream {
	t.Helper()
	stream, err := finance.OpenStream(t.Context(), o.JS)
	must(t, err)
	return stream
}

var credit = events.Adjustment{ID: "ticket-1", UserID: "ada", AmountMicros: -1_500_000, Reason: "Outage"}

func TestAdjustmentIsPostedOnceWhereverItIsRemembered(t *testing.T) {
	t.Parallel()
	o := financetest.New(t)
	dated := credit
	dated.ID, dated.Labels, dated.From, dated.To = "ticket-2", events.Labels{"org": "acme"}, november.Start, november.End
	for _, a := range []events.Adjustment{credit, dated} {
		if got, err := finance.Adjust(t.Context(), o.Ledger, openStream(t, o), a); err != nil || !got.Posted[0] {
			t.Fatalf("first time: %+v, %v", got, err)
		}
	}
	again := func(where string, messages int) {
		for _, a := range []events.Adjustment{credit, dated} {
			if got, err := finance.Adjust(t.Context(), o.Ledger, openStream(t, o), a); err != nil || got.Posted[0] {
				t.Errorf("%s: %s again: %+v, %v", where, a.ID, got, err)
			}
			for field, change := range map[string]func(*events.Adjustment){
				"amount": func(a *events.Adjustment) { a.AmountMicros-- },
				"user":   func(a *events.Adjustment) { a.UserID = "bo" },
				"reason": func(a *events.Adjustment) { a.Reason = "Goodwill" },
				"labels": func(a *events.Adjustment) { a.Labels = events.Labels{"org": "globex"} },
				"period": func(a *events.Adjustment) { a.From, a.To = december.Start, december.End },
			} {
				other := a
				change(&other)
				if _, err := finance.Adjust(t.Context(), o.Ledger, openStream(t, o), other); !errors.Is(err, finance.ErrIDTaken) {
					t.Errorf("%s: %s with another %s: got %v", where, a.ID, field, err)
				}
			}
		}
		if got := o.Messages(); got != messages {
			t.Errorf("%s: the stream has %d messages, want %d", where, got, messages)
		}
	}
	stream, err := o.JS.Stream(t.Context(), events.StreamUsage)
	must(t, err)
	if first, err := stream.GetMsg(t.Context(), 1); err != nil || first.Header.Get("Nats-Msg-Id") != "" {
		t.Fatalf("the guard must not be deduplication, which forgets: %v, %v", first, err)
	}
	again("only in the stream", 2)
	o.Settle()
	again("in both", 2)
	o.RecreateStream()
	again("only in the ledger", 0)
}

func TestParallelAdjustmentsUnderOneIDPostOne(t *testing.T) {
	t.Parallel()
	o := financetest.New(t)
	// A message that the ledger rejects does not use the ID up.
	o.Garble(events.AdjustmentSubject(credit.ID))
	var posts atomic.Int64
	var all sync.WaitGroup
	for range 8 {
		stream := openStream(t, o)
		all.Go(func() {
			got, err := finance.Adjust(t.Context(), o.Ledger, stream, credit)
			if err != nil {
				t.Error(err)
			} else if got.Posted[0] {
				posts.Add(1)
			}
		})
	}
	all.Wait()
	o.Settle()
	_, sum := write(t, o, finance.Report{Period: finance.Period{End: time.Now().Add(time.Hour)}, Basis: ledger.BasisBooked}, "user")
	if posts.Load() != 1 || o.Messages() != 2 || sum.Amount != credit.AmountMicros {
		t.Errorf("%d posted, the stream has %d messages, and the ledger %d micros", posts.Load(), o.Messages(), sum.Amount)
	}
}
