package e2e

import (
	"fmt"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/stack/standin"
	"github.com/sandmeter/sandmeter/internal/test/testenv"
)

// inTwoHalves notes that it ran, prints, waits for letGo, prints more and exits with 7.
const inTwoHalves = `echo ran >> runs; seq 1 20000; ` + untilGo + `; seq 20001 40000; echo late >&2; touch ended; exit 7`

// wantWhole checks the result and the stored output of inTwoHalves.
func (w *world) wantWhole(id string, box *events.Sandbox) {
	w.t.Helper()
	exec := w.ended(w.Result(id), events.StatusExited)
	var want strings.Builder
	for i := range 40000 {
		fmt.Fprintln(&want, i+1)
	}
	stdout, stderr := w.Output(id)
	equal(w.t, "the exit code", *exec.ExitCode, 7)
	equal(w.t, "stdout being whole", stdout == want.String() && exec.StdoutBytes == int64(len(stdout)), true)
	equal(w.t, "the result's head and tail", strings.HasPrefix(exec.Stdout, "1\n2\n") && strings.HasSuffix(exec.Stdout, "\n40000\n"), true)
	equal(w.t, "stderr", stderr, "late\n")
	equal(w.t, "the runs", w.file(box, "runs"), "ran\n")
}

func TestExecIsTakenOverAfterAKill(t *testing.T) {
	onBoth(t, func(t *testing.T, name string) {
		w := setup(t)
		box := w.OK(s1.Acquire(name)).Sandbox
		id := w.started(s1.Exec(inTwoHalves))
		w.consumer.Kill()
		// It prints its second half and ends while no consumer is alive.
		w.letGo(box)
		testenv.Eventually(t, "the command to end", func() bool { return w.file(box, "../spool/"+id+"/exit_code") != "" })
		w.Consumer()
		w.wantWhole(id, box)
	})
}

func TestRunningExecKeepsItsSessionThroughAnOutage(t *testing.T) {
	w := setup(t, "SESSION_LEASE=2s")
	box := w.OK(s1.Acquire("")).Sandbox
	id := w.started(s1.Exec(inTwoHalves))
	w.consumer.Kill()
	w.waitRan(box, 5*time.Second)
	next := w.Consumer()
	testenv.Eventually(t, "the takeover", func() bool { return next.Metric("sandmeter_takeovers_total") > 0 })
	w.letGo(box)
	w.wantWhole(id, box)
}

// ACK_WAIT is longer than the test would wait, so only a hand-over can finish the command.
func TestExecIsHandedOverOnSIGTERM(t *testing.T) {
	w := setup(t, "ACK_WAIT=10m")
	box := w.OK(s1.Acquire("")).Sandbox
	id := w.started(s1.Exec(inTwoHalves))
	// More hand-overs than a command survives crashes.
	for range 10 {
		next := w.Consumer()
		w.consumer.Signal(syscall.SIGTERM)
		equal(t, "the exit code", w.consumer.Wait(), 0)
		w.consumer = next
		testenv.Eventually(t, "the hand-over", func() bool { return next.Metric("sandmeter_takeovers_total") > 0 })
	}
	w.letGo(box)
	w.wantWhole(id, box)
}

func TestFrozenConsumerChangesNothingWhenItWakes(t *testing.T) {
	onBoth(t, func(t *testing.T, name string) {
		w := setup(t)
		box := w.OK(s1.Acquire(name)).Sandbox
		running, buffered := s1.Exec(inTwoHalves), s1.Exec("echo ran >> second")
		running.ID, buffered.ID = "running", "buffered"
		seen := w.Watch("sandbox.result.*")
		w.started(running)
		w.consumer.Signal(syscall.SIGSTOP)
		w.Send(buffered)
		next := w.Consumer()
		w.letGo(box)
		w.wantWhole(running.ID, box)
		w.ended(w.Result(buffered.ID), events.StatusExited)

		w.consumer.Signal(syscall.SIGCONT)
		next.Kill()
		w.OK(s1.Exec("true"))
		testenv.Eventually(t, "the woken consumer to finish", func() bool { return w.consumer.Metric("sandmeter_running_commands") == 0 })
		w.wantWhole(running.ID, box)
		equal(t, "the second command's runs", w.file(box, "second"), "ran\n")
		results, _, err := seen.Pending()
		w.must(err)
		equal(t, "results published", results, 3)
	})
}

