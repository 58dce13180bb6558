package consumer

import (
	"cmp"
	"errors"
	"fmt"
	"net/http"
	"time"

	"github.com/sandmeter/sandmeter/internal/consumer/placement"
	"github.com/sandmeter/sandmeter/internal/consumer/rollout"
	"github.com/sandmeter/sandmeter/internal/consumer/sandboxes"
	"github.com/sandmeter/sandmeter/internal/consumer/state"
	"github.com/sandmeter/sandmeter/internal/consumer/workspace"
	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/meter"
	"github.com/sandmeter/sandmeter/internal/meter/ratesfile"
	"github.com/sandmeter/sandmeter/internal/ops"
	"github.com/sandmeter/sandmeter/internal/providers"
	"github.com/sandmeter/sandmeter/internal/providers/registry"
	"github.com/sandmeter/sandmeter/internal/streams"
)

// Config is the consumer's settings.
type Config struct {
	NATS              streams.Config `embed:"" group:"NATS"`
	registry.Settings `embed:"" group:"Providers"`
	Rollout           rollout.Config   `embed:"" group:"Rollout"`
	Workspaces        workspace.Config `embed:"" group:"Workspaces"`

	// HTTPAddr serves nothing if it is empty.
	HTTPAddr   string `name:"http-addr" env:"HTTP_ADDR" default:"127.0.0.1:9464" help:"Where to serve /healthz, /readyz and /metrics."`
	Deployment string `name:"deployment" env:"DEPLOYMENT" default:"sandmeter" help:"Name that marks our sandboxes. Deployments that share a provider account need different ones."`
	RatesFile  string `name:"rates-file" env:"RATES_FILE" placeholder:"FILE" help:"Dated prices, as JSON. By default the providers' published ones."`
	// Fallbacks is the default if it is empty.
	Fallbacks    string   `name:"fallbacks" env:"FALLBACKS" default:"miosa:e2b" help:"Who falls back to whom: pairs of FROM:TO with commas between them, or none."`
	MaxRunning   int      `name:"max-running" env:"MAX_RUNNING" default:"10000" help:"Commands that this consumer runs at once."`
	CommandStore ops.Size `name:"command-store-bytes" env:"COMMAND_STORE_BYTES" default:"4GiB" help:"The most that results, output, dead letters and the journal take in NATS together."`

	UserMonthlyLimit string `name:"user-monthly-limit-usd" env:"USER_MONTHLY_LIMIT_USD" placeholder:"USD" help:"The most that each user may spend in a UTC month, unless set_limit gave another. By default there is no limit."`

	MeterInterval  time.Duration `name:"meter-interval" env:"METER_INTERVAL" default:"60s" group:"Timing" help:"How often a running sandbox is metered."`
	IdlePauseAfter time.Duration `name:"idle-pause-after" env:"IDLE_PAUSE_AFTER" default:"2m" group:"Timing" help:"How long a sandbox runs on after its last session leaves."`
	SessionLease   time.Duration `name:"session-lease" env:"SESSION_LEASE" default:"7m" group:"Timing" help:"How long a session stays open without a command."`
	AcquireTimeout time.Duration `name:"acquire-timeout" env:"ACQUIRE_TIMEOUT" default:"60s" group:"Timing" help:"How long each provider has to deliver a working sandbox."`
	AckWait        time.Duration `name:"ack-wait" env:"ACK_WAIT" default:"15s" group:"Timing" help:"How long a dead consumer keeps its commands before another takes over."`

	// MachineTime is time.Now if it is nil. A test sets it to be a machine whose clock is off.
	MachineTime func() time.Time `kong:"-" json:"-"`
}

// Rates gives those of RATES_FILE, or else the published ones.
func (c Config) Rates() (meter.Rates, error) {
	rates, err := c.PublishedRates()
	if c.RatesFile != "" {
		return ratesfile.Load(c.RatesFile, rates.Providers())
	}
	return rates, err
}

// Policy checks the settings that are the consumer's own, reporting every problem at once, and reads the rates.
func (c Config) Policy() (state.Policy, error) {
	errs := []error{c.Workspaces.Check()}
	for _, d := range []struct {
		name  string
		value time.Duration
	}{
		{"METER_INTERVAL", c.MeterInterval}, {"IDLE_PAUSE_AFTER", c.IdlePauseAfter}, {"SESSION_LEASE", c.SessionLease},
		{"ACQUIRE_TIMEOUT", c.AcquireTimeout}, {"ACK_WAIT", c.AckWait},
	} {
		if d.value < time.Second || d.value > 24*time.Hour {
			errs = append(errs, fmt.Errorf("%s must be 1s to 24h, got %s", d.name, d.value))
		}
	}
	if c.MaxRunning < 1 {
		errs = append(errs, fmt.Errorf("MAX_RUNNING must be 1 or more, got %d", c.MaxRunning))
	}
	if c.CommandStore < streams.MinCommandStore {
		errs = append(errs, fmt.Errorf("COMMAND_STORE_BYTES must be %s or more, got %s", streams.MinCommandStore, c.CommandStore))
	}
	if !events.ValidID(c.Deployment) {
		errs = append(errs, fmt.Errorf("DEPLOYMENT must be 1 to %d of A-Z, a-z, 0-9, _ and -, got %q", events.MaxIDLength, c.Deployment))
	}
	errs = append(errs, c.CheckProviders())
	rates, err := c.Rates()
	if err != nil {
		errs = append(errs, fmt.Errorf("RATES_FILE: %w", err))
	}
	for _, name := range c.Providers() {
		if _, inForce := rates.At(name, time.Now()); err == nil && !inForce {
			errs = append(errs, fmt.Errorf("RATES_FILE has no rate for %s that is in force today; add an entry for it", name))
		}
	}
	var monthlyLimit *events.Micros
	if c.UserMonthlyLimit != "" {
		limit, err := events.ParseUSD(c.UserMonthlyLimit)
		if err != nil {
			errs = append(errs, fmt.Errorf("USER_MONTHLY_LIMIT_USD: %w", err))
		}
		monthlyLimit = &limit
	}
	return state.Policy{
		Rates: rates, MonthlyLimit: monthlyLimit, MeterInterval: c.MeterInterval, IdlePauseAfter: c.IdlePauseAfter,
		SessionLease: c.SessionLease, AcquireTimeout: c.AcquireTimeout, AckWait: c.AckWait,
		Checkpoints: c.Workspaces.On(), CheckpointInterval: c.Workspaces.Interval,
	}, errors.Join(errs...)
}

// Placement checks the settings that choose a session's provider.
func (c Config) Placement() (placement.Rules, error) {
	return placement.NewRules(placement.Settings{
		Known: c.Known(), Configured: c.Providers(), Treatment: registry.Treatment, Control: registry.Control,
		Forced: c.Rollout.Provider, Fallbacks: cmp.Or(c.Fallbacks, registry.Treatment+":"+registry.Control),
	})
}

// Backends makes a client for each provider that has a key. It sends no request.
func (c Config) Backends(transport http.RoundTripper) (backends []sandboxes.Backend, err error) {
	for _, settings := range c.Configured() {
		pacer := providers.NewPacer(transport, settings.Describe().RateLimit)
		provider, openErr := settings.Open(&http.Client{Transport: pacer})
		backends, err = append(backends, sandboxes.Backend{Provider: provider, Pacer: pacer}), errors.Join(err, openErr)
	}
	return backends, err
}
