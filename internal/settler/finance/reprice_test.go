package finance_test

import (
	"errors"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/shopspring/decimal"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/ledger"
	"github.com/sandmeter/sandmeter/internal/ledger/ledgertest"
	"github.com/sandmeter/sandmeter/internal/meter"
	"github.com/sandmeter/sandmeter/internal/meter/metertest"
	"github.com/sandmeter/sandmeter/internal/settler/finance"
	"github.com/sandmeter/sandmeter/internal/settler/finance/financetest"
)

// hourly prices the test sandboxes, which have two vCPUs, at so many dollars an hour.
func hourly(t *testing.T, from time.Time, prices map[string]string) meter.Rates {
	t.Helper()
	var list []meter.Rate
	for provider, usd := range prices {
		list = append(list, meter.Rate{Provider: provider, From: from, VCPUHourUSD: decimal.RequireFromString(usd).Div(decimal.NewFromInt(2))})
	}
	rates, err := meter.NewRates(list)
	must(t, err)
	return rates
}

func dearer(t *testing.T) finance.Repricing {
	return finance.Repricing{Period: november, Rates: hourly(t, november.Start, map[string]string{"e2b": "0.2", "miosa": "0.1"})}
}

var published = finance.Repricing{Period: november, Rates: metertest.Rates()}

// November's total by usage at those rates: 14.5 hours on E2B and 30 on MIOSA, less a credit.
const (
	dearerTotal    = 2_900_000 + 3_000_000 - 250_000
	publishedTotal = 2_401_200 + 2_677_860 + 57_380 - 250_000
)

func tryPlan(t *testing.T, o *financetest.Office, r finance.Repricing) (plan *finance.Plan, err error) {
	t.Helper()
	stream := openStream(t, o)
	err = o.Ledger.Read(t.Context(), func(snapshot *ledger.Snapshot) error {
		plan, err = r.Plan(t.Context(), snapshot, stream)
		return err
	})
	return plan, err
}

func plan(t *testing.T, o *financetest.Office, r finance.Repricing) *finance.Plan {
	t.Helper()
	plan, err := tryPlan(t, o, r)
	must(t, err)
	return plan
}

func apply(t *testing.T, o *financetest.Office, p *finance.Plan) int {
	t.Helper()
	must(t, p.Apply(t.Context(), openStream(t, o)))
	return p.Len()
}

func adjustments(t *testing.T, p *finance.Plan) (all []events.Adjustment) {
	t.Helper()
	must(t, p.Each(func(a events.Adjustment) error { all = append(all, a); return nil }))
	return all
}

func wantNovember(t *testing.T, o *financetest.Office, want events.Micros) {
	t.Helper()
	o.Settle()
	if _, sum := write(t, o, finance.Report{Period: november, Basis: ledger.BasisUsage}, "user"); sum.Amount != want {
		t.Errorf("November's usage costs %d, want %d", sum.Amount, want)
	}
}

func TestRepricingNamesItsSessionAndPeriodAndLeavesTheMonthAlone(t *testing.T) {
	t.Parallel()
	o := financetest.November(t)
	apply(t, o, plan(t, o, dearer(t)))
	wantNovember(t, o, dearerTotal)
	if _, sum := write(t, o, finance.Report{Period: november}, "user"); sum.Amount != 5_052_040 {
		t.Errorf("November as booked moved to %d", sum.Amount)
	}
	text, _ := write(t, o, finance.Report{Period: november, Basis: ledger.BasisUsage, Format: finance.FormatFOCUS}, "user")
	got := map[string]bool{}
	for _, r := range records(t, text) {
		if strings.HasPrefix(r["x_AdjustmentId"], "reprice-") {
			got[strings.Join([]string{r["BillingAccountId"], r["x_SessionId"], r["ResourceId"], r["Tags"], r["ChargePeriodStart"][:10], r["ChargeCategory"], r["ChargeClass"], r["BilledCost"]}, " ")] = true
		}
	}
	for _, want := range []string{
		`ada a1 e-ada {"org":"acme"} 2026-11-03 Adjustment Correction 0.172000`,
		`ada  e-ada {"org":"acme"} 2026-11-03 Adjustment Correction 0.017200`,
		`ada a1 m-ada {"org":"acme"} 2026-11-03 Adjustment Correction 0.107380`,
		`ada a1 m-ada {"org":"acme"} 2026-11-03 Adjustment Correction -0.057380`,
		`bo b1 e-bo {"org":"globex"} 2026-11-30 Adjustment Correction 0.309600`,
		`cy c1 m-cy {"org":"acme"} 2026-11-10 Adjustment Correction 0.214760`,
	} {
		if !got[want] || len(got) != 6 {
			t.Errorf("want %s among six, got %v", want, got)
		}
	}
}

func TestRepricingThereAndBackPostsEachChangeOnce(t *testing.T) {
	t.Parallel()
	for name, settling := range map[string]bool{"settler running": true, "settler stopped": false} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			o := financetest.November(t)
			if n := apply(t, o, plan(t, o, published)); n != 0 {
				t.Errorf("unchanged rates posted %d adjustments", n)
			}
			for i, r := range []finance.Repricing{dearer(t), published, dearer(t)} {
				if first, again := apply(t, o, plan(t, o, r)), plan(t, o, r); first != 6 || again.Len() != 0 {
					t.Errorf("run %d posted %d, and then planned %v", i+1, first, adjustments(t, again))
				}
				if settling {
					wantNovember(t, o, []events.Micros{dearerTotal, publishedTotal}[i%2])
				}
			}
			wantNovember(t, o, dearerTotal)
		})
	}
}

