//go:build slow

package e2e

import (
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/sandmeter/sandmeter/internal/consumer/workspace/objects"
	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/stack/standin"
	"github.com/sandmeter/sandmeter/internal/test/testenv"
	"github.com/sandmeter/sandmeter/internal/test/testenv/rig"
)

// killAt kills the consumer at the first such call to a provider, and gives a function that waits for that and starts another.
func (w *world) killAt(provider string, call standin.Call) (replace func()) {
	victim := w.consumer
	kill := sync.OnceFunc(victim.Kill)
	w.provider(provider).SetFault(func(r standin.Request) standin.Fault {
		if r.Call == call {
			kill()
		}
		return standin.Fault{}
	})
	return func() {
		victim.Wait()
		w.provider(provider).SetFault(nil)
		w.consumer = w.Consumer()
	}
}

func (w *world) finishes(id string) events.Result {
	w.t.Helper()
	result := w.Result(id)
	if !result.OK {
		w.t.Fatalf("%s failed: %v", result.Op, result.Error)
	}
	return result
}

func TestAnotherConsumerFinishesACheckpointAndARestore(t *testing.T) {
	w := withStore(t, "ACK_WAIT=3s")
	first := w.OK(s1.Acquire(events.MIOSA)).Sandbox
	w.prints(s1, "seq 1000 | tee a >b", "")
	replace := w.killAt(events.MIOSA, standin.CallFiles)
	id := w.Send(checkpointOf(s1))
	replace()
	equal(t, "the files stored", w.finishes(id).Checkpoint.Files, 2)
	w.OK(s1.Release())

	replace = w.killAt(events.E2B, standin.CallUpload)
	id = w.Send(s2.Acquire(events.E2B))
	replace()
	second := w.finishes(id).Sandbox
	equal(t, "conflicts", len(w.restoredFrom(second, first, true).Conflicts), 0)
	w.prints(s2, "cat * | wc -l", "2000")
	w.waitOnly(second)
}

func TestFailedRestoreLeaksNoSandboxAndIsMadeUpLater(t *testing.T) {
	w := withStore(t)
	first := w.OK(s1.Acquire(events.MIOSA)).Sandbox
	w.prints(s1, "echo work >f", "")
	w.OK(s1.Release())
	testenv.Eventually(t, "the checkpoint at the release, which must not die with its consumer", func() bool {
		return w.consumer.Metric(`sandmeter_checkpoints_total{outcome="stored"}`) > 0
	})

	// Once the files are staged, the sandbox stops answering. Nobody can say how much of them it has.
	var staged sync.Map
	w.E2B.SetFault(func(r standin.Request) standin.Fault {
		if r.Call == standin.CallUpload {
			staged.Store(r.Sandbox, true)
		}
		if _, deaf := staged.Load(r.Sandbox); deaf && r.Call == standin.CallExec {
			return standin.Fault{Status: http.StatusInternalServerError}
		}
		return standin.Fault{}
	})
	w.consumer.Kill()
	w.consumer = w.Consumer(briefAcquire)
	w.refused(w.Do(s2.Acquire(events.E2B)), events.CodeProviderUnavailable)
	w.waitOnly(sandboxAt(events.E2B, "none"))

	// If the files cannot even be staged, home is untouched, and the session goes on without them.
	w.E2B.SetFault(failing(http.StatusBadRequest, standin.CallUpload))
	without := w.OK(laterSession("s3").Acquire(events.E2B)).Sandbox
	if without.Restored != nil || without.LeftBehind != first.Identity || without.CheckpointError == "" {
		t.Fatalf("the sandbox is %+v", without)
	}
	w.prints(laterSession("s3"), "ls; echo more >g", "")
	w.OK(laterSession("s3").Release())

	w.E2B.SetFault(nil)
	with := w.OK(laterSession("s4").Acquire(events.E2B)).Sandbox
	w.restoredFrom(with, first, true)
	equal(t, "checkpoint_error", w.prints(laterSession("s4"), "cat f g | xargs", "work more").CheckpointError, "")
	w.waitOnly(without)
}

