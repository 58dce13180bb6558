package miosa

import (
	"net/http"
	"time"

	"github.com/shopspring/decimal"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/meter"
	"github.com/sandmeter/sandmeter/internal/providers"
)

// Config is how to reach MIOSA, and what to ask it for. Empty text means the default.
type Config struct {
	APIKey     string `name:"miosa-api-key" env:"MIOSA_API_KEY" placeholder:"KEY" help:"MIOSA API key. Without one, MIOSA is not used."`
	BaseURL    string `name:"miosa-base-url" env:"MIOSA_BASE_URL" default:"https://api.miosa.ai/api/v1" help:"MIOSA's API, with its version path."`
	TemplateID string `name:"miosa-template-id" env:"MIOSA_TEMPLATE_ID" default:"miosa-sandbox" help:"Template of new MIOSA sandboxes."`
	Size       string `name:"miosa-size" env:"MIOSA_SIZE" default:"small" help:"Size of new MIOSA sandboxes: micro, tiny, xs, small, quad, medium, large or xl."`
	RateLimit  int    `name:"miosa-rate-limit" env:"MIOSA_RATE_LIMIT" default:"600" help:"Requests a minute that MIOSA allows the key. All consumers share them."`
}

// published is the list price of October 2026.
var published = meter.Rate{
	Provider: events.MIOSA, From: time.Date(2026, 1, 1, 0, 0, 0, 0, time.UTC),
	VCPUHourUSD: decimal.RequireFromString("0.027216"), GiBHourUSD: decimal.RequireFromString("0.0087075"),
}

// Describe implements [providers.Settings].
func (c Config) Describe() providers.Description {
	return providers.Description{
		Name: events.MIOSA, Title: "MIOSA", Key: c.APIKey, RateLimit: c.RateLimit, Rates: []meter.Rate{published},
		AddressSettings: "MIOSA_BASE_URL", TemplateSettings: "MIOSA_TEMPLATE_ID and MIOSA_SIZE",
	}
}

// Open implements [providers.Settings].
func (c Config) Open(httpClient *http.Client) (providers.Provider, error) { return New(c, httpClient) }
