package providers

import (
	"net/http"
	"strings"

	"github.com/sandmeter/sandmeter/internal/meter"
)

// Settings is one provider's settings: a struct whose tags give their flags and variables.
type Settings interface {
	Describe() Description
	// Open checks the settings and makes a client, without calling anybody. The
	// HTTP client is paced, and has no timeout, since a stream may last a day.
	Open(*http.Client) (Provider, error)
}

// Description is what the programs know of a provider without calling it.
type Description struct {
	// Name is used in commands, subjects and the ledger, and Title in prose.
	Name, Title string
	// Key is the value of NAME_API_KEY. Without one, the provider is not used.
	Key string
	// RateLimit is the value of NAME_RATE_LIMIT, in requests a minute.
	RateLimit int
	// Rates are its published prices, which apply unless there is a RATES_FILE.
	Rates []meter.Rate
	// AddressSettings and TemplateSettings name settings in words, for advice on what to check.
	AddressSettings, TemplateSettings string
}

// Setting gives the name of one of the provider's settings, such as "API_KEY".
func (d Description) Setting(suffix string) string { return strings.ToUpper(d.Name) + "_" + suffix }
