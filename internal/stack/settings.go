package stack

import (
	"errors"

	"github.com/sandmeter/sandmeter/internal/consumer"
)

// Check gives every reason why a consumer would refuse to start with cfg. It calls nobody.
func Check(cfg consumer.Config) error {
	_, policyErr := cfg.Policy()
	_, backendErr := cfg.Backends(nil)
	_, rulesErr := cfg.Placement()
	return errors.Join(policyErr, backendErr, rulesErr)
}
