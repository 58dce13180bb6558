package events

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"
)

// Micros is an amount in millionths of a US dollar.
type Micros int64

// Cent is one US cent.
const Cent Micros = 10_000

// USD gives the exact amount in dollars, with six decimals and no currency sign.
func (m Micros) USD() string {
	sign, whole, part := "", int64(m)/1e6, int64(m)%1e6
	if m < 0 {
		sign, whole, part = "-", -whole, -part
	}
	return fmt.Sprintf("%s%d.%06d", sign, whole, part)
}

var plainUSD = regexp.MustCompile(`^\$?(\d{1,9})(?:\.(\d{1,6}))?$`)

// ParseUSD reads a limit or a budget in dollars, such as 25 or 0.50, exactly.
func ParseUSD(text string) (Micros, error) {
	parts := plainUSD.FindStringSubmatch(strings.TrimSpace(text))
	if parts == nil {
		return 0, fmt.Errorf("%q is not an amount of dollars such as 25 or 0.50, under a billion and with at most six decimals", text)
	}
	micros, err := strconv.ParseInt(parts[1]+(parts[2] + "000000")[:6], 10, 64)
	return Micros(micros), err
}
