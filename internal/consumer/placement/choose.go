// Package placement decides which provider a session is sent to, and when it
// moves on: to another try, to another sandbox, or to another provider.
//
// It does no I/O and reads no clock. Package sessions carries its decisions out.
package placement

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/sandmeter/sandmeter/internal/events"
)

// Settings are what a deployment says about its providers.
type Settings struct {
	// Known names every provider that the program has, and Configured those with a key.
	Known, Configured []string
	// The rollout flag sends a user to Treatment when it is true, and otherwise to Control.
	Treatment, Control string
	// Forced is CLOUD_SANDBOX_PROVIDER, and Fallbacks is FALLBACKS.
	Forced, Fallbacks string
}

// Rules are settings that have been checked.
type Rules struct {
	settings  Settings
	fallbacks fallbacks
}

// NewRules reports every problem with the settings at once.
func NewRules(s Settings) (Rules, error) {
	fallbacks, err := parseFallbacks(s.Fallbacks, s.Known)
	r := Rules{settings: s, fallbacks: fallbacks}
	switch {
	case s.Forced == "":
	case !slices.Contains(s.Known, s.Forced):
		err = errors.Join(err, fmt.Errorf("CLOUD_SANDBOX_PROVIDER must be %s or unset, got %q", strings.Join(s.Known, ", "), s.Forced))
	case !r.configured(s.Forced) && len(r.Order(s.Forced)) == 1:
		err = errors.Join(err, fmt.Errorf("CLOUD_SANDBOX_PROVIDER is %s, but %s_API_KEY is not set", s.Forced, strings.ToUpper(s.Forced)))
	}
	return r, err
}

// Warning describes a setting that works, though hardly as it was meant. It is "" if there is none.
func (r Rules) Warning() string {
	forced := r.settings.Forced
	if forced == "" || r.configured(forced) {
		return ""
	}
	return fmt.Sprintf("CLOUD_SANDBOX_PROVIDER is %s, but %s_API_KEY is not set; every session will fall back to %s",
		forced, strings.ToUpper(forced), r.Order(forced)[1])
}

func (r Rules) configured(provider string) bool {
	return slices.Contains(r.settings.Configured, provider)
}

// Need is a session's need for a sandbox.
type Need struct {
	// Requested is the provider that the acquire names, and LastWorked the one with the workspace's latest files.
	Requested, LastWorked string
	KeepWorkspace         bool
}

// Flag is what the rollout flag says of a user.
type Flag int

// The flag's answers. One that is missing, disabled or a variant is off.
const (
	FlagOff Flag = iota
	FlagOn
	FlagUnavailable
)

// Choice is the preferred provider, and why.
type Choice struct {
	Provider string
	Reason   events.SelectionReason
}

// ByFlag reports whether the choice is an arm of the rollout.
func (c Choice) ByFlag() bool {
	return c.Reason == events.ReasonRollout || c.Reason == events.ReasonRolloutControl
}

// Choose takes the first row that fits. flag is asked only if no earlier row does, since asking takes time.
func (r Rules) Choose(need Need, flag func() Flag) Choice {
	s := r.settings
	switch {
	case need.KeepWorkspace && need.LastWorked != "":
		return Choice{Provider: need.LastWorked, Reason: events.ReasonWorkspaceKept}
	case need.Requested != "":
		return Choice{Provider: need.Requested, Reason: events.ReasonRequested}
	case s.Forced != "":
		return Choice{Provider: s.Forced, Reason: events.ReasonConfigured}
	case !r.configured(s.Treatment) && r.configured(s.Control):
		return Choice{Provider: s.Control, Reason: events.ReasonMiosaUnconfigured}
	case !r.configured(s.Control) && len(s.Configured) > 0:
		return Choice{Provider: s.Configured[0], Reason: events.ReasonConfigured}
	}
	switch answer := flag(); {
	case answer == FlagOn:
		return Choice{Provider: s.Treatment, Reason: events.ReasonRollout}
	case answer == FlagOff:
		return Choice{Provider: s.Control, Reason: events.ReasonRolloutControl}
	case need.LastWorked != "":
		return Choice{Provider: need.LastWorked, Reason: events.ReasonFlagUnavailable}
	}
	return Choice{Provider: s.Control, Reason: events.ReasonFlagUnavailable}
}
