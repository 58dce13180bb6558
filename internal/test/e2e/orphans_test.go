package e2e

import (
	"fmt"
	"net/http"
	"sync/atomic"
	"testing"
	"time"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/stack/standin"
	"github.com/sandmeter/sandmeter/internal/stack/standin/e2b"
	"github.com/sandmeter/sandmeter/internal/test/testenv"
)

// once gives the first request of a kind the fault.
func once(fault standin.Fault, call standin.Call) func(standin.Request) standin.Fault {
	var used atomic.Bool
	return func(r standin.Request) standin.Fault {
		if r.Call == call && !used.Swap(true) {
			return fault
		}
		return standin.Fault{}
	}
}

// waitSandbox waits for a provider's nth sandbox, counting from 1.
func (w *world) waitSandbox(name string, n int) *events.Sandbox {
	w.t.Helper()
	testenv.Eventually(w.t, "a sandbox to be made", func() bool { return len(w.provider(name).Sandboxes()) >= n })
	return sandboxAt(name, w.provider(name).Sandboxes()[n-1].ID)
}

func TestLostCreateReplyMakesOneSandbox(t *testing.T) {
	onBoth(t, func(t *testing.T, name string) {
		w := setup(t)
		w.E2B.Set(func(s *e2b.Switches) { s.IgnoreIdempotency = true })
		w.provider(name).SetFault(once(standin.Fault{LoseReply: true}, standin.CallCreate))
		equal(t, "the sandbox", w.OK(s1.Acquire(name)).Sandbox.Identity, w.waitSandbox(name, 1).Identity)
		equal(t, "sandboxes", len(w.provider(name).Sandboxes()), 1)
	})
}

func TestCreateThatLandsAfterFallbackIsMeteredAndDestroyed(t *testing.T) {
	w := setup(t)
	land := make(chan struct{})
	w.MIOSA.SetFault(faulty(standin.Fault{Status: http.StatusBadGateway, LateUntil: land}, standin.CallCreate))
	equal(t, "the provider", w.OK(s1.Acquire(events.MIOSA)).Sandbox.Provider, events.E2B)
	close(land)
	w.waitMetered(w.waitSandbox(events.MIOSA, 1), events.StateDestroyed, time.Second)
}

func TestCreateThatLandsAfterTerminateIsMeteredAndDestroyed(t *testing.T) {
	onBoth(t, func(t *testing.T, name string) {
		w := setup(t)
		land := make(chan struct{})
		w.provider(name).SetFault(faulty(standin.Fault{LateUntil: land}, standin.CallCreate))
		id := w.Send(s1.Acquire(name))
		testenv.Eventually(t, "the create", func() bool { return w.provider(name).Count(standin.CallCreate) > 0 })
		w.OK(s1.TerminateAll())
		close(land)
		w.refused(w.Result(id), events.CodeSessionClosed)
		w.waitMetered(w.waitSandbox(name, 1), events.StateDestroyed, time.Second)
		equal(t, "sandboxes", len(w.MIOSA.Sandboxes())+len(w.E2B.Sandboxes()), 1)
	})
}

func TestCreateOfAKilledConsumerIsTakenUp(t *testing.T) {
	onBoth(t, func(t *testing.T, name string) {
		w := setup(t)
		land := make(chan struct{})
		w.provider(name).SetFault(once(standin.Fault{LateUntil: land}, standin.CallCreate))
		id := w.Send(s1.Acquire(name))
		testenv.Eventually(t, "the create", func() bool { return w.provider(name).Count(standin.CallCreate) > 0 })
		w.consumer.Kill()
		close(land)
		box := w.waitSandbox(name, 1)
		w.Consumer()
		equal(t, "the sandbox", w.Result(id).Sandbox.Identity, box.Identity)
		equal(t, "sandboxes", len(w.provider(name).Sandboxes()), 1)
	})
}

func TestTerminateWithMiosaFailingStillDestroysE2B(t *testing.T) {
	w := setup(t)
	w.E2B.Set(func(s *e2b.Switches) { s.PageSize = 2 })
	onMIOSA, onE2B := w.OK(s1.Acquire(events.MIOSA)).Sandbox, w.OK(s2.Acquire(events.E2B)).Sandbox
	others := w.OK(other.Acquire(events.E2B)).Sandbox
	// Paused sandboxes with the user's mark, which only the provider's list can reveal.
	for range 4 {
		_, err := w.E2B.Seed(standin.Seed{Metadata: w.truth(onE2B).Metadata, Paused: true})
		w.must(err)
	}
	running := w.started(s2.Exec("echo begun; sleep 600"))
	w.MIOSA.SetFault(failing(http.StatusInternalServerError))

	result := w.Do(s1.TerminateAll())
	w.refused(result, events.CodeTerminateIncomplete)
	got := result.Terminated
	if got.Total != 6 || got.Killed != 5 || len(got.Failed) != 1 || got.Failed[0].SandboxID != onMIOSA.ID || got.Failed[0].Message == "" {
		t.Fatalf("got %+v", got)
	}
	for _, box := range w.E2B.Sandboxes() {
		equal(t, box.ID+" being destroyed", box.State == standin.StateDestroyed, box.ID != others.ID)
	}
	w.ended(w.Result(running), events.StatusCancelled)
	w.refused(w.Do(s1.Exec("true")), events.CodeSessionClosed)

	w.waitRan(onMIOSA, 2*time.Second)
	w.MIOSA.SetFault(nil)
	w.waitMetered(onMIOSA, events.StateDestroyed, time.Second)
}

func TestTerminateOfASessionSparesTheUsersOtherSandbox(t *testing.T) {
	w := setup(t)
	terminated := w.OK(s1.Acquire(events.MIOSA)).Sandbox
	w.OK(s2.Acquire(events.E2B))
	terminate := func() *events.Terminated {
		c := s1.TerminateAll()
		c.SessionID = &s1.ID
		return w.OK(c).Terminated
	}
	equal(t, "killed", terminate().Killed, 1)
	equal(t, "its state", w.truth(terminated).State, standin.StateDestroyed)
	equal(t, "already gone", terminate().AlreadyGone, 1)
	w.ended(w.Do(s2.Exec("true")), events.StatusExited)
}

func TestOnlyRecordedSandboxesArePausedOrDestroyed(t *testing.T) {
	onBoth(t, func(t *testing.T, name string) {
		w := setup(t, "IDLE_PAUSE_AFTER=1s")
		ours := w.OK(s1.Acquire(name)).Sandbox
		seed := func(seed standin.Seed) *events.Sandbox {
			id, err := w.provider(name).Seed(seed)
			w.must(err)
			return sandboxAt(name, id)
		}
		stray, foreign := seed(standin.Seed{Metadata: w.truth(ours).Metadata, UserID: s1.UserID}), seed(standin.Seed{UserID: s1.UserID})
		testenv.Eventually(t, "the stray to be metered past IDLE_PAUSE_AFTER", func() bool { return w.last(stray).TotalRunningMS > 4000 })
		equal(t, "its user", w.last(stray).UserID, s1.UserID)
		equal(t, "its state", w.truth(stray).State, standin.StateRunning)
		equal(t, "strays", w.consumer.Metric(fmt.Sprintf("sandmeter_stray_sandboxes{provider=%q}", name)), 1)

		w.OK(s1.TerminateAll())
		equal(t, "the foreign one", w.truth(foreign).State, standin.StateRunning)
		equal(t, "its readings", len(w.Readings(name, foreign.ID)), 0)
	})
}
