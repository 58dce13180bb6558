//go:build slow

package e2e

import (
	"testing"
	"time"

	"github.com/sandmeter/sandmeter/internal/events"
)

func TestBudgetsAndLeasesHoldWhileNATSIsFull(t *testing.T) {
	w := setupSmall(t)
	capped := s1.Acquire(events.E2B)
	capped.BudgetMicros = new(events.Micros(300)) // ten seconds
	healthy := other.Acquire(events.E2B)
	healthy.LeaseMS = new(int64(2000))
	healthyBox := w.OK(healthy).Sandbox
	healthyID := w.started(other.Exec(inTwoHalves))
	cappedBox := w.OK(capped).Sandbox
	cappedID := w.started(s1.Exec("echo begun; sleep 600"))

	empty := w.fillStore()
	w.waitNoProcess(cappedBox)
	w.waitRan(cappedBox, 3*time.Second) // by now a lease and a takeover's time have passed too
	empty()

	result := w.Result(cappedID)
	w.ended(result, events.StatusBudgetExceeded)
	w.refused(w.Do(s1.Exec("true")), events.CodeBudgetExceeded)
	w.consumer.WaitReady()
	equal(t, "the session's cost", w.OK(s1.Usage()).Cost.TotalMicros, *capped.BudgetMicros)
	w.letGo(healthyBox)
	w.wantWhole(healthyID, healthyBox)

	capped = s1.Acquire(events.E2B)
	capped.BudgetMicros = new(dollar)
	w.OK(capped)
	w.ended(w.Do(s1.Exec("true")), events.StatusExited)
}
