package finance

import (
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/shopspring/decimal"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/sheet"
)

// ParseUSD reads the value of --usd exactly. It refuses commas, which mean
// thousands to some and decimals to others, and exponents, which nobody types.
func ParseUSD(text string) (events.Micros, error) {
	amount, err := parseAmount(sheet.Notation{}, text)
	if strings.ContainsAny(text, ",eE") {
		err = errors.New("must be dollars as a plain number, such as -1.50 for a credit")
	}
	if err != nil {
		return 0, fmt.Errorf("--usd %w, got %q", err, text)
	}
	return amount, nil
}

// parseAmount refuses what it would have to round.
func parseAmount(notation sheet.Notation, text string) (events.Micros, error) {
	usd, err := notation.Dollars(text)
	micros := usd.Shift(6)
	switch {
	case err != nil:
		return 0, err
	case !micros.IsInteger():
		return 0, errors.New("can have at most six decimals")
	case usd.Abs().GreaterThanOrEqual(decimal.New(1, 9)):
		return 0, errors.New("must be less than a billion dollars")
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
