//go:build slow

package e2e

import (
	"testing"

	"github.com/sandmeter/sandmeter/internal/events"
)

func TestEndlessOutputEndsAtTheLimit(t *testing.T) {
	w := setupAlone(t)
	box := w.OK(s1.Acquire(events.E2B)).Sandbox
	equal(t, "the bytes", w.ended(w.Do(s1.Exec("yes")), events.StatusOutputLimit).StdoutBytes, events.MaxOutputBytes)
	w.waitNoProcess(box)
}

func TestUnconfirmedKillIsNotReportedAsDone(t *testing.T) {
	w := setup(t, briefAcquire)
	box := w.OK(s1.Acquire(events.MIOSA)).Sandbox
	id := w.started(s1.Exec("echo begun; sleep 600"))
	w.must(w.MIOSA.BreakAgent(box.ID))
	w.refused(w.Do(s1.Cancel(id)), events.CodeOutcomeUnknown)
	result := w.Result(id)
	w.refused(result, events.CodeOutcomeUnknown)
	equal(t, "retryable", result.Error.Retryable, false)
	equal(t, "its sandbox", result.Sandbox.Identity, box.Identity)
	// The next command is not sent where this one was lost.
	equal(t, "the next provider", w.OK(s1.Exec("true")).Sandbox.Provider, events.E2B)
}

func TestLostCommandIsKilledWhenItsSessionLapses(t *testing.T) {
	w := setup(t, briefAcquire, "SESSION_LEASE=2s")
	box := w.OK(s1.Acquire(events.E2B)).Sandbox
	id := w.started(s1.Exec("echo begun; sleep 600"))
	w.must(w.E2B.BreakAgent(box.ID))
	w.refused(w.Result(id), events.CodeOutcomeUnknown)
	w.must(w.E2B.MendAgent(box.ID))
	w.waitNoProcess(box)
}
