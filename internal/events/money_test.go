package events_test

import (
	"testing"

	"github.com/sandmeter/sandmeter/internal/events"
)

func TestDollarsOfALimitAreReadExactlyOrRefused(t *testing.T) {
	for text, want := range map[string]events.Micros{"0": 0, "25": 25_000_000, "$0.50": 500_000, "0.000001": 1, "010.1": 10_100_000} {
		if got, err := events.ParseUSD(text); got != want || err != nil {
			t.Errorf("%q is %d, %v; want %d", text, got, err, want)
		}
	}
	for _, text := range []string{"", "-1", "1,000", "1e3", "0.0000001", "1000000000", "ten"} {
		if got, err := events.ParseUSD(text); err == nil {
			t.Errorf("%q was taken as %d", text, got)
		}
	}
}
