package web

import (
	"fmt"
	"html/template"
	"net/url"
	"strconv"
	"strings"
	"time"

	"github.com/shopspring/decimal"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/settler/finance"
)

var formats = template.FuncMap{
	"money":    money,
	"duration": finance.Duration,
	"describe": finance.Describe,
	"late":     finance.ForEarlierMonth,
	"percent":  percent,
	"provider": providerName,
	"series":   seriesClass,
	"time":     func(t time.Time) string { return t.UTC().Format("2 Jan 2006, 15:04:05") },
}

// money rounds to cents, but shows an amount below a cent in full, so that a real charge never reads as zero.
func money(m events.Micros) string {
	if -events.Cent < m && m < events.Cent {
		return strings.Replace(finance.Dollars(m), "-", "−", 1)
	}
	digits := decimal.New(int64(m), -6).Abs().StringFixed(2)
	for i := len(digits) - len("000.00"); i > 0; i -= 3 {
		digits = digits[:i] + "," + digits[i:]
	}
	if m < 0 {
		return "−$" + digits
	}
	return "$" + digits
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

func providerName(provider string) string { return strings.ToUpper(provider) }

// seriesClass names a provider's colour in the style sheet.
func seriesClass(provider string) string {
	if provider == events.MIOSA || provider == events.E2B {
		return provider
	}
	return "other"
}

// Link is a relative address within the month. Its parameters come as name, value, name, value.
func (q query) Link(path string, parameters ...string) string {
	values := url.Values{"month": {q.Month.Start.Format(finance.MonthLayout)}}
	for i := 0; i+1 < len(parameters); i += 2 {
		if parameters[i+1] != "" {
			values.Set(parameters[i], parameters[i+1])
		}
	}
	return path + "?" + values.Encode()
}

// MonthLink is this page, some months on.
func (v view[T]) MonthLink(months int) string {
	other := query{Month: finance.MonthOf(v.Month.Start.AddDate(0, months, 0))}
	return other.Link(v.Path, "user", v.User, "session", v.Session)
}

// PageLink is this list, some pages on.
func (v view[T]) PageLink(pages int) string {
	return v.Link(v.Path, "user", v.User, "session", v.Session, "page", strconv.Itoa(v.Page+pages))
}
