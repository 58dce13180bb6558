package httpcall

import (
	"encoding/json"
	"errors"
	"math"
	"strings"
	"time"

	"github.com/shopspring/decimal"
)

// Decode reads JSON into v, leaving out any value of an unexpected type, and
// reports whether it was JSON. Callers check that what they need is there.
func Decode(data []byte, v any) bool {
	err := json.Unmarshal(data, v)
	_, wrongType := errors.AsType[*json.UnmarshalTypeError](err)
	return err == nil || wrongType
}

// Number is an exact quantity, given as a JSON number or string. One that is
// missing, null, negative or unreadable is absent, which is not zero.
type Number struct {
	value   decimal.Decimal
	present bool
}

// UnmarshalJSON never fails.
func (n *Number) UnmarshalJSON(data []byte) error {
	*n = parseNumber(strings.Trim(string(data), `"`))
	return nil
}

func parseNumber(text string) Number {
	// Arithmetic on 1e999999999 would take all our memory.
	const maxDigits = 40
	if text == "" || text == "null" || len(text) > maxDigits {
		return Number{}
	}
	value, err := decimal.NewFromString(text)
	if err != nil || value.IsNegative() || value.Exponent() > maxDigits || value.Exponent() < -maxDigits {
		return Number{}
	}
	return Number{value, true}
}

// Times gives n × unit, rounded, and whether n is present and the product fits.
func (n Number) Times(unit int64) (int64, bool) {
	if !n.present {
		return 0, false
	}
	product := n.value.Mul(decimal.NewFromInt(unit)).Round(0).BigInt()
	if !product.IsInt64() {
		return 0, false
	}
	return product.Int64(), true
}

// Int gives a count, or 0 if it is absent.
func (n Number) Int() int {
	count, _ := n.Times(1)
	return int(min(count, math.MaxInt32))
}

// Duration gives n units, or nil if it is absent.
func (n Number) Duration(unit time.Duration) *time.Duration {
	if nanos, ok := n.Times(int64(unit)); ok {
		return new(time.Duration(nanos))
	}
	return nil
}

// Delay gives n units as a time to wait: 0 if it is absent, and an hour at most.
func (n Number) Delay(unit time.Duration) time.Duration {
	nanos, _ := n.Times(int64(unit))
	return min(time.Duration(nanos), maxDelay)
}

// Time is an ISO 8601 time, in UTC if it names no zone. Anything else is zero.
type Time struct{ time.Time }

// UnmarshalJSON never fails.
func (t *Time) UnmarshalJSON(data []byte) error {
	text := strings.Replace(strings.Trim(string(data), `"`), " ", "T", 1)
	for _, layout := range []string{time.RFC3339, "2006-01-02T15:04:05Z0700", "2006-01-02T15:04:05"} {
		if parsed, err := time.Parse(layout, text); err == nil {
			t.Time = parsed.UTC()
			break
		}
	}
	return nil
}
