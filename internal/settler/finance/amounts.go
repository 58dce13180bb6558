package finance

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"

	"github.com/shopspring/decimal"

	"github.com/sandmeter/sandmeter/internal/events"
)

var usdPattern = regexp.MustCompile(`^[-+]?(\d+\.?\d*|\.\d+)$`)

// ParseUSD reads dollars exactly. It refuses what it would have to round, and
// commas, which mean thousands to some and decimals to others.
func ParseUSD(text string) (events.Micros, error) {
	usd, err := decimal.Zero, strconv.ErrSyntax
	if text = strings.TrimSpace(text); usdPattern.MatchString(text) {
		usd, err = decimal.NewFromString(text)
	}
	micros := usd.Shift(6)
	switch {
	case err != nil:
		return 0, fmt.Errorf("--usd must be dollars as a plain number, such as -1.50 for a credit, got %q", text)
	case !micros.IsInteger():
		return 0, fmt.Errorf("--usd can have at most six decimals, got %s", text)
	case usd.Abs().GreaterThanOrEqual(decimal.New(1, 9)):
		return 0, fmt.Errorf("--usd must be less than a billion dollars, got %s", text)
	}
	return events.Micros(micros.IntPart()), nil
}

// Dollars writes an amount exactly, with its currency sign and no more decimals than it needs.
func Dollars(m events.Micros) string {
	digits, negative := strings.CutPrefix(m.USD(), "-")
	cents := len(digits) - 4
	text := "$" + digits[:cents] + strings.TrimRight(digits[cents:], "0")
	if negative {
		return "-" + text
	}
	return text
}

// Duration writes running time in its two largest units, and never a real one as zero.
func Duration(ms int64) string {
	switch {
	case ms < 0:
		return "-" + Duration(-ms)
	case ms < 60_000:
		return decimal.New(ms, -3).String() + "s"
	case ms < 3_600_000:
		return fmt.Sprintf("%dm %02ds", ms/60_000, ms/1000%60)
	}
	return fmt.Sprintf("%dh %02dm", ms/3_600_000, ms/60_000%60)
}

// count writes a number with its noun.
func count(n int64, one, many string) string {
	if n == 1 {
		return "1 " + one
	}
	return strconv.FormatInt(n, 10) + " " + many
}
