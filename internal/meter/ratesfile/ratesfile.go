// Package ratesfile reads dated prices from JSON, CSV or XLSX, for RATES_FILE and for repricing.
package ratesfile

import (
	"cmp"
	"errors"
	"fmt"
	"path/filepath"
	"strings"
	"time"

	"github.com/shopspring/decimal"

	"github.com/sandmeter/sandmeter/internal/meter"
	"github.com/sandmeter/sandmeter/internal/sheet"
)

// Load reads a rates file. A provider that is not among those given is taken for a misspelling.
//
// Whether the file covers the providers
// and days that a caller needs is for that caller to ask, with [meter.Rates.At].
func Load(path string, providers []string) (meter.Rates, error) {
	content, err := sheet.ReadFile(path)
	if err != nil {
		return meter.Rates{}, fmt.Errorf("read rates file: %w", err)
	}
	var list []meter.Rate
	text, textErr := sheet.Text(content)
	if strings.EqualFold(filepath.Ext(path), ".json") || strings.IndexAny(strings.TrimSpace(text), "[{") == 0 {
		list, err = parseJSON(text, providers)
		err = cmp.Or(textErr, err)
	} else {
		list, err = parseSheet(content, providers)
	}
	var rates meter.Rates
	if err == nil {
		rates, err = meter.NewRates(list)
	}
	if err != nil {
		return meter.Rates{}, fmt.Errorf("rates file %s: %w", path, err)
	}
	return rates, nil
}

// entryReader reads a rate from its fields, whichever kind of file they came from.
type entryReader struct {
	providers []string
	number    func(string) (decimal.Decimal, error)
}

// read lists everything that is wrong with the entry.
func (r entryReader) read(field func(name string) string) (rate meter.Rate, problems []string) {
	take := func(name string, parse func(string) error) {
		if value := field(name); value == "" {
			problems = append(problems, name+" is missing")
		} else if err := parse(value); err != nil {
			problems = append(problems, fmt.Sprintf("%s is %q, but %v", name, value, err))
		}
	}
	take("provider", func(s string) (err error) { rate.Provider, err = r.provider(s); return err })
	take("from", func(s string) (err error) { rate.From, err = parseStart(s); return err })
	take("vcpu_hour_usd", func(s string) (err error) { rate.VCPUHourUSD, err = r.price(s); return err })
	take("gib_hour_usd", func(s string) (err error) { rate.GiBHourUSD, err = r.price(s); return err })
	return rate, problems
}

func (r entryReader) provider(s string) (string, error) {
	for _, name := range r.providers {
		if strings.EqualFold(s, name) {
			return name, nil
		}
	}
	return "", fmt.Errorf("must be %s", strings.Join(r.providers, " or "))
}

func (r entryReader) price(s string) (decimal.Decimal, error) {
	price, err := r.number(s)
	if price.IsNegative() {
		err = errors.New("a price cannot be negative")
	}
	return price, err
}

func parseStart(s string) (time.Time, error) {
	date, err := sheet.ParseDate(s)
	if errors.Is(err, sheet.ErrNoDate) {
		err = errors.New("must be a UTC day such as 2026-01-31, or a time with its zone such as 2026-01-31T09:00:00Z")
	}
	// Readings are cut on whole milliseconds.
	return date.Start.Truncate(time.Millisecond), err
}
