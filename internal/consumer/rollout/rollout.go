// Package rollout asks PostHog for the rollout flag, and tells it how acquiring went.
//
// PostHog can delay a choice by FlagTimeout and no more. Telemetry never blocks
// or fails a command, and carries no command text, env or provider's message.
package rollout

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"sync"
	"time"

	"github.com/posthog/posthog-go"

	"github.com/sandmeter/sandmeter/internal/consumer/placement"
	"github.com/sandmeter/sandmeter/internal/events"
)

// FlagTimeout is how long the flag may take.
const FlagTimeout = 500 * time.Millisecond

// Config is the rollout's settings.
type Config struct {
	Provider    string `name:"cloud-sandbox-provider" env:"CLOUD_SANDBOX_PROVIDER" placeholder:"miosa|e2b" help:"Provider for every session that names none, whatever the flag says."`
	APIKey      string `name:"posthog-api-key" env:"POSTHOG_API_KEY" placeholder:"KEY" help:"PostHog project key. Without it the flag is off for everybody."`
	Host        string `name:"posthog-host" env:"POSTHOG_HOST" default:"https://us.i.posthog.com" help:"PostHog's address."`
	SecretKey   string `name:"posthog-secret-key" env:"POSTHOG_SECRET_KEY" placeholder:"KEY" help:"PostHog secret key, to evaluate the flag locally."`
	Flag        string `name:"rollout-flag" env:"ROLLOUT_FLAG" default:"miosa_cloud_sandbox_rollout_v1" help:"Flag that sends a user to MIOSA."`
	Environment string `name:"environment" env:"ENVIRONMENT" default:"production" help:"Value of the person property 'environment'."`
}

// Rollout is safe for concurrent use.
type Rollout struct {
	cfg    Config
	log    *slog.Logger
	client posthog.Client // nil without a key
	asking sync.WaitGroup
}

// New makes a Rollout, which without a key calls nobody.
func New(cfg Config, log *slog.Logger) (*Rollout, error) {
	r := &Rollout{cfg: cfg, log: log}
	if cfg.APIKey == "" {
		return r, nil
	}
	transport := http.DefaultTransport.(*http.Transport).Clone()
	transport.MaxIdleConnsPerHost = 32 // acquires ask at the same time
	client, err := posthog.NewWithConfig(cfg.APIKey, posthog.Config{
		Transport: replyChecker{next: transport, flag: cfg.Flag},
		Endpoint:  cfg.Host, SecretKey: cfg.SecretKey, Logger: posthogLog{r},
		Interval: time.Second, ShutdownTimeout: time.Second, BatchSubmitTimeout: -1,
		FeatureFlagRequestTimeout: 2 * FlagTimeout, FeatureFlagRequestMaxRetries: new(0),
		DefaultFeatureFlagsPollingInterval: 30 * time.Second,
	})
	if err != nil {
		return nil, fmt.Errorf("set up PostHog: %w", err)
	}
	r.client = client
	return r, nil
}

// Close sends what telemetry it can within a second.
func (r *Rollout) Close() {
	if r.client == nil {
		return
	}
	if err := r.client.Close(); err != nil {
		r.log.Warn("some PostHog events were not sent", "error", err)
	}
	r.asking.Wait()
}

// Ask is [Rollout.Flag] for a choice of provider. It logs why the flag is unavailable.
func (r *Rollout) Ask(ctx context.Context, userID string, properties events.FlagProperties) placement.Flag {
	on, err := r.Flag(ctx, userID, properties)
	switch {
	case on:
		return placement.FlagOn
	case err == nil || errors.Is(err, ErrNoFlag):
		return placement.FlagOff
	}
	r.log.Warn("the rollout flag is unavailable", "error", err)
	return placement.FlagUnavailable
}

// ErrNoFlag means that PostHog answered, and has no such flag or has it disabled.
var ErrNoFlag = posthog.ErrFlagNotFound

// Flag reports whether the flag is true for a user. A variant is not true, and
// without PostHog nothing is.
func (r *Rollout) Flag(ctx context.Context, userID string, properties events.FlagProperties) (bool, error) {
	if r.client == nil {
		return false, nil
	}
	person := posthog.NewProperties()
	for name, raw := range properties {
		var value any // PostHog's matching needs JSON's own types
		if json.Unmarshal(raw, &value) == nil {
			person.Set(name, value)
		}
	}
	person.Set("environment", r.cfg.Environment)

	type answer struct {
		on  bool
		err error
	}
	// The library takes no deadline, so the call is left to finish by its own timeout.
	answers := make(chan answer, 1)
	r.asking.Go(func() {
		flag, err := r.client.GetFeatureFlagResult(posthog.FeatureFlagPayload{
			Key: r.cfg.Flag, DistinctId: userID, PersonProperties: person, SendFeatureFlagEvents: new(false),
		})
		answers <- answer{err == nil && flag.Enabled && flag.Variant == nil, err}
	})
	select {
	case a := <-answers:
		return a.on, a.err
	case <-time.After(FlagTimeout):
		return false, fmt.Errorf("PostHog did not answer within %s", FlagTimeout)
	case <-ctx.Done():
		return false, ctx.Err()
	}
}
