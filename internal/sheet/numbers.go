package sheet

import (
	"errors"
	"fmt"
	"regexp"
	"strings"

	"github.com/shopspring/decimal"
	"golang.org/x/text/unicode/norm"
)

// Notation is what a file shows of its decimal mark. It settles numbers such as
// 1,500, which is 1500 to some and 1.5 to others. The zero value takes a point.
type Notation struct {
	// point and comma mean that some number can only have that decimal mark.
	point, comma bool
	// semicolons part the cells, as they do where the comma is the decimal mark.
	semicolons bool
}

var (
	dollarSign = regexp.MustCompile(`(?i)^([-+( ]*)(?:us\$|usd|\$)|(?:us\$|usd|\$)([-) ]*)$`)
	// The digits and the exponent are bounded, since 1e999999999 would take gigabytes to add up.
	plainNumber = regexp.MustCompile(`^(\d{1,18}(\.\d{0,24})?|\.\d{1,24})([eE][-+]?0?[0-2]?\d)?$`)
	eitherWay   = regexp.MustCompile(`^[1-9]\d{0,2}[.,]\d{3}$`)
	thousands   = regexp.MustCompile(`^[1-9]\d{0,2}((,\d{3})+|(\.\d{3})+|( \d{3})+|(['’]\d{3})+)$`)
)

// Notation looks through the given columns.
func (t *Table) Notation(columns ...string) Notation {
	n := t.notation
	for _, row := range t.Rows {
		for _, column := range columns {
			if digits, _ := unsigned(t.Cell(row, column)); !eitherWay.MatchString(digits) {
				mark := decimalMark(digits)
				n.point, n.comma = n.point || mark == ".", n.comma || mark == ","
			}
		}
	}
	return n
}

// unsigned takes off the dollar sign and any of the ways to write a minus.
func unsigned(text string) (digits string, negative bool) {
	text = strings.NewReplacer("−", "-", "–", "-").Replace(norm.NFKC.String(text))
	text = strings.TrimSpace(dollarSign.ReplaceAllString(text, "$1$2"))
	for _, minus := range [][2]string{{"(", ")"}, {"-", ""}, {"", "-"}} {
		if len(text) > 1 && strings.HasPrefix(text, minus[0]) && strings.HasSuffix(text, minus[1]) {
			return strings.TrimSpace(text[len(minus[0]) : len(text)-len(minus[1])]), true
		}
	}
	return strings.TrimPrefix(text, "+"), false
}

// decimalMark is the last point or comma, unless there are several of it.
func decimalMark(digits string) string {
	i := strings.LastIndexAny(digits, ".,")
	if i < 0 || strings.Count(digits, digits[i:i+1]) > 1 {
		return ""
	}
	return digits[i : i+1]
}

// Dollars reads an amount exactly: -1.50, -$1.50, ($1.50), 1.50- and -1,50 USD are the same.
func (n Notation) Dollars(text string) (decimal.Decimal, error) {
	digits, negative := unsigned(text)
	mark := decimalMark(digits)
	if eitherWay.MatchString(digits) {
		switch {
		case n.comma && !n.point:
			mark = ","
		case n.point && !n.comma, n == Notation{} && mark == ".":
			mark = "."
		default:
			return decimal.Zero, fmt.Errorf("could have thousands or decimals; write %s or %s0", strings.Replace(digits, mark, "", 1), digits)
		}
	}
	whole, fraction := digits, ""
	if mark != "" {
		whole, fraction, _ = strings.Cut(digits, mark)
	}
	if thousands.MatchString(whole) {
		whole = strings.NewReplacer(",", "", ".", "", " ", "", "'", "", "’", "").Replace(whole)
	}
	if fraction != "" {
		whole += "." + fraction
	}
	if !plainNumber.MatchString(whole) {
		return decimal.Zero, errors.New("must be a number of dollars")
	}
	amount, err := decimal.NewFromString(whole)
	if negative {
		amount = amount.Neg()
	}
	return amount, err
}
