package rollout

import (
	"fmt"
	"strings"
	"time"

	"github.com/posthog/posthog-go"

	"github.com/sandmeter/sandmeter/internal/consumer/placement"
	"github.com/sandmeter/sandmeter/internal/events"
)

// Exposed records the arm that a session was assigned, whatever it gets in the end.
func (r *Rollout) Exposed(userID string, choice placement.Choice) {
	r.capture(userID, "miosa_cloud_sandbox_rollout_exposed", posthog.Properties{
		"variant": choice.Provider, "$feature/" + r.cfg.Flag: choice.Reason == events.ReasonRollout,
	})
}

// FellBack records that one provider stands in for another.
func (r *Rollout) FellBack(userID, from, to string, cause placement.Cause) {
	r.capture(userID, "cloud_sandbox_provider_fallback", posthog.Properties{
		"from_provider": from, "to_provider": to, "error_code": cause.String(),
	})
}

// Failed records that a provider did not deliver a sandbox.
func (r *Rollout) Failed(userID, provider string, cause placement.Cause, took time.Duration) {
	r.capture(userID, "cloud_sandbox_acquisition_failed", posthog.Properties{
		"provider": provider, "error_code": cause.String(), "duration_ms": took.Milliseconds(),
	})
}

// Completed records that a session has its sandbox.
func (r *Rollout) Completed(userID string, choice placement.Choice, got *events.Sandbox, took time.Duration) {
	r.capture(userID, "cloud_sandbox_acquisition_completed", posthog.Properties{
		"preferred_provider": choice.Provider, "sandbox_provider": got.Provider,
		"provider_selection_reason": string(choice.Reason), "fallback_used": got.FallbackFrom != "",
		"sandbox_boot_path": string(got.Boot), "duration_ms": took.Milliseconds(),
	})
}

func (r *Rollout) capture(userID, event string, properties posthog.Properties) {
	if r.client == nil {
		return
	}
	err := r.client.Enqueue(posthog.Capture{DistinctId: userID, Event: event, Properties: properties.Set("environment", r.cfg.Environment)})
	if err != nil {
		r.log.Debug("dropped a PostHog event", "event", event, "error", err)
	}
}

// posthogLog passes on the library's warnings, which may quote a URL with a key in it.
type posthogLog struct{ *Rollout }

func (posthogLog) Debugf(string, ...any) {}
func (posthogLog) Logf(string, ...any)   {}

func (l posthogLog) Errorf(format string, args ...any) { l.Warnf(format, args...) }

func (l posthogLog) Warnf(format string, args ...any) {
	text := fmt.Sprintf(format, args...)
	for _, key := range []string{l.cfg.APIKey, l.cfg.SecretKey} {
		if key != "" {
			text = strings.ReplaceAll(text, key, "[key]")
		}
	}
	l.log.Warn("PostHog's client complained", "error", text)
}
