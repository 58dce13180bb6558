package finance

import (
	"maps"
	"testing"
	"time"

	"github.com/shopspring/decimal"
	"pgregory.net/rapid"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/ledger"
	"github.com/sandmeter/sandmeter/internal/meter"
)

var day1 = time.Date(2026, 11, 1, 0, 0, 0, 0, time.UTC)

func days(first, last int) Period {
	return Period{day1.AddDate(0, 0, first-1), day1.AddDate(0, 0, last)}
}

// ratesFrom gives a one-vCPU sandbox these dollars an hour from these hours after day1.
func ratesFrom(prices map[int]string) meter.Rates {
	var list []meter.Rate
	for hour, usd := range prices {
		list = append(list, meter.Rate{Provider: events.MIOSA, From: day1.Add(time.Duration(hour) * time.Hour), VCPUHourUSD: decimal.RequireFromString(usd)})
	}
	rates, _ := meter.NewRates(list) // A map has no repeats.
	return rates
}

func flat(usd string) meter.Rates { return ratesFrom(map[int]string{0: usd}) }

// account is one sandbox's entries, metered at $1 an hour, and its repricing so far.
type account struct {
	entries  []ledger.Entry
	posted   map[string]events.Micros
	holder   map[string]string
	reported events.Micros
}

// step is a reading that begins some hours after day1.
type step struct {
	hour    int
	kind    events.Kind
	session string
	// amount is in whole dollars, which for running time are also hours.
	amount int
}

func newAccount(steps ...step) *account {
	a := &account{posted: map[string]events.Micros{}, holder: map[string]string{}}
	for i, s := range steps {
		start := day1.Add(time.Duration(s.hour) * time.Hour)
		e := ledger.Entry{
			Provider: events.MIOSA, SandboxID: "box", Seq: int64(i + 1), Kind: s.kind, UserID: "ada", SessionID: s.session,
			Start: start, End: start, Amount: events.Micros(s.amount) * 1e6, VCPUs: 1, USDPerHour: decimal.NewFromInt(1),
		}
		if metered(s.kind) {
			e.RunningMS, e.End = int64(s.amount)*3_600_000, start.Add(time.Duration(max(s.amount, -s.amount))*time.Hour)
		}
		a.entries = append(a.entries, e)
	}
	return a
}

// reprice posts a repricing and counts its adjustments.
func (a *account) reprice(rates meter.Rates, period Period) (adjustments int) {
	for _, c := range repriceSandbox(a.entries, a.reported, rates, period, func(key string) events.Micros { return a.posted[key] }) {
		if c.target != c.posted {
			adjustments++
		}
		a.posted[c.key], a.holder[c.key] = c.target, c.first.SessionID
	}
	return adjustments
}

func (a *account) totals() map[string]events.Micros {
	totals := map[string]events.Micros{}
	for _, e := range a.entries {
		totals[e.SessionID] += e.Amount
	}
	for key, amount := range a.posted {
		totals[a.holder[key]] += amount
	}
	return totals
}

