package web

import (
	"math"
	"slices"
	"testing"
	"time"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/ledger"
	"github.com/sandmeter/sandmeter/internal/settler/finance"
)

func TestBarsStackAwayFromZeroAndLeaveAdjustmentsOut(t *testing.T) {
	t.Parallel()
	first := time.Date(2027, 2, 1, 0, 0, 0, 0, time.UTC)
	c := newChart(finance.MonthOf(first), []ledger.DaySpend{
		{Day: first, Spend: ledger.Spend{Amount: -500e6, Adjustments: -500e6}},
		{Day: first, Provider: "e2b", Spend: ledger.Spend{Amount: 1e6}},
		{Day: first, Provider: "miosa", Spend: ledger.Spend{Amount: 2e6}},
		{Day: first.AddDate(0, 0, 27), Provider: "e2b", Spend: ledger.Spend{Amount: -1e6}},
	})
	label := func(y float64) string {
		if i := slices.IndexFunc(c.Ticks, func(k tick) bool { return math.Abs(k.Y-y) < 0.01 }); i >= 0 {
			return c.Ticks[i].Label
		}
		return "no tick"
	}
	var got []string
	for _, d := range c.Days {
		for _, b := range d.Bars {
			got = append(got, b.Provider+" "+label(b.Y+b.Height)+" to "+label(b.Y))
		}
	}
	if want := []string{"e2b $0 to $1", "miosa $1 to $3", "e2b −$1 to $0"}; !slices.Equal(got, want) || len(c.Days) != 28 {
		t.Errorf("got %q over %d days, want %q over 28", got, len(c.Days), want)
	}
}

func TestMoneyIsExact(t *testing.T) {
	t.Parallel()
	for m, want := range map[events.Micros]string{
		0: "$0.00", 1: "$0.000001", -4_900: "−$0.0049", 14_999: "$0.014999", 1_999_995_000: "$1,999.995", -1_234_567_890_000: "−$1,234,567.89", 123e6: "$123.00",
	} {
		if got := money(m); got != want {
			t.Errorf("%d micros: got %s, want %s", m, got, want)
		}
	}
}
