package web

import (
	"fmt"
	"html/template"
	"strings"
	"time"

	"github.com/shopspring/decimal"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/ledger"
	"github.com/sandmeter/sandmeter/internal/settler/finance"
)

var formats = template.FuncMap{
	"money":      money,
	"wholeCents": wholeCents,
	"belowCent":  belowCent,
	"invoiced":   invoiced,
	"change":     change,
	"duration":   finance.Duration,
	"describe":   finance.Describe,
	"late":       finance.ForEarlierMonth,
	"isFor":      isFor,
	"percent":    percent,
	"provider":   strings.ToUpper,
	"series":     seriesClass,
	"month":      finance.MonthOf,
	"date":       func(t time.Time) string { return t.UTC().Format("2 Jan 2006") },
	"time":       func(t time.Time) string { return t.UTC().Format("2 Jan 2006, 15:04:05") },
}

// Amounts are shown exactly, so that what is on a page adds up. The digits below
// a cent are set apart: 1234.56789 dollars is "$1,234.56" and a quieter "7890".

func wholeCents(m events.Micros) string {
	digits, negative := strings.CutPrefix(m.USD(), "-")
	digits = digits[:len(digits)-4]
	for i := len(digits) - len("000.00"); i > 0; i -= 3 {
		digits = digits[:i] + "," + digits[i:]
	}
	if negative {
		return "−$" + digits
	}
	return "$" + digits
}

func belowCent(m events.Micros) string {
	if m%events.Cent == 0 {
		return ""
	}
	digits := m.USD()
	return digits[len(digits)-4:]
}

// money is an amount in one piece, with no more decimals than it needs.
func money(m events.Micros) string { return wholeCents(m) + strings.TrimRight(belowCent(m), "0") }

// invoiced rounds to cents as a report's first grouping does: halves away from zero.
func invoiced(m events.Micros) events.Micros {
	return events.Micros(decimal.NewFromInt(int64(m)).Round(-4).IntPart())
}

// change compares an amount with the month before's.
func change(now, before events.Micros) string {
	switch {
	case before == 0 && now != 0:
		return "new"
	case before <= 0 || now < 0:
		return "–"
	case now < before:
		return "−" + percent(before-now, before)
	}
	return "+" + percent(now-before, before)
}

func percent(part, whole events.Micros) string {
	if whole <= 0 || part < 0 {
		return "–"
	}
	share := 100 * float64(part) / float64(whole)
	if part > 0 && share < 0.1 {
		return "<0.1%"
	}
	return fmt.Sprintf("%.1f%%", share)
}

// isFor names the day that an adjustment is for, if it is for one, and else the month.
func isFor(p ledger.Entry) string {
	if day := finance.DayOf(p.Start); p.End.After(p.Start) && !p.End.After(day.End) {
		return day.Start.Format("2 January 2006")
	}
	return finance.MonthOf(p.Start).String()
}

// seriesClass names a provider's colour in the style sheet.
func seriesClass(provider string) string {
	if provider == events.MIOSA || provider == events.E2B {
		return provider
	}
	return "other"
}