func TestFrozenConsumerDoesNotMoveAHealthySession(t *testing.T) {
	w := setup(t, briefAcquire)
	box := w.OK(s1.Acquire(events.MIOSA)).Sandbox
	probes := w.MIOSA.Count(standin.CallExec)
	w.MIOSA.SetFault(once(standin.Fault{Hang: true}, standin.CallExec))
	id := w.Send(s1.Acquire(events.MIOSA))
	testenv.Eventually(t, "the probe", func() bool { return w.MIOSA.Count(standin.CallExec) > probes })
	w.consumer.Signal(syscall.SIGSTOP)
	w.Consumer()
	equal(t, "the sandbox", w.Result(id).Sandbox.Identity, box.Identity)
	w.waitRan(box, briefAcquireTimeout)

	w.consumer.Signal(syscall.SIGCONT)
	testenv.Eventually(t, "the woken consumer to finish", func() bool { return w.consumer.Metric("sandmeter_running_commands") == 0 })
	equal(t, "the sandbox", w.OK(s1.Usage()).Sandbox.Identity, box.Identity)
	equal(t, "E2B's sandboxes", len(w.E2B.Sandboxes()), 0)
}

func TestCommandThatKeepsCrashingItsHandlerEndsInAResult(t *testing.T) {
	w := setup(t, "ACK_WAIT=1s")
	box := w.OK(s1.Acquire("")).Sandbox
	id := w.started(s1.Exec(inTwoHalves))
	answered := func() bool { return len(w.Messages(events.StreamResults, events.ResultSubject(id))) > 0 }
	for crashes := 0; !answered(); crashes++ {
		if crashes > 30 {
			t.Fatal("it is still being delivered")
		}
		w.consumer.Kill()
		w.consumer = w.Consumer()
		testenv.Eventually(t, "the takeover", func() bool { return w.consumer.Metric("sandmeter_takeovers_total") > 0 || answered() })
	}
	w.refused(w.Result(id), events.CodeOutcomeUnknown)
	equal(t, "the runs", w.file(box, "runs"), "ran\n")
}

func TestRepeatRunsNothingAndPublishesNothing(t *testing.T) {
	w := setup(t)
	w.Consumer()
	box := w.OK(s1.Acquire("")).Sandbox
	c := s1.Exec(inTwoHalves)
	c.ID = "once"
	seen := w.Watch(events.ResultSubject(c.ID))
	for range 10 {
		w.Send(c)
	}
	w.letGo(box)
	w.wantWhole(c.ID, box)
	// The same command, spelt another way.
	w.Publish(events.OpExec, fmt.Appendf(nil, `{"command": %q, "session_id": "s1", "user_id": %q, "id": "once"}`, c.Command, s1.UserID))
	w.waitQueueEmpty()
	published, _, err := seen.Pending()
	w.must(err)
	equal(t, "results published", published, 1)

	w.NATS.Restart()
	w.Send(c)
	c.Command = "echo ran >> runs"
	w.Send(c)
	w.waitQueueEmpty()
	w.wantWhole(c.ID, box)
	letters := w.Messages(events.StreamDead, "sandbox.dead.>")
	if len(letters) != 1 || !strings.Contains(string(letters[0].Data), `"echo ran >> runs"`) {
		t.Fatalf("the dead letters are %v; want the different command alone", letters)
	}
}

func TestSilentStreamIsReattached(t *testing.T) {
	onBoth(t, func(t *testing.T, name string) {
		w := setup(t)
		box := w.OK(s1.Acquire(name)).Sandbox
		id := w.started(s1.Exec(inTwoHalves))
		w.provider(name).SilenceStreams()
		w.letGo(box)
		w.wantWhole(id, box)
	})
}
