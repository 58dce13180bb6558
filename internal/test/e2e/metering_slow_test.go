//go:build slow

package e2e

import (
	"net/http"
	"sync/atomic"
	"testing"
	"time"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/stack/standin"
)

func TestLapsedSessionIsPausedAndReopensWithItsCost(t *testing.T) {
	onBoth(t, func(t *testing.T, name string) {
		w := setup(t, "IDLE_PAUSE_AFTER=1s", "SESSION_LEASE=3s")
		// The first pauses fail, and are tried again.
		var pauses atomic.Int32
		w.provider(name).SetFault(func(r standin.Request) (fault standin.Fault) {
			if r.Call == standin.CallPause && pauses.Add(1) <= 2 {
				fault.Status = http.StatusInternalServerError
			}
			return fault
		})
		opening := s1.Acquire(name)
		opening.Env = events.Env{"KEPT": "yes"}
		box := w.OK(opening).Sandbox
		w.ended(w.Do(s1.Exec("sleep 6; echo mine > file")), events.StatusExited)
		w.waitMetered(box, events.StatePaused, time.Second)
		w.refused(w.Do(s1.Exec("true")), events.CodeSessionClosed)
		before := w.OK(s1.Usage()).Cost.TotalMicros

		equal(t, "the boot", w.OK(s1.Acquire(name)).Sandbox.Boot, events.BootResumed)
		result := w.OK(s1.Exec("echo $KEPT $(cat file)"))
		equal(t, "the env and the file", result.Exec.Stdout, "yes mine\n")
		if before == 0 || result.Cost.TotalMicros <= before {
			t.Fatalf("the cost went from %d to %d", before, result.Cost.TotalMicros)
		}
		w.OK(s1.Release())
		w.refused(w.Do(s1.Acquire(name)), events.CodeSessionClosed)
	})
}
