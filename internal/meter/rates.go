package meter

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/shopspring/decimal"

	"github.com/sandmeter/sandmeter/internal/events"
)

// Micros is an amount in millionths of a US dollar.
type Micros = events.Micros

// Rate is a provider's prices from one moment until its next rate.
type Rate struct {
	Provider    string
	From        time.Time
	VCPUHourUSD decimal.Decimal
	GiBHourUSD  decimal.Decimal
}

// gibPerMB is 1/1024, which a decimal holds exactly.
var gibPerMB = decimal.RequireFromString("0.0009765625")

// PerHour is the exact price in dollars of running a sandbox of this size for an hour.
func (r Rate) PerHour(vcpus, memoryMB int) decimal.Decimal {
	cpu := r.VCPUHourUSD.Mul(decimal.NewFromInt(int64(vcpus)))
	return cpu.Add(r.GiBHourUSD.Mul(decimal.NewFromInt(int64(memoryMB))).Mul(gibPerMB))
}

// Rates is a table of dated rates, oldest first.
type Rates struct{ list []Rate }

// NewRates checks a list of rates. Its error names every entry at fault, counting from 1.
func NewRates(list []Rate) (Rates, error) {
	var faults []error
	for i, r := range list {
		name := fmt.Sprintf("entry %d (%s from %s)", i+1, r.Provider, r.From.UTC().Format(time.DateOnly))
		if r.VCPUHourUSD.IsNegative() || r.GiBHourUSD.IsNegative() {
			faults = append(faults, fmt.Errorf("%s has a negative price", name))
		}
		if j := slices.IndexFunc(list[:i], func(o Rate) bool { return o.Provider == r.Provider && o.From.Equal(r.From) }); j >= 0 {
			faults = append(faults, fmt.Errorf("%s overlaps entry %d: both start at the same time", name, j+1))
		}
	}
	sorted := slices.SortedFunc(slices.Values(list), func(a, b Rate) int {
		return cmp.Or(a.From.Compare(b.From), cmp.Compare(a.Provider, b.Provider))
	})
	return Rates{sorted}, errors.Join(faults...)
}

// Providers names those that have a rate, in order.
func (rs Rates) Providers() (names []string) {
	for _, r := range rs.list {
		names = append(names, r.Provider)
	}
	slices.Sort(names)
	return slices.Compact(names)
}

// At gives the provider's rate at t. If none had begun by then, it gives the
// earliest there is, and false.
func (rs Rates) At(provider string, t time.Time) (rate Rate, inForce bool) {
	for _, r := range rs.list {
		if r.Provider == provider && (rate.Provider == "" || !r.From.After(t)) {
			rate, inForce = r, !r.From.After(t)
		}
	}
	return rate, inForce
}

// NextChange gives the start of the provider's first rate after t, if there is one.
func (rs Rates) NextChange(provider string, t time.Time) (time.Time, bool) {
	for _, r := range rs.list {
		if r.Provider == provider && r.From.After(t) {
			return r.From, true
		}
	}
	return time.Time{}, false
}

// Accrued is an exact cost before rounding, in dollars-per-hour times
// milliseconds. That unit needs no division, so sums of it lose nothing.
type Accrued struct{ decimal.Decimal }

var accruedPerMicro = decimal.RequireFromString("3.6")

// Plus adds signed running time at a rate.
func (a Accrued) Plus(usdPerHour decimal.Decimal, ms int64) Accrued {
	return Accrued{a.Add(usdPerHour.Mul(decimal.NewFromInt(ms)))}
}

// Micros rounds to the nearest micro, halves away from zero.
func (a Accrued) Micros() Micros { return Micros(a.DivRound(accruedPerMicro, 0).IntPart()) }
