package stack

import (
	"errors"
	"log/slog"

	"github.com/sandmeter/sandmeter/internal/consumer"
	"github.com/sandmeter/sandmeter/internal/consumer/rollout"
)

// Check gives every reason why a consumer would refuse to start with cfg. It calls nobody.
func Check(cfg consumer.Config) error {
	_, policyErr := cfg.Policy()
	_, backendErr := cfg.Backends(nil)
	// Without a key, there is no client to close and no request.
	cfg.Rollout.APIKey = ""
	_, rolloutErr := rollout.New(cfg.Rollout, cfg.Providers(), slog.New(slog.DiscardHandler))
	return errors.Join(policyErr, backendErr, rolloutErr)
}
