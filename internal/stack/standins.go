package stack

import (
	"errors"
	"path/filepath"

	"github.com/sandmeter/sandmeter/internal/stack/standin"
	e2bstandin "github.com/sandmeter/sandmeter/internal/stack/standin/e2b"
	miosastandin "github.com/sandmeter/sandmeter/internal/stack/standin/miosa"
	"github.com/sandmeter/sandmeter/internal/stack/standin/posthog"
)

// startStandIns points every outside address of the consumer at a stand-in,
// PostHog's too: a real project must not be sent made-up events.
func (s *Stack) startStandIns() error {
	options := standin.Options{Dir: filepath.Join(s.Dir, "sandboxes"), Persist: true}
	miosa, err := miosastandin.New(options)
	if err != nil {
		return err
	}
	s.onClose(miosa.Close)
	e2b, e2bErr := e2bstandin.New(options)
	if e2bErr == nil {
		s.onClose(e2b.Close)
	}
	postHog, postHogErr := posthog.New()
	if postHogErr == nil {
		s.onClose(postHog.Close)
	}
	if err := errors.Join(e2bErr, postHogErr); err != nil {
		return err
	}
	c := &s.consumer
	postHog.SetFlag(c.Rollout.Flag, true)
	c.MIOSA.APIKey, c.MIOSA.BaseURL = miosa.Key(), miosa.URL()
	c.E2B.APIKey, c.E2B.APIURL, c.E2B.SandboxURL = e2b.Key(), e2b.URL(), e2b.SandboxURL()
	c.Rollout.APIKey, c.Rollout.Host, c.Rollout.SecretKey = postHog.Key(), postHog.URL(), ""
	s.MIOSA, s.StandIns = miosa, &StandInSettings{Settings: c.Settings, Rollout: c.Rollout}
	s.StandIns.OutageURL, err = s.serveOutages(map[string]pluggable{miosa.Name(): miosa, e2b.Name(): e2b})
	return err
}
