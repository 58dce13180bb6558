package rollout_test

import (
	"encoding/json"
	"log/slog"
	"strings"
	"testing"

	"github.com/sandmeter/sandmeter/internal/consumer/placement"
	"github.com/sandmeter/sandmeter/internal/consumer/rollout"
	"github.com/sandmeter/sandmeter/internal/events"
	posthogstandin "github.com/sandmeter/sandmeter/internal/stack/standin/posthog"
	"github.com/sandmeter/sandmeter/internal/test/testenv"
)

const flag = "rollout"

func setup(t *testing.T, tune func(*posthogstandin.Server, *rollout.Config)) (*rollout.Rollout, *posthogstandin.Server) {
	t.Helper()
	posthog, err := posthogstandin.New()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = posthog.Close() })
	posthog.SetFlag(flag, true)
	cfg := rollout.Config{APIKey: posthog.Key(), Host: posthog.URL(), Flag: flag, Environment: "staging"}
	if tune != nil {
		tune(posthog, &cfg)
	}
	r, err := rollout.New(cfg, slog.New(slog.DiscardHandler))
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(r.Close)
	return r, posthog
}

func TestWhatTheFlagSays(t *testing.T) {
	type tune = func(*posthogstandin.Server, *rollout.Config)
	switched := func(s posthogstandin.Switches) tune {
		return func(p *posthogstandin.Server, _ *rollout.Config) {
			p.Set(func(to *posthogstandin.Switches) { *to = s })
		}
	}
	// A flag that cannot be evaluated locally sends a client with the secret key to PostHog too.
	withSecret := func(s posthogstandin.Switches) tune {
		return func(p *posthogstandin.Server, c *rollout.Config) {
			p.SetFlagFunc(flag, func(string, posthogstandin.Properties) posthogstandin.FlagValue {
				return posthogstandin.FlagValue{Enabled: true}
			})
			c.SecretKey = p.SecretKey()
			switched(s)(p, c)
		}
	}
	for name, c := range map[string]struct {
		tune tune
		want placement.Flag
	}{
		"flag true":           {nil, placement.FlagOn},
		"flag true, locally":  {func(p *posthogstandin.Server, c *rollout.Config) { c.SecretKey = p.SecretKey() }, placement.FlagOn},
		"flag false":          {func(p *posthogstandin.Server, _ *rollout.Config) { p.SetFlag(flag, false) }, placement.FlagOff},
		"a variant":           {func(p *posthogstandin.Server, _ *rollout.Config) { p.SetVariant(flag, "miosa") }, placement.FlagOff},
		"no such flag":        {func(_ *posthogstandin.Server, c *rollout.Config) { c.Flag = "other" }, placement.FlagOff},
		"no PostHog":          {func(_ *posthogstandin.Server, c *rollout.Config) { c.APIKey = "" }, placement.FlagOff},
		"PostHog fails":       {switched(posthogstandin.Switches{Status: 500}), placement.FlagUnavailable},
		"evaluation fails":    {switched(posthogstandin.Switches{EvaluationFails: true}), placement.FlagUnavailable},
		"past its quota":      {switched(posthogstandin.Switches{QuotaLimited: true}), placement.FlagUnavailable},
		"flag left out":       {switched(posthogstandin.Switches{FlagsLeftOut: true}), placement.FlagUnavailable},
		"secret, all well":    {withSecret(posthogstandin.Switches{}), placement.FlagOn},
		"secret, past quota":  {withSecret(posthogstandin.Switches{QuotaLimited: true}), placement.FlagUnavailable},
		"secret, left out":    {withSecret(posthogstandin.Switches{FlagsLeftOut: true}), placement.FlagUnavailable},
		"secret, flag failed": {withSecret(posthogstandin.Switches{EvaluationFails: true}), placement.FlagUnavailable},
		"PostHog hangs":       {switched(posthogstandin.Switches{Hang: true}), placement.FlagUnavailable},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r, _ := setup(t, c.tune)
			if got := r.Ask(t.Context(), "u1", nil); got != c.want {
				t.Errorf("got %v, want %v", got, c.want)
			}
		})
	}
}

// The library's own timeout is longer, so only our limit can give this error.
func TestHungPostHogIsGivenUpAtOurOwnLimit(t *testing.T) {
	r, posthog := setup(t, nil)
	posthog.Set(func(s *posthogstandin.Switches) { s.Hang = true })
	if _, err := r.Flag(t.Context(), "u1", nil); err == nil || !strings.Contains(err.Error(), "within 500ms") {
		t.Fatalf("got %v", err)
	}
}

func TestFlagGetsThePersonsProperties(t *testing.T) {
	r, posthog := setup(t, nil)
	testenv.Eventually(t, "the flag to be asked for", func() bool {
		_, err := r.Flag(t.Context(), "u1", events.FlagProperties{"seats": json.RawMessage("12"), "environment": json.RawMessage(`"mine"`)})
		return err == nil
	})
	if got := posthog.FlagCalls()[0]; got.DistinctID != "u1" || got.PersonProperties["seats"] != 12.0 || got.PersonProperties["environment"] != "staging" {
		t.Fatalf("got %+v", got)
	}
}
