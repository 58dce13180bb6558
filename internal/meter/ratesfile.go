package meter

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/shopspring/decimal"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

const ratesExample = `[{"provider":"e2b","from":"2026-01-01","vcpu_hour_usd":"0.0504","gib_hour_usd":"0.0162"}]`

// LoadRates reads a rates file. An empty path gives [PublishedRates].
//
// A file replaces the published rates whole. Whether it covers the providers
// and days that a caller needs is for that caller to ask, with [Rates.At].
func LoadRates(path string) (Rates, error) {
	if path == "" {
		return PublishedRates(), nil
	}
	text, err := os.ReadFile(path)
	if err != nil {
		return Rates{}, fmt.Errorf("read rates file: %w", err)
	}
	rates, err := parseRates(text)
	if err != nil {
		return Rates{}, fmt.Errorf("rates file %s: %w", path, err)
	}
	return rates, nil
}

func parseRates(text []byte) (Rates, error) {
	// Windows editors add a byte-order mark, and PowerShell writes UTF-16.
	text, _, err := transform.Bytes(unicode.BOMOverride(transform.Nop), text)
	if err != nil {
		return Rates{}, fmt.Errorf("save it as UTF-8: %w", err)
	}
	var entries []json.RawMessage
	err = json.Unmarshal(text, &entries)
	if bad, ok := errors.AsType[*json.SyntaxError](err); ok && len(bytes.TrimSpace(text)) > 0 {
		return Rates{}, fmt.Errorf("line %d is not valid JSON: %w", 1+bytes.Count(text[:max(bad.Offset-1, 0)], []byte("\n")), err)
	}
	if err != nil || len(entries) == 0 {
		return Rates{}, fmt.Errorf("it must hold a list of one or more rates, such as %s", ratesExample)
	}
	list := make([]Rate, len(entries))
	var faults []error
	for i, entry := range entries {
		var problems []string
		if list[i], problems = parseRate(entry); len(problems) > 0 {
			name := fmt.Sprintf("entry %d", i+1)
			if list[i].Provider != "" {
				name += " (" + list[i].Provider + ")"
			}
			faults = append(faults, fmt.Errorf("%s: %s", name, strings.Join(problems, "; ")))
		}
	}
	if len(faults) > 0 {
		return Rates{}, errors.Join(faults...)
	}
	return NewRates(list)
}

// parseRate reads one entry and lists everything that is wrong with it.
func parseRate(entry json.RawMessage) (rate Rate, problems []string) {
	fields, err := rateFields(entry)
	if err != nil {
		return rate, []string{err.Error()}
	}
	take := func(name string, parse func(string) error) {
		value := fields[name]
		delete(fields, name)
		if value == "" {
			problems = append(problems, name+" is missing")
		} else if err := parse(value); err != nil {
			problems = append(problems, fmt.Sprintf("%s is %q, but %v", name, value, err))
		}
	}
	take("provider", func(s string) (err error) { rate.Provider, err = parseProvider(s); return err })
	take("from", func(s string) (err error) { rate.From, err = parseStart(s); return err })
	take("vcpu_hour_usd", func(s string) (err error) { rate.VCPUHourUSD, err = parsePrice(s); return err })
	take("gib_hour_usd", func(s string) (err error) { rate.GiBHourUSD, err = parsePrice(s); return err })
	delete(fields, "note")
	// An ignored "to" or "currency" would price usage in a way that its author did not mean.
	for _, name := range slices.Sorted(maps.Keys(fields)) {
		problems = append(problems, fmt.Sprintf("%q is not one of provider, from, vcpu_hour_usd, gib_hour_usd and note", name))
	}
	return rate, problems
}

// rateFields gives an object's values as text, so that a number keeps every
// digit. It walks the tokens because a map would hide a repeated field.
func rateFields(entry json.RawMessage) (map[string]string, error) {
	dec := json.NewDecoder(bytes.NewReader(entry))
	if open, err := dec.Token(); err != nil || open != json.Delim('{') {
		return nil, fmt.Errorf("it must be an object, as in %s", ratesExample)
	}
	fields := map[string]string{}
	for dec.More() {
		key, keyErr := dec.Token()
		var raw json.RawMessage
		if err := errors.Join(keyErr, dec.Decode(&raw)); err != nil {
			return nil, err
		}
		name := strings.ToLower(strings.TrimSpace(fmt.Sprint(key)))
		if _, repeated := fields[name]; repeated {
			return nil, fmt.Errorf("%q is given twice", name)
		}
		var value string
		if json.Unmarshal(raw, &value) != nil {
			value = string(raw)
		}
		fields[name] = strings.TrimSpace(value)
	}
	return fields, nil
}

func parseProvider(s string) (string, error) {
	var known []string
	for _, r := range PublishedRates().list {
		if strings.EqualFold(s, r.Provider) {
			return r.Provider, nil
		}
		known = append(known, r.Provider)
	}
	return "", fmt.Errorf("must be %s", strings.Join(slices.Compact(slices.Sorted(slices.Values(known))), " or "))
}

func parseStart(s string) (time.Time, error) {
	for _, layout := range []string{time.DateOnly, "2006/01/02", time.RFC3339, "2006-01-02 15:04:05Z07:00"} {
		if t, err := time.Parse(layout, s); err == nil {
			// Readings are cut on whole milliseconds.
			return t.UTC().Truncate(time.Millisecond), nil
		}
	}
	return time.Time{}, errors.New("must be a UTC day such as 2026-01-31, or a time with its zone such as 2026-01-31T09:00:00Z")
}

// pricePattern bounds digits and exponent, since 1e999999999 would take gigabytes to add up.
var pricePattern = regexp.MustCompile(`^[-+]?(\d{1,6}(\.\d{0,24})?|\.\d{1,24})([eE]([-+]?0?\d|-[12]\d))?$`)

func parsePrice(s string) (decimal.Decimal, error) {
	price, err := decimal.Zero, errors.New("must be dollars an hour as a plain number, such as 0.0504")
	if pricePattern.MatchString(s) {
		price, err = decimal.NewFromString(s)
	}
	if price.IsNegative() {
		err = errors.New("a price cannot be negative")
	}
	return price, err
}