func TestRepricingGivesWhatTheRatesWouldHaveCharged(t *testing.T) {
	t.Parallel()
	const compute, idle, correction, trueUp = events.KindCompute, events.KindIdle, events.KindCorrection, events.KindTrueUp
	type run struct {
		rates  meter.Rates
		period Period
	}
	type totals = map[string]events.Micros
	all := days(1, 2)
	lifted := []step{{0, compute, "a", 10}, {10, trueUp, "a", 5}}
	liftedNextDay := []step{{0, compute, "a", 10}, {24, compute, "a", 10}, {34, trueUp, "a", 5}}
	foundLate := []step{{0, compute, "a", 10}, {11, trueUp, "a", 5}, {11, compute, "a", 20}, {10, correction, "a", 1}, {10, trueUp, "a", -1}}
	for name, c := range map[string]struct {
		steps []step
		runs  []run
		want  totals
	}{
		"each holder and idle time": {
			[]step{{0, compute, "a", 2}, {2, compute, "b", 1}, {3, idle, "", 4}}, []run{{flat("1.5"), all}}, totals{"a": 3e6, "b": 1.5e6, "": 6e6}},
		"time that was taken back": {
			[]step{{0, compute, "a", 4}, {3, correction, "a", -1}}, []run{{flat("2"), all}}, totals{"a": 6e6}},
		"a rate that begins inside a reading": {
			[]step{{0, compute, "a", 4}}, []run{{ratesFrom(map[int]string{0: "1", 3: "3"}), all}}, totals{"a": 6e6}},
		"only the days asked for": {
			[]step{{0, compute, "a", 1}, {24, compute, "a", 1}}, []run{{flat("2"), days(2, 2)}}, totals{"a": 3e6}},
		"overlapping ranges": {
			[]step{{0, compute, "a", 1}, {24, compute, "a", 1}, {48, compute, "a", 1}},
			[]run{{flat("2"), days(1, 2)}, {flat("4"), days(2, 3)}}, totals{"a": 10e6}},
		"a rise beyond the true-up":        {lifted, []run{{flat("2"), all}}, totals{"a": 20e6}},
		"a rise within the true-up":        {lifted, []run{{flat("1.2"), all}}, totals{"a": 15e6}},
		"a fall below the provider's word": {lifted, []run{{flat("0.5"), all}}, totals{"a": 15e6}},
		"time after the true-up": {
			append(lifted, step{10, compute, "a", 10}), []run{{flat("0.5"), all}}, totals{"a": 20e6}},
		"a true-up outside the range": {liftedNextDay, []run{{flat("2"), days(1, 1)}}, totals{"a": 30e6}},
		"a true-up used once over two ranges": {
			liftedNextDay, []run{{flat("1.5"), days(1, 1)}, {flat("1.5"), days(2, 2)}}, totals{"a": 30e6}},
		"a true-up paid by the last holder": {
			[]step{{0, compute, "a", 10}, {10, compute, "b", 2}, {12, trueUp, "b", 6}}, []run{{flat("1.5"), all}}, totals{"a": 15e6, "b": 3e6}},
		"a true-up that late time used up": {
			append(lifted, step{10, correction, "a", 5}, step{10, trueUp, "a", -5}), []run{{flat("2"), all}}, totals{"a": 30e6}},
		"a rate that begins after the true-up": {
			append(lifted, step{12, compute, "a", 10}), []run{{ratesFrom(map[int]string{0: "1", 12: "2"}), all}}, totals{"a": 35e6}},
		"the same, and then a later day": {
			append(lifted, step{12, compute, "a", 10}, step{24, compute, "a", 1}),
			[]run{{ratesFrom(map[int]string{0: "1", 12: "2"}), days(1, 1)}, {ratesFrom(map[int]string{0: "1", 12: "2"}), days(2, 2)}}, totals{"a": 37e6}},
		"a fall, with late time under the true-up": {foundLate, []run{{flat("0.5"), all}}, totals{"a": 25e6}},
		"a rise, with late time under the true-up": {foundLate, []run{{flat("1.2"), all}}, totals{"a": 39e6}},
		"a fall, with late time that used a true-up up": {
			[]step{{0, compute, "a", 2}, {10, trueUp, "a", 3}, {2, correction, "a", 8}, {2, trueUp, "a", -3}}, []run{{flat("0.25"), all}}, totals{"a": 5e6}},
	} {
		a := newAccount(c.steps...)
		for _, r := range c.runs {
			a.reprice(r.rates, r.period)
		}
		if got := a.totals(); !maps.Equal(got, c.want) {
			t.Errorf("%s: got %v, want %v", name, got, c.want)
		}
	}
}

// The morning was metered at a wrong rate and trued up, and the afternoon at the right one.
func TestRateThatWasPutRightInMidDay(t *testing.T) {
	t.Parallel()
	a := newAccount(step{0, events.KindCompute, "a", 10}, step{10, events.KindTrueUp, "a", 10}, step{10, events.KindCompute, "a", 10}, step{24, events.KindCompute, "a", 1})
	a.entries[2].USDPerHour, a.entries[2].Amount = decimal.NewFromInt(2), 20e6
	a.reprice(flat("2"), days(1, 1))
	if got := a.totals()["a"]; got != 41e6 {
		t.Errorf("got %d, want no change from $41", got)
	}
	a.reprice(flat("5"), days(2, 2))
	if got := a.totals()["a"]; got != 45e6 {
		t.Errorf("after repricing the next day from another file: got %d, want $45", got)
	}
}

func TestSandboxWhoseSizeChangedInMidDay(t *testing.T) {
	t.Parallel()
	for large, want := range map[int]events.Micros{0: 55_100_000, 2: 55_400_000} {
		a := newAccount(step{0, events.KindCompute, "a", 10}, step{10, events.KindTrueUp, "a", 5}, step{10, events.KindCompute, "a", 10})
		a.entries[large].VCPUs, a.entries[large].USDPerHour, a.entries[large].Amount = 4, decimal.NewFromInt(4), 40e6
		a.reprice(flat("1.01"), days(1, 1))
		if got, again := a.totals()["a"], a.reprice(flat("7"), days(2, 2)); got != want || again != 0 {
			t.Errorf("got %d, want %d; then another day's repricing posted %d adjustments", got, want, again)
		}
	}
}

