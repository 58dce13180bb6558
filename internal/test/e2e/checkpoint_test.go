package e2e

import (
	"context"
	"errors"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/sandmeter/sandmeter/internal/consumer/workspace/objects"
	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/stack/standin"
	"github.com/sandmeter/sandmeter/internal/test/testenv"
	"github.com/sandmeter/sandmeter/internal/test/testenv/rig"
)

// withStore takes no checkpoint by the clock, unless env says so.
func withStore(t *testing.T, env ...string) *world {
	t.Helper()
	return setup(t, append([]string{"WORKSPACE_STORE=nats", "CHECKPOINT_INTERVAL=1h", "ACK_WAIT=10s", "ACQUIRE_TIMEOUT=2m"}, env...)...)
}

func laterSession(id string) rig.Session { return rig.Session{UserID: s1.UserID, ID: id} }

func checkpointOf(s rig.Session) *events.Checkpoint { return &events.Checkpoint{InSandbox: s.Box()} }

// prints runs a command that must succeed with this output.
func (w *world) prints(s rig.Session, command, want string) *events.Sandbox {
	w.t.Helper()
	result := w.OK(s.Exec(command))
	if got := w.ended(result, events.StatusExited); strings.TrimSpace(got.Stdout+got.Stderr) != want {
		w.t.Fatalf("%s printed %q and %q, want %q", command, got.Stdout, got.Stderr, want)
	}
	return result.Sandbox
}

// restoredFrom checks what a result says of its files.
func (w *world) restoredFrom(box, from *events.Sandbox, complete bool) *events.Restored {
	w.t.Helper()
	leftBehind := from.Identity
	if complete {
		leftBehind = ""
	}
	if r := box.Restored; r == nil || r.From != from.Identity || r.Complete != complete || box.LeftBehind != leftBehind {
		w.t.Fatalf("got restored %+v, left_behind %q and checkpoint_error %q; want from %s with complete %t", r, box.LeftBehind, box.CheckpointError, from.Identity, complete)
	}
	return box.Restored
}

func (w *world) storeState() jetstream.StreamState {
	w.t.Helper()
	stream, err := w.JS.Stream(context.Background(), objects.Stream)
	if errors.Is(err, jetstream.ErrStreamNotFound) {
		return jetstream.StreamState{}
	}
	w.must(err)
	return stream.CachedInfo().State
}

func (w *world) waitCheckpoints(outcome string, more float64) {
	w.t.Helper()
	series := `sandmeter_checkpoints_total{outcome="` + outcome + `"}`
	want := w.consumer.Metric(series) + more
	testenv.Eventually(w.t, "checkpoints that are "+outcome, func() bool { return w.consumer.Metric(series) >= want })
}

func TestFilesSurviveAnOutageAndComeBack(t *testing.T) {
	w := withStore(t, "CHECKPOINT_INTERVAL=1s")
	first := w.OK(s1.Acquire(events.MIOSA)).Sandbox
	w.prints(s1, "mkdir src; echo one | tee src/{edited,both,deleted} >/dev/null", "")
	written := time.Now()
	w.waitCheckpoints("unchanged", 2)

	w.MIOSA.SetFault(failing(http.StatusServiceUnavailable))
	w.waitCheckpoints("unreachable", 1)
	// No checkpoint has this edit.
	w.putFile(first, "src/both", "miosa\n")
	second := w.prints(s1, "cd src; cat * | xargs; echo two >edited; echo e2b >both; rm deleted", "one one one")
	equal(t, "the provider", second.Provider, events.E2B)
	if at := w.restoredFrom(second, first, false).CheckpointAt; at.Before(written.Add(-time.Second)) || at.After(time.Now()) {
		t.Errorf("the checkpoint is said to be from %s, and the files were written at %s", at, written)
	}
	cost := w.OK(s1.Release())
	if costOf(cost, first).AmountMicros == 0 || costOf(cost, second).AmountMicros == 0 {
		t.Errorf("the session's cost is %+v, want a charge for both sandboxes", cost.Cost)
	}

	w.MIOSA.SetFault(nil)
	back := w.OK(s2.Acquire(events.MIOSA)).Sandbox
	equal(t, "the sandbox after the outage", back.Identity, first.Identity)
	conflicts := w.restoredFrom(back, second, true).Conflicts
	if len(conflicts) != 1 {
		t.Fatalf("conflicts are %q, want one", conflicts)
	}
	w.prints(s2, "cat src/edited src/both "+conflicts[0]+" | xargs; ls src | wc -l", "two miosa e2b\n3")

	equal(t, "sandboxes destroyed", w.OK(s2.TerminateAll()).Terminated.Killed, 2)
	testenv.Eventually(t, "the store to be empty", func() bool { return w.storeState().Msgs == 0 })
	if again := w.OK(laterSession("s3").Acquire(events.E2B)).Sandbox; again.Restored != nil || again.LeftBehind != "" {
		t.Errorf("after a terminate the sandbox is %+v", again)
	}
	w.prints(laterSession("s3"), "ls", "")
}