func TestFullStoreStopsNoCommandAndKeepsTheLastCheckpoint(t *testing.T) {
	w := withStore(t, "WORKSPACE_NATS_BYTES=2MiB")
	first := w.OK(s1.Acquire(events.MIOSA)).Sandbox
	w.prints(s1, "echo kept >small", "")
	w.OK(checkpointOf(s1))
	w.prints(s1, "head -c 3000000 /dev/urandom >large", "")
	w.refused(w.Do(checkpointOf(s1)), events.CodeLimitExceeded)
	if why := w.prints(s1, "true", "").CheckpointError; !strings.Contains(why, "store is full") {
		t.Errorf("checkpoint_error is %q", why)
	}
	testenv.Eventually(t, "the metrics to show it", func() bool {
		return w.consumer.Metric("sandmeter_failing_checkpoints") == 1 && w.consumer.Metric("sandmeter_oldest_checkpoint_age_seconds") > 0 &&
			w.consumer.Metric(`sandmeter_checkpoints_total{outcome="store_full"}`) > 0
	})
	w.OK(other.Acquire(events.E2B))
	w.prints(other, "echo theirs >f", "")
	w.OK(checkpointOf(other))

	w.OK(s1.Release())
	w.restoredFrom(w.OK(s2.Acquire(events.E2B)).Sandbox, first, false)
	w.prints(s2, "ls", "small")
}

func TestAStoreThatHasLostTheCheckpointIsNamed(t *testing.T) {
	w := withStore(t)
	w.OK(s1.Acquire(events.MIOSA))
	w.prints(s1, "touch older", "")
	w.OK(checkpointOf(s1))
	w.must(w.JS.DeleteStream(t.Context(), objects.Stream))
	w.prints(s1, "touch newer", "")
	w.refused(w.Do(checkpointOf(s1)), events.CodeWorkspaceUnavailable)
	if why := w.prints(s1, "true", "").CheckpointError; !strings.Contains(why, "lost the latest checkpoint") {
		t.Errorf("checkpoint_error is %q", why)
	}
}

func TestWorkspacesKeepTheirFilesApartUntilTerminated(t *testing.T) {
	w := withStore(t, "FALLBACKS=e2b:miosa")
	in := func(workspace string, n string) rig.Session { return laterSession(workspace + n) }
	for _, name := range []string{"a", "b", "c"} {
		w.OK(acquireIn(in(name, "1"), name, events.E2B))
		w.prints(in(name, "1"), "touch "+name, "")
		w.OK(checkpointOf(in(name, "1")))
	}
	w.OK(&events.Terminate{Header: s1.In().Header, Workspace: "a"})
	latest := in("b", "1").ID
	w.OK(&events.Terminate{Header: s1.In().Header, SessionID: &latest})

	w.E2B.SetFault(failing(http.StatusServiceUnavailable))
	for name, want := range map[string]string{"a": "", "b": "", "c": "c"} {
		w.OK(acquireIn(in(name, "2"), name, events.MIOSA))
		w.prints(in(name, "2"), "ls", want)
	}
	equal(t, "where the first session falls back to", w.prints(in("c", "1"), "ls; touch newer", "c").Provider, events.MIOSA)
	w.OK(checkpointOf(in("c", "1")))
}

func TestTerminatingAnOlderSandboxKeepsTheCheckpoints(t *testing.T) {
	w := withStore(t)
	w.OK(s1.Acquire(events.MIOSA))
	w.prints(s1, "touch older", "")
	w.OK(s2.Acquire(events.E2B))
	w.prints(s2, "touch newer", "")
	w.OK(checkpointOf(s2))
	w.OK(&events.Terminate{Header: s1.In().Header, SessionID: &s1.ID})
	w.OK(s2.Release())
	w.OK(laterSession("s3").Acquire(events.MIOSA))
	w.prints(laterSession("s3"), "ls | xargs", "newer older")
}

func TestWhatIsWrittenAfterTheReleaseIsStoredBeforeThePause(t *testing.T) {
	w := withStore(t, "IDLE_PAUSE_AFTER=6s")
	first := w.OK(s1.Acquire(events.MIOSA)).Sandbox
	w.prints(s1, "touch early", "")
	// The checkpoint at the release has listed home by its first download, and the next cannot begin before that ends.
	home := w.MIOSA.Home(first.ID)
	writeLate := sync.OnceValue(func() error { return os.WriteFile(filepath.Join(home, "late"), nil, 0o644) })
	w.MIOSA.SetFault(func(r standin.Request) standin.Fault {
		if r.Call == standin.CallFiles && writeLate() != nil {
			t.Error(writeLate())
		}
		return standin.Fault{}
	})
	w.OK(s1.Release())
	w.waitState(first, standin.StatePaused)

	w.MIOSA.SetFault(failing(http.StatusServiceUnavailable))
	w.restoredFrom(w.OK(s2.Acquire(events.MIOSA)).Sandbox, first, true)
	w.prints(s2, "ls | xargs", "early late")
}