func TestAFallStopsAtTheProvidersFigureWithOrWithoutATrueUp(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		steps          []step
		reported, want events.Micros
	}{
		"at the figure by itself":    {[]step{{0, events.KindCompute, "a", 10}}, 10e6, 10e6},
		"at the figure by a true-up": {[]step{{0, events.KindCompute, "a", 9}, {9, events.KindTrueUp, "a", 1}}, 10e6, 10e6},
		"above the figure":           {[]step{{0, events.KindCompute, "a", 10}}, 7e6, 7e6},
		"far above the figure":       {[]step{{0, events.KindCompute, "a", 10}}, 2e6, 5e6},
		"within a cent below it":     {[]step{{0, events.KindCompute, "a", 10}}, 10e6 + 9000, 10e6},
		"no figure":                  {[]step{{0, events.KindCompute, "a", 10}}, 0, 5e6},
	} {
		a := newAccount(c.steps...)
		a.reported = c.reported
		if a.reprice(flat("0.5"), days(1, 1)); a.totals()["a"] != c.want {
			t.Errorf("%s: got %v, want %d", name, a.totals(), c.want)
		}
	}
}

func TestSharedTrueUpIsGivenBackToAllWhoPaidIt(t *testing.T) {
	t.Parallel()
	a := newAccount(step{0, events.KindCompute, "a", 4}, step{0, events.KindCompute, "b", 4}, step{8, events.KindTrueUp, "a", 3}, step{8, events.KindTrueUp, "b", 3})
	a.entries[3].Seq = a.entries[2].Seq
	a.reprice(flat("1.25"), days(1, 1))
	if got, want := a.totals(), (map[string]events.Micros{"a": 7e6, "b": 7e6}); !maps.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestRepricingDependsOnlyOnTheLastRatesForEachDay(t *testing.T) {
	t.Parallel()
	kinds := []events.Kind{events.KindCompute, events.KindCompute, events.KindCorrection, events.KindTrueUp}
	rapid.Check(t, func(t *rapid.T) {
		steps := rapid.SliceOfN(rapid.Custom(func(t *rapid.T) step {
			s := step{rapid.IntRange(0, 71).Draw(t, "hour"), rapid.SampledFrom(kinds).Draw(t, "kind"), rapid.SampledFrom([]string{"", "a", "b"}).Draw(t, "session"), 1}
			if s.kind != events.KindCompute && rapid.Bool().Draw(t, "negative") {
				s.amount = -1
			}
			return s
		}), 1, 12).Draw(t, "steps")
		usd := rapid.Map(rapid.Int64Range(0, 30_000_000), func(n int64) string { return decimal.New(n, -7).String() })
		price := rapid.Custom(func(t *rapid.T) meter.Rates {
			prices := rapid.MapOfN(rapid.IntRange(1, 71), usd, 0, 2).Draw(t, "later prices")
			prices[0] = usd.Draw(t, "first price")
			return ratesFrom(prices)
		})
		wandering, direct := newAccount(steps...), newAccount(steps...)
		// The meter rounds running totals, so an entry can be a micro off its own time at the rate.
		for i := range steps {
			wandering.entries[i].Amount += events.Micros(rapid.IntRange(-1, 1).Draw(t, "rounding"))
			direct.entries[i].Amount = wandering.entries[i].Amount
		}
		direct.reported = events.Micros(rapid.IntRange(0, 8).Draw(t, "the provider's figure")) * 1e6
		wandering.reported = direct.reported
		original := direct.totals()
		if n := direct.reprice(flat("1"), days(1, 3)); n != 0 {
			t.Fatalf("unchanged rates posted %d adjustments", n)
		}
		for range rapid.IntRange(0, 3).Draw(t, "detours") {
			first := rapid.IntRange(1, 3).Draw(t, "first")
			wandering.reprice(price.Draw(t, "detour"), days(first, rapid.IntRange(first, 3).Draw(t, "last")))
		}
		final := price.Draw(t, "final")
		for _, day := range rapid.Permutation([]int{1, 2, 3}).Draw(t, "order") {
			wandering.reprice(final, days(day, day))
		}
		direct.reprice(final, days(1, 3))
		unposted := func(_ string, amount events.Micros) bool { return amount == 0 }
		maps.DeleteFunc(wandering.posted, unposted)
		maps.DeleteFunc(direct.posted, unposted)
		if !maps.Equal(wandering.posted, direct.posted) {
			t.Fatalf("day by day gave %v, and all at once %v", wandering.totals(), direct.totals())
		}
		if n := wandering.reprice(final, days(1, 3)); n != 0 {
			t.Fatalf("the same rates again posted %d adjustments", n)
		}
		if wandering.reprice(flat("1"), days(1, 3)); !maps.Equal(wandering.totals(), original) {
			t.Fatalf("the original rates gave %v, want %v", wandering.totals(), original)
		}
	})
}

func TestCellKeysNeverChange(t *testing.T) {
	t.Parallel()
	e := newAccount(step{5, events.KindCompute, "a", 1}).entries[0]
	e.Labels, e.Start = events.Labels{"org": "acme"}, e.Start.In(time.FixedZone("", -10*3600))
	if got, want := cellKey(e), "reprice-cd5231715de1799cb47a6bf28c80a525"; got != want {
		t.Errorf("got %s, want %s; ledgers hold IDs made from the old key", got, want)
	}
}