func TestInterruptedAndParallelRepricingsPostEachAdjustmentOnce(t *testing.T) {
	t.Parallel()
	o := financetest.November(t)
	whole := plan(t, o, dearer(t))
	for _, a := range adjustments(t, whole)[:4] {
		o.Adjust(a, "2026-12-02 00:00")
	}
	rest := plan(t, o, dearer(t))
	if rest.Len() != 2 {
		t.Errorf("after four of six, the plan is %v", adjustments(t, rest))
	}
	var all sync.WaitGroup
	var winners atomic.Int64
	for _, p := range []*finance.Plan{whole, rest, whole, rest} {
		stream := openStream(t, o)
		all.Go(func() {
			if err := p.Apply(t.Context(), stream); err == nil {
				winners.Add(1)
			} else if !errors.Is(err, finance.ErrOvertaken) {
				t.Error(err)
			}
		})
	}
	all.Wait()
	if got := winners.Load(); got != 1 {
		t.Errorf("%d plans were posted, want 1", got)
	}
	wantNovember(t, o, dearerTotal)
}

func TestRacingRepricingsAtOtherRatesDoNotAddUp(t *testing.T) {
	t.Parallel()
	o := financetest.November(t)
	loser := plan(t, o, finance.Repricing{Period: november, Rates: hourly(t, november.Start, map[string]string{"e2b": "9", "miosa": "9"})})
	apply(t, o, plan(t, o, dearer(t)))
	if err := loser.Apply(t.Context(), openStream(t, o)); !errors.Is(err, finance.ErrOvertaken) {
		t.Errorf("got %v", err)
	}
	wantNovember(t, o, dearerTotal)
}

func TestRepricingRemembersItselfWhenTheStreamIsRecreated(t *testing.T) {
	t.Parallel()
	o := financetest.November(t)
	apply(t, o, plan(t, o, dearer(t)))
	o.Settle()
	old := o.Messages()
	o.RecreateStream()
	if n := apply(t, o, plan(t, o, dearer(t))); n != 0 {
		t.Errorf("the same rates posted %d adjustments", n)
	}
	// The new stream grows past the ledger's position in the old one.
	for o.Messages() <= old {
		for _, r := range []finance.Repricing{published, dearer(t)} {
			if n := apply(t, o, plan(t, o, r)); n != 6 {
				t.Fatalf("other rates posted %d adjustments, want 6", n)
			}
		}
	}
	err := o.Ledger.Read(t.Context(), func(snapshot *ledger.Snapshot) error {
		backlog, err := openStream(t, o).Backlog(t.Context(), snapshot.State)
		if backlog != (finance.Backlog{Events: int64(o.Messages()), Foreign: true}) {
			t.Errorf("the backlog is %+v, want all %d of another stream", backlog, o.Messages())
		}
		return err
	})
	must(t, err)
}

func TestRepricingWaitsForALedgerThatLacksWhatWasRepriced(t *testing.T) {
	t.Parallel()
	o := financetest.November(t)
	o.Meter(financetest.Use{Provider: "e2b", Sandbox: "e-ada", User: "ada", Session: "a1", Org: "acme", From: "2026-11-03 01:00", Time: time.Hour})
	// As after a restore from backup: the stream has a repricing of an hour that the ledger has yet to settle.
	ahead := adjustments(t, plan(t, o, dearer(t)))
	ahead[0].AmountMicros += 34_400
	for _, a := range ahead {
		o.Adjust(a, "2026-12-02 00:00")
	}
	if _, err := tryPlan(t, o, dearer(t)); !errors.Is(err, finance.ErrBehind) {
		t.Errorf("got %v", err)
	}
	wantNovember(t, o, dearerTotal+200_000)
	if p := plan(t, o, dearer(t)); p.Len() != 0 {
		t.Errorf("once caught up, the plan is %v", adjustments(t, p))
	}
}

func TestRatesThatDoNotCoverTheUsageAreRefused(t *testing.T) {
	t.Parallel()
	o := financetest.November(t)
	r := finance.Repricing{Period: november, Rates: hourly(t, o.At("2026-11-05 00:00"), map[string]string{"miosa": "0.1"})}
	_, err := tryPlan(t, o, r)
	for _, want := range []string{"no e2b rate for usage on 2026-11-03,", "no miosa rate for usage on 2026-11-03 (its first is from 2026-11-05"} {
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %s", err, want)
		}
	}
	r.Provider, r.Period.Start = "miosa", o.At("2026-11-05 00:00")
	if p := plan(t, o, r); p.Len() != 1 || p.Net() != 214_760 {
		t.Errorf("narrowed, the plan is %v", adjustments(t, p))
	}
}

func TestRepricingDoesNotRefundAReadingThatGaveNoSize(t *testing.T) {
	t.Parallel()
	o := financetest.New(t)
	r := ledgertest.Minute("a", 1)
	r.MemoryMB, r.From, r.To = 0, november.Start, november.Start.Add(time.Minute)
	_, err := o.JS.Publish(t.Context(), events.UsageSubject(r.Provider, r.SandboxID), ledgertest.Body(r))
	must(t, err)
	o.Settle()
	p := plan(t, o, finance.Repricing{Period: finance.DayOf(r.From), Rates: metertest.Rates()})
	if p.Len() != 0 || !strings.Contains(strings.Join(p.Warnings(), ""), "1 entry") {
		t.Errorf("the plan is %v, and warns %q", adjustments(t, p), p.Warnings())
	}
}
