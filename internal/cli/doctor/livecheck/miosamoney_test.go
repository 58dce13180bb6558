package livecheck

import (
	"testing"

	"github.com/sandmeter/sandmeter/internal/events"
)

func TestPriceIsFoundUnderAnyNesting(t *testing.T) {
	t.Parallel()
	for list, want := range map[string]events.Micros{
		`{"sizes":[{"id":"xs","usd_per_hour":0.04},{"id":"small","usd_per_hour":0.089262}]}`:                89262,
		`{"data":{"computers":{"small":{"usd_per_hour":9}},"sandboxes":{"small":{"usd_per_hour":"0.09"}}}}`: 90000,
		`[{"product":"computer","size":"small","usd_per_hour":9},{"size":"small","usd_per_hour":0.1}]`:      100000,
		`{"plans":[{"allowed_sizes":["small"]}],"small":{"usd_per_hour":null}}`:                             0,
		`<html>`: 0,
	} {
		if got, found := findPrice([]byte(list), "", "small", 0); got != want || found != (want != 0) {
			t.Errorf("%s gives %d, %t; want %d", list, got, found, want)
		}
	}
}