func TestCheckpointCommandAndItsLimits(t *testing.T) {
	w := withStore(t, "WORKSPACE_MAX_BYTES=1MiB")
	first := w.OK(s1.Acquire(events.MIOSA)).Sandbox
	w.prints(s1, "printf 12345 >f; ln -s f link", "")
	if got := w.OK(checkpointOf(s1)).Checkpoint; got.Files != 2 || got.Bytes != 5 || got.StoredBytes == 0 {
		t.Errorf("the first checkpoint is %+v", got)
	}
	requests, stored := w.MIOSA.Count(standin.CallExec, standin.CallFiles, standin.CallUpload), w.storeState().LastSeq
	if got := w.OK(checkpointOf(s1)).Checkpoint; got.Files != 2 || got.StoredBytes != 0 {
		t.Errorf("the checkpoint of no change is %+v", got)
	}
	equal(t, "its requests", w.MIOSA.Count(standin.CallExec, standin.CallFiles, standin.CallUpload)-requests, 1)
	equal(t, "its writes to the store", w.storeState().LastSeq, stored)

	w.prints(s1, "head -c 2000000 /dev/zero >big", "")
	w.refused(w.Do(checkpointOf(s1)), events.CodeLimitExceeded)
	if why := w.prints(s1, "echo still works", "still works").CheckpointError; !strings.Contains(why, "WORKSPACE_MAX_BYTES") {
		t.Errorf("checkpoint_error is %q", why)
	}
	fresh := s1.Acquire("")
	fresh.Fresh = true
	w.refused(w.Do(fresh), events.CodeLimitExceeded)
	w.waitOnly(first)
	equal(t, "the sandbox after that", w.prints(s1, "echo big >.sandmeterignore", "").Identity, first.Identity)
	equal(t, "checkpoint_error once it fits", w.OK(checkpointOf(s1)).Sandbox.CheckpointError, "")

	w.prints(s1, "printf 6 >>f", "")
	fresh.ID = ""
	second := w.OK(fresh).Sandbox
	w.restoredFrom(second, first, true)
	equal(t, "the boot", second.Boot, events.BootCreated)
	w.prints(s1, "cat link", "123456")
	w.waitState(first, standin.StatePaused)
}

// waitOnly waits until no other sandbox is left at a sandbox's provider.
func (w *world) waitOnly(box *events.Sandbox) {
	w.t.Helper()
	testenv.Eventually(w.t, "every other sandbox to be destroyed", func() bool {
		return !slices.ContainsFunc(w.provider(box.Provider).Sandboxes(), func(s standin.Sandbox) bool {
			return s.ID != box.ID && s.State != standin.StateDestroyed
		})
	})
}

func TestWithoutAStoreNothingIsCheckpointed(t *testing.T) {
	w := setup(t)
	first := w.OK(s1.Acquire(events.MIOSA)).Sandbox
	w.refused(w.Do(checkpointOf(s1)), events.CodeInvalidCommand)
	w.OK(s1.Release())
	if next := w.OK(s2.Acquire(events.E2B)).Sandbox; next.Restored != nil || next.LeftBehind != first.Identity {
		t.Errorf("the next sandbox is %+v", next)
	}
	if _, err := w.JS.Stream(t.Context(), objects.Stream); !errors.Is(err, jetstream.ErrStreamNotFound) {
		t.Errorf("looking for the store's stream gives %v", err)
	}
}
