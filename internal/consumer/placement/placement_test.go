package placement_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/sandmeter/sandmeter/internal/consumer/placement"
	"github.com/sandmeter/sandmeter/internal/events"
)

const miosa, e2b, third = "miosa", "e2b", "third"

func settings(change func(*placement.Settings)) placement.Settings {
	s := placement.Settings{
		Known: []string{miosa, e2b, third}, Configured: []string{miosa, e2b, third}, Treatment: miosa, Control: e2b, Fallbacks: "miosa:e2b",
	}
	if change != nil {
		change(&s)
	}
	return s
}

func keys(names ...string) func(*placement.Settings) {
	return func(s *placement.Settings) { s.Configured = names }
}

func TestSelectionTable(t *testing.T) {
	const unasked placement.Flag = -1
	forced := func(s *placement.Settings) { s.Forced = e2b }
	for name, c := range map[string]struct {
		change   func(*placement.Settings)
		need     placement.Need
		flag     placement.Flag
		provider string
		reason   events.SelectionReason
	}{
		"workspace kept":       {forced, placement.Need{KeepWorkspace: true, LastWorked: miosa, Requested: e2b}, unasked, miosa, "workspace_kept"},
		"no workspace to keep": {nil, placement.Need{KeepWorkspace: true}, placement.FlagOn, miosa, "miosa_rollout"},
		"requested":            {forced, placement.Need{Requested: miosa}, unasked, miosa, "requested"},
		"configured":           {forced, placement.Need{}, unasked, e2b, "configured"},
		"no MIOSA key":         {keys(e2b), placement.Need{}, unasked, e2b, "miosa_configuration_unavailable"},
		"no E2B key":           {keys(miosa), placement.Need{}, unasked, miosa, "configured"},
		"neither key":          {keys(third), placement.Need{}, unasked, third, "configured"},
		"flag on":              {nil, placement.Need{LastWorked: e2b}, placement.FlagOn, miosa, "miosa_rollout"},
		"flag off":             {nil, placement.Need{LastWorked: miosa}, placement.FlagOff, e2b, "miosa_rollout_control"},
		"no flag, a new user":  {nil, placement.Need{}, placement.FlagUnavailable, e2b, "flag_unavailable"},
		"no flag, an old user": {nil, placement.Need{LastWorked: miosa}, placement.FlagUnavailable, miosa, "flag_unavailable"},
	} {
		rules, err := placement.NewRules(settings(c.change))
		got := rules.Choose(c.need, func() placement.Flag {
			if c.flag == unasked {
				t.Errorf("%s: PostHog was asked", name)
			}
			return c.flag
		})
		if err != nil || got != (placement.Choice{Provider: c.provider, Reason: c.reason}) {
			t.Errorf("%s: got %+v, %v; want %s for %s", name, got, err, c.provider, c.reason)
		}
	}
}

func TestFallbacksGiveTheOrder(t *testing.T) {
	for _, c := range []struct {
		fallbacks, first, want string
		change                 func(*placement.Settings)
	}{
		{"miosa:e2b", miosa, "[miosa e2b]", nil},
		{"miosa:e2b", e2b, "[e2b]", nil},
		{"miosa:e2b", miosa, "[miosa]", keys(miosa)},
		{"miosa:e2b", miosa, "[miosa e2b]", keys(e2b)},
		{"none", miosa, "[miosa]", nil},
		{" MIOSA : e2b, e2b:miosa", e2b, "[e2b miosa]", nil},
		{"miosa:e2b,e2b:third,third:miosa", miosa, "[miosa e2b third]", nil},
		{"miosa:e2b,e2b:third", miosa, "[miosa third]", keys(miosa, third)},
	} {
		s := settings(c.change)
		s.Fallbacks = c.fallbacks
		rules, err := placement.NewRules(s)
		if got := fmt.Sprint(rules.Order(c.first)); err != nil || got != c.want {
			t.Errorf("%q with keys for %v: from %s the order is %s (%v), want %s", c.fallbacks, s.Configured, c.first, got, err, c.want)
		}
	}
}

