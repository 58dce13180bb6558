package ratesfile

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"

	"github.com/shopspring/decimal"

	"github.com/sandmeter/sandmeter/internal/meter"
)

const ratesExample = `[{"provider":"NAME","from":"2026-01-01","vcpu_hour_usd":"0.0504","gib_hour_usd":"0.0162"}]`

func parseJSON(text string, providers []string) ([]meter.Rate, error) {
	var entries []json.RawMessage
	err := json.Unmarshal([]byte(text), &entries)
	if bad, ok := errors.AsType[*json.SyntaxError](err); ok && strings.TrimSpace(text) != "" {
		return nil, fmt.Errorf("line %d is not valid JSON: %w", 1+strings.Count(text[:max(bad.Offset-1, 0)], "\n"), err)
	}
	if err != nil || len(entries) == 0 {
		return nil, fmt.Errorf("it must hold a list of one or more rates, such as %s", ratesExample)
	}
	list := make([]meter.Rate, len(entries))
	var faults []error
	for i, entry := range entries {
		var problems []string
		if list[i], problems = parseEntry(entry, providers); len(problems) > 0 {
			name := fmt.Sprintf("entry %d", i+1)
			if list[i].Provider != "" {
				name += " (" + list[i].Provider + ")"
			}
			faults = append(faults, fmt.Errorf("%s: %s", name, strings.Join(problems, "; ")))
		}
	}
	return list, errors.Join(faults...)
}

func parseEntry(entry json.RawMessage, providers []string) (meter.Rate, []string) {
	fields, err := rateFields(entry)
	if err != nil {
		return meter.Rate{}, []string{err.Error()}
	}
	rate, problems := entryReader{providers: providers, number: parseNumber}.read(func(name string) string {
		defer delete(fields, name)
		return fields[name]
	})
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

// pricePattern bounds digits and exponent, since 1e999999999 would take gigabytes to add up.
var pricePattern = regexp.MustCompile(`^[-+]?(\d{1,6}(\.\d{0,24})?|\.\d{1,24})([eE]([-+]?0?\d|-[12]\d))?$`)

func parseNumber(s string) (decimal.Decimal, error) {
	if !pricePattern.MatchString(s) {
		return decimal.Zero, errors.New("must be dollars an hour as a plain number, such as 0.0504")
	}
	return decimal.NewFromString(s)
}
