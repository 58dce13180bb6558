package doctor

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"

	"github.com/sandmeter/sandmeter/internal/consumer/rollout"
	"github.com/sandmeter/sandmeter/internal/providers/registry"
)

// flagUser is who the flag is asked about. No event is sent for that name.
const flagUser = "sandmeter-doctor"

func (d *doctor) checkFlag(ctx context.Context) []line {
	const name = "PostHog"
	cfg := d.Consumer.Rollout
	configured, treatment := d.Consumer.Providers(), registry.Title(registry.Treatment)
	decides := cfg.Provider == "" && slices.Contains(configured, registry.Treatment) && slices.Contains(configured, registry.Control)
	if cfg.APIKey == "" {
		detail := "POSTHOG_API_KEY is not set"
		if decides {
			detail += ", so a session goes to " + treatment + " only if it asks to"
		}
		return []line{{skipped, name, detail, ""}}
	}
	flags, err := rollout.New(cfg, slog.New(slog.DiscardHandler))
	if err != nil {
		return []line{{failed, name, err.Error(), "Correct POSTHOG_API_KEY, POSTHOG_SECRET_KEY and POSTHOG_HOST."}}
	}
	defer flags.Close()
	var on bool
	// The first answer also waits for a connection, which a consumer keeps open.
	for range 3 {
		if on, err = flags.Flag(ctx, flagUser, nil); err == nil || errors.Is(err, rollout.ErrNoFlag) {
			break
		}
	}
	switch {
	case errors.Is(err, rollout.ErrNoFlag):
		verdict := warned
		if decides {
			verdict = failed
		}
		return []line{{
			verdict, name, "the flag " + cfg.Flag + " does not exist or is disabled, so it sends nobody to " + treatment,
			"Create or enable a boolean flag of that name (at 0% to begin with), or correct ROLLOUT_FLAG.",
		}}
	case err != nil:
		return []line{{
			failed, name, "cannot read the flag " + cfg.Flag + ": " + err.Error(),
			"Check POSTHOG_API_KEY, and that POSTHOG_HOST is your project's region. If it is only slow, set POSTHOG_SECRET_KEY to evaluate locally.",
		}}
	}
	return []line{{passed, name, fmt.Sprintf("the flag %s exists, and is %t for user %s", cfg.Flag, on, flagUser), ""}}
}