func TestBadSettingsAreNamed(t *testing.T) {
	for want, change := range map[string]func(*placement.Settings){
		"FALLBACKS must be none":             func(s *placement.Settings) { s.Fallbacks = "miosa:e2b,none" },
		`FALLBACKS names "modal"`:            func(s *placement.Settings) { s.Fallbacks = "miosa:modal" },
		"e2b fall back to itself":            func(s *placement.Settings) { s.Fallbacks = "e2b:e2b" },
		"CLOUD_SANDBOX_PROVIDER must be":     func(s *placement.Settings) { s.Forced = "modal" },
		"is e2b, but E2B_API_KEY is not set": func(s *placement.Settings) { s.Forced, s.Configured = e2b, []string{miosa} },
	} {
		if _, err := placement.NewRules(settings(change)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
	rules, err := placement.NewRules(settings(func(s *placement.Settings) { s.Forced, s.Configured = miosa, []string{e2b} }))
	if err != nil || !strings.Contains(rules.Warning(), "will fall back to e2b") {
		t.Errorf("a forced provider without a key, but with a fallback, gives %v and the warning %q", err, rules.Warning())
	}
}

func TestWhatFollowsAFailure(t *testing.T) {
	type failure = placement.Failure
	const second, minute = time.Second, time.Minute
	for name, c := range map[string]struct {
		failure failure
		want    placement.Step
	}{
		"an outage, with nothing to lose": {failure{Made: true}, placement.MoveOn},
		"an outage, with files":           {failure{HasFiles: true, Trying: 9 * second}, placement.Retry},
		"an outage that lasts":            {failure{HasFiles: true, Trying: 10 * second}, placement.MoveOn},
		"an outage that is known":         {failure{HasFiles: true, Skipped: true}, placement.MoveOn},
		"a cap, however long":             {failure{Cause: placement.AtCap, HasFiles: true, Acquires: 9, FailingFor: time.Hour}, placement.MoveOn},

		"gone":            {failure{Cause: placement.Broken, HasFiles: true, CanFallBack: true}, placement.Replace},
		"a lost snapshot": {failure{Cause: placement.Unrestorable, HasFiles: true}, placement.Replace},
		"gone, and kept":  {failure{Cause: placement.Broken, Kept: true}, placement.GiveUp},
		"a boot failed":   {failure{Cause: placement.Broken, Made: true}, placement.MoveOn},
		"an unfit home":   {failure{Cause: placement.Unfit, HasFiles: true}, placement.SetAside},
		"an unfit image":  {failure{Cause: placement.Unfit, Made: true}, placement.GiveUp},

		"an agent just down":   {failure{Cause: placement.AgentDown, HasFiles: true, CanRestart: true, Trying: 4 * second}, placement.Retry},
		"an agent still down":  {failure{Cause: placement.AgentDown, HasFiles: true, CanRestart: true, Trying: 5 * second, Kept: true}, placement.Restart},
		"a restart was no use": {failure{Cause: placement.AgentDown, HasFiles: true, Trying: 10 * second}, placement.MoveOn},

		"deaf":                  {failure{Cause: placement.Timeout, Unresponsive: true, FailingFor: minute}, placement.SetAside},
		"deaf, with a fallback": {failure{Cause: placement.Timeout, Unresponsive: true, FailingFor: minute, CanFallBack: true}, placement.MoveOn},
		"deaf, and kept":        {failure{Cause: placement.Timeout, Unresponsive: true, FailingFor: minute, Kept: true}, placement.GiveUp},
		"deaf a second time":    {failure{Cause: placement.Timeout, Unresponsive: true, FailingFor: minute, SetAsideBefore: true}, placement.MoveOn},
		"slow to wake":          {failure{Cause: placement.Timeout, Unresponsive: true, FailingFor: minute, Resumed: true}, placement.MoveOn},
		"deaf after two wakes":  {failure{Cause: placement.Timeout, Unresponsive: true, FailingFor: 2 * minute, Resumed: true, Acquires: 1}, placement.SetAside},
		"slow to restore":       {failure{Cause: placement.Timeout, FailingFor: 2 * minute, Acquires: 5}, placement.MoveOn},
		"never restored":        {failure{Cause: placement.Invalid, FailingFor: 3 * minute, Acquires: 2}, placement.SetAside},
	} {
		c.failure.AcquireTimeout = minute
		if got := placement.Next(c.failure); got != c.want {
			t.Errorf("%s: step %d, want %d", name, got, c.want)
		}
	}
}

// With no fallback, a sandbox that fails for good must in the end be replaced, or be refused as not retryable.
func TestNoFailureOfASandboxIsADeadEnd(t *testing.T) {
	for cause := placement.Unavailable; cause.AboutSandbox(); cause++ {
		for variant := range 8 {
			f := placement.Failure{
				Cause: cause, Kept: variant&1 != 0, Unresponsive: variant&2 != 0, Resumed: variant&4 != 0,
				HasFiles: true, Trying: time.Minute, Acquires: 2, FailingFor: 3 * time.Minute, AcquireTimeout: time.Minute,
			}
			step := placement.Next(f)
			if replaced := step == placement.Replace || step == placement.SetAside; (f.Kept && step != placement.GiveUp) || (!f.Kept && !replaced) {
				t.Errorf("%+v: step %d", f, step)
			}
		}
	}
}

func TestBreakerCountsUsers(t *testing.T) {
	var b placement.Breaker
	now := time.Unix(0, 0)
	fail := func(users string, wantOpen bool) {
		t.Helper()
		for _, user := range users {
			b.Failed(string(user), now)
		}
		if b.Open(now) != wantOpen {
			t.Fatalf("after failures for %q, open is %t", users, !wantOpen)
		}
	}
	fail("aaabab", false)
	b.Succeeded()
	fail("ca", false)
	fail("b", true)
	now = now.Add(placement.BreakerPause - 1)
	fail("def", true)
	now = now.Add(1)
	fail("aaaa", false)
}
