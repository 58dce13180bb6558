//go:build slow

package e2e

import (
	"testing"
	"time"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/stack/standin"
)

func TestE2BSandboxWhoseAgentIsDeadIsReplacedAndKept(t *testing.T) {
	t.Parallel()
	for name, next := range map[string]events.Command{"in its session": s1.Exec("true"), "for a new session": s2.Acquire(events.E2B)} {
		t.Run(name, func(t *testing.T) {
			w := setup(t, briefAcquire, "IDLE_PAUSE_AFTER=1s")
			old := w.OK(s1.Acquire(events.E2B)).Sandbox
			w.must(w.E2B.BreakAgent(old.ID))
			if next.Op() == events.OpExec {
				// The proxy's "port is not open" may also follow a start that it delivered.
				w.refused(w.Do(s1.Exec("true")), events.CodeOutcomeUnknown)
			}
			equal(t, "left_behind", w.OK(next).Sandbox.LeftBehind, old.Identity)
			w.OK(s1.Release())
			w.waitMetered(old, events.StatePaused, time.Second)
		})
	}
}

func TestPausedSandboxWhoseAgentIsDeadGetsOneMoreChance(t *testing.T) {
	w := setup(t, briefAcquire, "IDLE_PAUSE_AFTER=1s")
	old := w.OK(s1.Acquire(events.E2B)).Sandbox
	w.OK(s1.Release())
	w.waitMetered(old, events.StatePaused, time.Second)
	w.must(w.E2B.BreakAgent(old.ID))
	w.refused(w.Do(s2.Acquire(events.E2B)), events.CodeProviderUnavailable)
	w.waitState(old, standin.StatePaused)
	equal(t, "left_behind", w.OK(s2.Acquire(events.E2B)).Sandbox.LeftBehind, old.Identity)
}

func TestKeptSandboxWhoseAgentIsDeadStaysTheUsers(t *testing.T) {
	w := setup(t, briefAcquire)
	home := w.OK(s1.Acquire(events.E2B)).Sandbox
	w.must(w.E2B.BreakAgent(home.ID))
	w.refused(w.Do(keeping(s1)), events.CodeWorkspaceUnavailable)
	w.must(w.E2B.MendAgent(home.ID))
	equal(t, "the next session's sandbox", w.OK(s2.Acquire(events.E2B)).Sandbox.Identity, home.Identity)
}
