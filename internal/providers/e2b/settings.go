package e2b

import (
	"net/http"
	"time"

	"github.com/shopspring/decimal"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/meter"
	"github.com/sandmeter/sandmeter/internal/providers"
)

// Config is how to reach E2B, and what to ask it for. Empty text means the default.
type Config struct {
	APIKey      string `name:"e2b-api-key" env:"E2B_API_KEY" placeholder:"KEY" help:"E2B API key. Without one, E2B is not used."`
	Template    string `name:"e2b-template" env:"E2B_TEMPLATE" default:"base" help:"Template of new E2B sandboxes. It sets their size."`
	Domain      string `name:"e2b-domain" env:"E2B_DOMAIN" placeholder:"DOMAIN" help:"Domain of the E2B cluster or region. By default e2b.app."`
	APIURL      string `name:"e2b-api-url" env:"E2B_API_URL" placeholder:"URL" help:"E2B's control plane. By default https://api. and the domain."`
	SandboxURL  string `name:"e2b-sandbox-url" env:"E2B_SANDBOX_URL" placeholder:"URL" help:"E2B's proxy to sandboxes. By default under the domain that E2B gives for each sandbox, or else beside the API."`
	PublicPorts bool   `name:"e2b-public-ports" env:"E2B_PUBLIC_PORTS" help:"Open the ports of new E2B sandboxes to anybody."`
	RateLimit   int    `name:"e2b-rate-limit" env:"E2B_RATE_LIMIT" default:"40000" help:"Requests a minute that E2B allows the key. All consumers share them."`
}

// published is the list price of October 2026.
var published = meter.Rate{
	Provider: events.E2B, From: time.Date(2026, 1, 1, 0, 0, 0, 0, time.UTC),
	VCPUHourUSD: decimal.RequireFromString("0.0504"), GiBHourUSD: decimal.RequireFromString("0.0162"),
}

// Describe implements [providers.Settings].
func (c Config) Describe() providers.Description {
	return providers.Description{
		Name: events.E2B, Title: "E2B", Key: c.APIKey, RateLimit: c.RateLimit, Rates: []meter.Rate{published},
		AddressSettings: "E2B_DOMAIN, E2B_API_URL and E2B_SANDBOX_URL", TemplateSettings: "E2B_TEMPLATE",
	}
}

// Open implements [providers.Settings].
func (c Config) Open(httpClient *http.Client) (providers.Provider, error) { return New(c, httpClient) }
