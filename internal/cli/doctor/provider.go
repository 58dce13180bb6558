package doctor

import (
	"context"
	"errors"
	"net/http"

	"github.com/sandmeter/sandmeter/internal/consumer"
	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/providers"
)

// site is one provider, and the names of the settings that a remedy may point to.
type site struct {
	title, keyName, urlNames, shapeNames string

	// provider is nil if there is no key, or a setting is bad.
	provider providers.Provider
	absent   string
	// reached is set once the key has been accepted.
	reached bool
}

func (d *doctor) newSite(name string, transport http.RoundTripper) *site {
	s, only := &site{}, consumer.Config{}
	if name == events.MIOSA {
		s.title, s.keyName, s.urlNames, s.shapeNames = "MIOSA", "MIOSA_API_KEY", "MIOSA_BASE_URL", "MIOSA_TEMPLATE_ID and MIOSA_SIZE"
		only.MIOSA = d.Consumer.MIOSA
	} else {
		s.title, s.keyName, s.urlNames, s.shapeNames = "E2B", "E2B_API_KEY", "E2B_API_URL and E2B_SANDBOX_URL", "E2B_TEMPLATE"
		only.E2B = d.Consumer.E2B
	}
	switch backends, err := only.Backends(transport); {
	case err != nil:
		s.absent = "its settings are not valid"
	case len(backends) > 0:
		s.provider = backends[0].Provider
	case d.keysWithUp:
		s.absent = s.keyName + " is not set here, and `sandmeter up` stores no key"
	default:
		s.absent = s.keyName + " is not set"
	}
	return s
}

// check makes one read that costs nothing.
func (s *site) check(ctx context.Context) []line {
	if s.provider == nil {
		return []line{{skipped, s.title, s.absent, ""}}
	}
	_, err := providers.Retry(ctx, func(ctx context.Context) (providers.Page, error) {
		return s.provider.List(ctx, providers.Filter{RunningOnly: true}, "")
	})
	if err != nil {
		return []line{{failed, s.title, err.Error(), s.remedy(err)}}
	}
	s.reached = true
	return []line{{passed, s.title, "it accepts the key and lists sandboxes", ""}}
}

func (s *site) remedy(err error) string {
	_, fromProvider := errors.AsType[*providers.Error](err)
	switch {
	case errors.Is(err, providers.ErrAuth):
		return "Set " + s.keyName + " to a current key that may read, create and run sandboxes."
	case errors.Is(err, providers.ErrQuota):
		return "Add credit at " + s.title + ", or stop some sandboxes if the account is at its cap."
	case errors.Is(err, providers.ErrRateLimited):
		return "Try again in a minute, and check that " + s.title + "_RATE_LIMIT is not above the key's limit."
	case errors.Is(err, providers.ErrInvalid), errors.Is(err, providers.ErrBroken):
		return "Check " + s.shapeNames + " against what the account offers."
	case fromProvider:
		return "Check " + s.urlNames + ", the network, and " + s.title + "'s status."
	}
	return "Check that the template (" + s.shapeNames + ") has bash, coreutils and util-linux. If it has, report this to Sandmeter's maintainers."
}
