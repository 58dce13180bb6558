package doctor

import (
	"context"
	"errors"
	"net/http"

	"github.com/sandmeter/sandmeter/internal/providers"
)

// site is one provider.
type site struct {
	providers.Description
	// provider is nil if there is no key, or a setting is bad.
	provider providers.Provider
	absent   string
	// reached is set once the key has been accepted.
	reached bool
}

func (d *doctor) newSite(settings providers.Settings, transport http.RoundTripper) *site {
	s := &site{Description: settings.Describe()}
	switch provider, err := settings.Open(&http.Client{Transport: transport}); {
	case s.Key == "" && d.keysWithUp:
		s.absent = s.Setting("API_KEY") + " is not set here, and `sandmeter up` stores no key"
	case s.Key == "":
		s.absent = s.Setting("API_KEY") + " is not set"
	case err != nil:
		s.absent = "its settings are not valid"
	default:
		s.provider = provider
	}
	return s
}

// check makes one read that costs nothing.
func (s *site) check(ctx context.Context) []line {
	if s.provider == nil {
		return []line{{skipped, s.Title, s.absent, ""}}
	}
	page, err := providers.Retry(ctx, func(ctx context.Context) (providers.Page, error) {
		return s.provider.List(ctx, providers.Filter{RunningOnly: true}, "")
	})
	if err != nil {
		return []line{{failed, s.Title, err.Error(), s.remedy(err)}}
	}
	s.reached = true
	var sampleID string
	if len(page.Sandboxes) > 0 {
		sampleID = page.Sandboxes[0].ID
	}
	return append([]line{{passed, s.Title, "it accepts the key and lists sandboxes", ""}}, s.review(ctx, sampleID)...)
}

func (s *site) review(ctx context.Context, sampleID string) (lines []line) {
	if reviewer, ok := s.provider.(providers.Reviewer); ok {
		for _, doubt := range reviewer.Review(ctx, sampleID) {
			lines = append(lines, line{warned, s.Title, doubt, "Unless that is meant, correct or unset " + s.AddressSettings + "."})
		}
	}
	return lines
}

func (s *site) remedy(err error) string {
	_, fromProvider := errors.AsType[*providers.Error](err)
	switch {
	case errors.Is(err, providers.ErrAuth):
		return "Set " + s.Setting("API_KEY") + " to a current key that may read, create and run sandboxes."
	case errors.Is(err, providers.ErrQuota):
		return "Add credit at " + s.Title + ", or stop some sandboxes if the account is at its cap."
	case errors.Is(err, providers.ErrRateLimited):
		return "Try again in a minute, and check that " + s.Setting("RATE_LIMIT") + " is not above the key's limit."
	case errors.Is(err, providers.ErrInvalid), errors.Is(err, providers.ErrBroken):
		return "Check " + s.TemplateSettings + " against what the account offers."
	case fromProvider:
		return "Check " + s.AddressSettings + ", the network, and " + s.Title + "'s status."
	}
	return "Check that the template (" + s.TemplateSettings + ") has bash, coreutils and util-linux. If it has, report this to Sandmeter's maintainers."
}
