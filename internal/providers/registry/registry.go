// Package registry lists the providers that the programs are built with.
package registry

import (
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/meter"
	"github.com/sandmeter/sandmeter/internal/providers"
	"github.com/sandmeter/sandmeter/internal/providers/e2b"
	"github.com/sandmeter/sandmeter/internal/providers/miosa"
)

// Settings has one line for each provider. Any field that is a [providers.Settings] is one.
type Settings struct {
	MIOSA miosa.Config `embed:""`
	E2B   e2b.Config   `embed:""`

	// Extra is for a program that brings providers of its own.
	Extra []providers.Settings `kong:"-" json:"-"`
}

// The rollout flag sends a user to Treatment when it is true, and otherwise to Control.
// By default the first also falls back to the second.
const Treatment, Control = events.MIOSA, events.E2B

// All gives every provider's settings, with or without a key.
func (s Settings) All() (all []providers.Settings) {
	for _, field := range reflect.ValueOf(s).Fields() {
		if settings, ok := reflect.TypeAssert[providers.Settings](field); ok {
			all = append(all, settings)
		}
	}
	return append(all, s.Extra...)
}

// Configured gives the settings of the providers that have a key.
func (s Settings) Configured() []providers.Settings {
	return slices.DeleteFunc(s.All(), func(p providers.Settings) bool { return p.Describe().Key == "" })
}

// Known names every provider.
func (s Settings) Known() []string { return names(s.All()) }

// Providers names those that have a key.
func (s Settings) Providers() []string { return names(s.Configured()) }

func names(list []providers.Settings) (names []string) {
	for _, p := range list {
		names = append(names, p.Describe().Name)
	}
	return names
}

// CheckProviders reports every problem with the settings that all providers have.
func (s Settings) CheckProviders() error {
	var errs []error
	var keys []string
	for _, p := range s.All() {
		d := p.Describe()
		keys = append(keys, d.Setting("API_KEY"))
		if d.RateLimit < 1 {
			errs = append(errs, fmt.Errorf("%s must be 1 or more, got %d", d.Setting("RATE_LIMIT"), d.RateLimit))
		}
	}
	if len(s.Configured()) == 0 {
		slices.Sort(keys)
		errs = append(errs, fmt.Errorf("set %s, or more than one; `sandmeter up` runs without any, on stand-ins", strings.Join(keys, " or ")))
	}
	return errors.Join(errs...)
}

// PublishedRates gives every provider's list prices.
func (s Settings) PublishedRates() (meter.Rates, error) {
	var list []meter.Rate
	for _, p := range s.All() {
		list = append(list, p.Describe().Rates...)
	}
	return meter.NewRates(list)
}

// Names gives the providers that are built in.
func Names() []string { return Settings{}.Known() }

// Title gives a provider's name as prose writes it.
func Title(name string) string {
	for _, p := range (Settings{}).All() {
		if d := p.Describe(); d.Name == name {
			return d.Title
		}
	}
	return name
}
