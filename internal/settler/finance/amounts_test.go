package finance

import (
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/sandmeter/sandmeter/internal/events"
)

func TestDollarsAreReadExactlyOrRefused(t *testing.T) {
	t.Parallel()
	for text, want := range map[string]events.Micros{
		"-1.50": -1_500_000, "+2": 2_000_000, "0.000001": 1, "-.5": -500_000, "3.": 3_000_000,
		"1.1000000": 1_100_000, "999999999.999999": 999_999_999_999_999,
	} {
		if got, err := ParseUSD(text); err != nil || got != want {
			t.Errorf("%q: got %d, %v; want %d", text, got, err, want)
		}
	}
	for _, text := range []string{"", "-", "0.0000001", "-1.5000001", "1,50", "1,500.00", "1e3", "NaN", "--1", "1000000000", "--reason"} {
		if got, err := ParseUSD(text); err == nil {
			t.Errorf("%q was read as %d", text, got)
		}
	}
}

func TestSmallAmountsAndTimesAreNotShownAsZero(t *testing.T) {
	t.Parallel()
	for want, got := range map[string]string{
		"$0.000001": Dollars(1), "-$1.50": Dollars(-1_500_000), "$0.00": Dollars(0), "$100.00": Dollars(100_000_000),
		"0.001s": Duration(1), "-1m 01s": Duration(-61_000), "100h 01m": Duration(360_060_000),
	} {
		if got != want {
			t.Errorf("got %s, want %s", got, want)
		}
	}
}

func TestTotalFailsRatherThanWrapsAround(t *testing.T) {
	t.Parallel()
	for _, amount := range []events.Micros{events.MaxQuantity, -events.MaxQuantity} {
		sum := Summary{Amount: 8 * amount}
		if fits, wraps := sum.add(0, amount, 0), sum.add(0, amount, 0); fits != nil || !errors.Is(wraps, errOverflow) {
			t.Errorf("nine times %d gave %v, and ten times %v", amount, fits, wraps)
		}
	}
}

func TestPeriodsAreWholeUTCDays(t *testing.T) {
	t.Parallel()
	// It is still 31 December in UTC.
	now := time.Date(2027, 1, 1, 9, 0, 0, 0, time.FixedZone("Kiritimati", 14*3600))
	for _, c := range []struct{ month, from, to, start, end, name string }{
		{"", "", "", "2026-12-01", "2027-01-01", "December 2026"},
		{"2028-02", "", "", "2028-02-01", "2028-03-01", "February 2028"},
		{"", "2026-11-30", "2026-11-30", "2026-11-30", "2026-12-01", "2026-11-30"},
		{"", "2026-11-03", "2026-12-31", "2026-11-03", "2027-01-01", "2026-11-03 to 2026-12-31"},
		{"", "2026-11-03", "", "2026-11-03", "9999-12-31", "the days from 2026-11-03"},
		{"", "", "2026-11-03", "0001-01-01", "2026-11-04", "the days up to 2026-11-03"},
	} {
		p, err := ParsePeriod(c.month, c.from, c.to, now)
		if err != nil || p.Start.Format(time.RFC3339) != c.start+"T00:00:00Z" || p.End.Format(time.RFC3339) != c.end+"T00:00:00Z" || p.String() != c.name {
			t.Errorf("%v: got %s, from %v to %v, %v", c, p, p.Start, p.End, err)
		}
	}
	for _, c := range []struct{ month, from, to, flag string }{
		{"2026-13", "", "", "--month"},
		{"2026-12", "2026-12-01", "", "not both"},
		{"", "01/02/2026", "", "--from"},
		{"", "", "2026-02-30", "--to"},
		{"", "2026-12-02", "2026-12-01", "is after"},
	} {
		if _, err := ParsePeriod(c.month, c.from, c.to, now); err == nil || !strings.Contains(err.Error(), c.flag) {
			t.Errorf("%v: got %v", c, err)
		}
	}
}
