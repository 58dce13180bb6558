//go:build slow

package e2e

import (
	"fmt"
	"testing"
	"time"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/stack/standin"
	"github.com/sandmeter/sandmeter/internal/stack/standin/miosa"
	"github.com/sandmeter/sandmeter/internal/test/testenv"
	"github.com/sandmeter/sandmeter/internal/test/testenv/rig"
)

func TestOldSessionsLeaveTheRecordAndStillAnswer(t *testing.T) {
	w := setup(t)
	var first events.Result
	for i := range 24 {
		s := rig.Session{UserID: s1.UserID, ID: fmt.Sprint("s", i)}
		w.OK(s.Acquire(events.E2B))
		if released := w.OK(s.Release()); i == 0 {
			first = released
		}
	}
	testenv.Eventually(t, "sessions to be archived", func() bool { return len(w.Messages("KV_SANDBOX_SESSIONS", "$KV.SANDBOX_SESSIONS.closed.>")) > 0 })
	s := rig.Session{UserID: s1.UserID, ID: "s0"}
	equal(t, "its cost", w.OK(s.Usage()).Cost.TotalMicros, first.Cost.TotalMicros)
	w.OK(s.Release())
	w.refused(w.Do(s.Exec("true")), events.CodeSessionClosed)
	w.refused(w.Do(s.Acquire("")), events.CodeSessionClosed)
}

func TestFailedBootIsInTheLedgerAndDestroyed(t *testing.T) {
	w := setup(t)
	w.MIOSA.Set(func(s *miosa.Switches) { s.BootFails, s.BootDelay = true, 100*time.Millisecond })
	equal(t, "fallback_from", w.OK(s1.Acquire(events.MIOSA)).Sandbox.FallbackFrom, events.MIOSA)
	w.waitMetered(w.waitSandbox(events.MIOSA, 1), events.StateDestroyed, time.Second)

	// These are already broken when we first hear of them. Each costs one create, and the third failure opens the breaker.
	w.MIOSA.Set(func(s *miosa.Switches) { s.BootDelay = 0 })
	w.MIOSA.SetFault(faulty(standin.Fault{LoseReply: true}, standin.CallCreate))
	for i := range 3 {
		equal(t, "fallback_from", w.OK(rig.Session{UserID: fmt.Sprint("u", i), ID: "s"}.Acquire(events.MIOSA)).Sandbox.FallbackFrom, events.MIOSA)
	}
	equal(t, "MIOSA's sandboxes", len(w.MIOSA.Sandboxes()), 3)
	w.waitState(w.waitSandbox(events.MIOSA, 3), standin.StateDestroyed)
}
