package rollout_test

import (
	"encoding/json"
	"log/slog"
	"strings"
	"testing"

	"github.com/sandmeter/sandmeter/internal/consumer/rollout"
	"github.com/sandmeter/sandmeter/internal/events"
	posthogstandin "github.com/sandmeter/sandmeter/internal/stack/standin/posthog"
	"github.com/sandmeter/sandmeter/internal/test/testenv"
)

const (
	flag  = "rollout"
	miosa = events.MIOSA
	e2b   = events.E2B
)

func setup(t *testing.T, tune func(*posthogstandin.Server, *rollout.Config), keys ...string) (*rollout.Rollout, *posthogstandin.Server) {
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
	if keys == nil {
		keys = []string{miosa, e2b}
	}
	r, err := rollout.New(cfg, keys, slog.New(slog.DiscardHandler))
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(r.Close)
	return r, posthog
}

func TestSelectionTable(t *testing.T) {
	type tune = func(*posthogstandin.Server, *rollout.Config)
	forced := func(_ *posthogstandin.Server, c *rollout.Config) { c.Provider = e2b }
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
		tune     tune
		keys     []string
		need     rollout.Need
		provider string
		reason   events.SelectionReason
	}{
		"workspace kept":       {forced, nil, rollout.Need{KeepWorkspace: true, LastWorked: miosa, Requested: e2b}, miosa, "workspace_kept"},
		"no workspace to keep": {nil, nil, rollout.Need{KeepWorkspace: true}, miosa, "miosa_rollout"},
		"requested":            {forced, nil, rollout.Need{Requested: miosa}, miosa, "requested"},
		"configured":           {forced, nil, rollout.Need{}, e2b, "configured"},
		"no MIOSA key":         {nil, []string{e2b}, rollout.Need{}, e2b, "miosa_configuration_unavailable"},
		"no E2B key":           {nil, []string{miosa}, rollout.Need{}, miosa, "configured"},
		"flag true":            {nil, nil, rollout.Need{LastWorked: e2b}, miosa, "miosa_rollout"},
		"flag true, locally":   {func(p *posthogstandin.Server, c *rollout.Config) { c.SecretKey = p.SecretKey() }, nil, rollout.Need{}, miosa, "miosa_rollout"},
		"flag false":           {func(p *posthogstandin.Server, _ *rollout.Config) { p.SetFlag(flag, false) }, nil, rollout.Need{LastWorked: miosa}, e2b, "miosa_rollout_control"},
		"a variant":            {func(p *posthogstandin.Server, _ *rollout.Config) { p.SetVariant(flag, "miosa") }, nil, rollout.Need{}, e2b, "miosa_rollout_control"},
		"no such flag":         {func(_ *posthogstandin.Server, c *rollout.Config) { c.Flag = "other" }, nil, rollout.Need{}, e2b, "miosa_rollout_control"},
		"no PostHog":           {func(_ *posthogstandin.Server, c *rollout.Config) { c.APIKey = "" }, nil, rollout.Need{}, e2b, "miosa_rollout_control"},
		"PostHog fails":        {switched(posthogstandin.Switches{Status: 500}), nil, rollout.Need{}, e2b, "flag_unavailable"},
		"evaluation fails":     {switched(posthogstandin.Switches{EvaluationFails: true}), nil, rollout.Need{LastWorked: miosa}, miosa, "flag_unavailable"},
		"past its quota":       {switched(posthogstandin.Switches{QuotaLimited: true}), nil, rollout.Need{LastWorked: miosa}, miosa, "flag_unavailable"},
		"flag left out":        {switched(posthogstandin.Switches{FlagsLeftOut: true}), nil, rollout.Need{LastWorked: miosa}, miosa, "flag_unavailable"},
		"secret, all well":     {withSecret(posthogstandin.Switches{}), nil, rollout.Need{}, miosa, "miosa_rollout"},
		"secret, past quota":   {withSecret(posthogstandin.Switches{QuotaLimited: true}), nil, rollout.Need{LastWorked: miosa}, miosa, "flag_unavailable"},
		"secret, left out":     {withSecret(posthogstandin.Switches{FlagsLeftOut: true}), nil, rollout.Need{LastWorked: miosa}, miosa, "flag_unavailable"},
		"secret, flag failed":  {withSecret(posthogstandin.Switches{EvaluationFails: true}), nil, rollout.Need{LastWorked: miosa}, miosa, "flag_unavailable"},
		"PostHog hangs":        {switched(posthogstandin.Switches{Hang: true}), nil, rollout.Need{LastWorked: miosa}, miosa, "flag_unavailable"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r, _ := setup(t, c.tune, c.keys...)
			c.need.UserID = "u1"
			if got := r.Choose(t.Context(), c.need); got != (rollout.Choice{Provider: c.provider, Reason: c.reason}) {
				t.Errorf("got %+v, want %s for %s", got, c.provider, c.reason)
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

func TestUnknownProviderStopsStartUp(t *testing.T) {
	_, err := rollout.New(rollout.Config{Provider: "modal"}, []string{e2b}, slog.New(slog.DiscardHandler))
	if err == nil || !strings.Contains(err.Error(), "CLOUD_SANDBOX_PROVIDER") {
		t.Fatalf("got %v", err)
	}
}
