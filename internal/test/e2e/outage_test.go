package e2e

import (
	"syscall"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/sandmeter/sandmeter/internal/events"
)

// fillStore takes all of the room in NATS, until the returned function is called.
func (w *world) fillStore() (empty func()) {
	w.t.Helper()
	_, err := w.JS.CreateStream(w.t.Context(), jetstream.StreamConfig{Name: "FILLER"})
	w.must(err)
	for err == nil {
		_, err = w.JS.Publish(w.t.Context(), "FILLER", make([]byte, 512<<10))
	}
	return func() { w.must(w.JS.DeleteStream(w.t.Context(), "FILLER")) }
}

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

func TestCommandsQueuedInGoodTimeRunAfterAnOutage(t *testing.T) {
	t.Parallel()
	for name, outage := range map[string]func(*world) (end func()){
		"frozen": func(w *world) func() {
			w.consumer.Signal(syscall.SIGSTOP)
			return func() { w.consumer.Signal(syscall.SIGCONT) }
		},
		"killed": func(w *world) func() {
			w.consumer.Kill()
			return func() { w.Consumer() }
		},
	} {
		t.Run(name, func(t *testing.T) {
			w := setup(t, "SESSION_LEASE=2s")
			box := w.OK(s1.Acquire("")).Sandbox
			end := outage(w)
			id := w.Send(s1.Exec("true"))
			w.waitRan(box, 4*time.Second)
			end()
			w.ended(w.Result(id), events.StatusExited)
		})
	}
}
