//go:build slow

package e2e

import (
	"fmt"
	"net/http"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/stack/standin"
	"github.com/sandmeter/sandmeter/internal/stack/standin/e2b"
	"github.com/sandmeter/sandmeter/internal/stack/standin/miosa"
	"github.com/sandmeter/sandmeter/internal/test/testenv"
	"github.com/sandmeter/sandmeter/internal/test/testenv/rig"
)

func TestSlowPauseOutlastsItsClaimAndAShutdown(t *testing.T) {
	w := setup(t, "IDLE_PAUSE_AFTER=1s")
	w.E2B.Set(func(s *e2b.Switches) { s.KeepSnapshots, s.HangUpFailsPause, s.PauseDelay = true, true, 8*time.Second })
	box := w.OK(s1.Acquire(events.E2B)).Sandbox
	w.OK(s1.Exec("echo work > kept"))
	w.OK(s1.Release())
	testenv.Eventually(t, "the pause to begin", func() bool { return w.E2B.Count(standin.CallPause) > 0 })
	w.consumer.Signal(syscall.SIGTERM)
	equal(t, "the consumer's exit code", w.consumer.Wait(), 0)

	w.Consumer()
	w.waitMetered(box, events.StatePaused, time.Second)
	equal(t, "the sandbox", w.OK(s2.Acquire(events.E2B)).Sandbox.Identity, box.Identity)
	equal(t, "its file", w.file(box, "kept"), "work\n")
}

func TestPauseRefusedAsAlreadyDoneIsNotBelieved(t *testing.T) {
	w := setup(t, "IDLE_PAUSE_AFTER=1s", "METER_INTERVAL=1h")
	w.E2B.Set(func(s *e2b.Switches) { s.PauseRace = true })
	box := w.OK(s1.Acquire(events.E2B)).Sandbox
	w.OK(s1.Release())
	testenv.Eventually(t, "the pause to be tried again", func() bool { return w.E2B.Count(standin.CallPause) > 1 })
	w.E2B.Set(func(s *e2b.Switches) { s.PauseRace = false })
	w.waitMetered(box, events.StatePaused, time.Second)
}

func TestCapMovesNobodyWhoHasASandbox(t *testing.T) {
	onBoth(t, func(t *testing.T, name string) {
		w := setup(t, "FALLBACKS=miosa:e2b,e2b:miosa")
		if name == events.MIOSA {
			w.MIOSA.Set(func(s *miosa.Switches) { s.MaxRunning = 1 })
		} else {
			w.E2B.Set(func(s *e2b.Switches) { s.MaxRunning = 1 })
		}
		home := w.OK(s1.Acquire(name)).Sandbox
		for user := range 3 {
			equal(t, "fallback_from", w.OK(rig.Session{UserID: fmt.Sprint("u", user), ID: "s"}.Acquire(name)).Sandbox.FallbackFrom, name)
		}
		equal(t, "being skipped", w.consumer.Metric(`sandmeter_provider_skipped{provider="`+name+`"}`), 0)
		equal(t, "the sandbox", w.OK(s2.Acquire(name)).Sandbox.Identity, home.Identity)
	})
}

func TestLostSnapshotIsReplacedAndKept(t *testing.T) {
	onBoth(t, func(t *testing.T, name string) {
		w := setup(t, "IDLE_PAUSE_AFTER=1s")
		w.MIOSA.Set(func(s *miosa.Switches) { s.SnapshotMissing = http.StatusConflict })
		old := w.OK(s1.Acquire(name)).Sandbox
		w.OK(s1.Release())
		w.waitMetered(old, events.StatePaused, time.Second)
		w.must(map[string]func(string) error{events.MIOSA: w.MIOSA.MakeUnrestorable, events.E2B: w.E2B.MakeUnrestorable}[name](old.ID))

		kept := w.Do(keeping(s2))
		w.refused(kept, events.CodeWorkspaceUnavailable)
		equal(t, "retryable", kept.Error.Retryable, false)
		next := w.OK(s2.Acquire(name)).Sandbox
		equal(t, "the provider, and left_behind", [2]string{next.Provider, next.LeftBehind}, [2]string{name, old.Identity})
		equal(t, "the old sandbox", w.truth(old).State, standin.StatePaused)
	})
}

func TestCrashedAgentIsMendedByOneRestart(t *testing.T) {
	w := setup(t)
	box := w.OK(s1.Acquire(events.MIOSA)).Sandbox
	w.OK(s1.Exec("echo work > kept"))
	w.must(w.MIOSA.CrashAgent(box.ID))
	equal(t, "the sandbox", w.OK(s2.Acquire(events.MIOSA)).Sandbox.Identity, box.Identity)
	equal(t, "its file, for the earlier session", w.OK(s1.Exec("cat kept")).Exec.Stdout, "work\n")
	equal(t, "restarts", w.MIOSA.Count(standin.CallRestart), 1)
}

func TestRemovedHomeIsNoDeadEnd(t *testing.T) {
	w := setup(t)
	box := w.OK(s1.Acquire(events.E2B)).Sandbox
	w.must(os.RemoveAll(w.E2B.Home(box.ID)))
	w.OK(s2.Acquire(events.E2B))
	equal(t, "the output", w.OK(s2.Exec("echo hi > ~/f; cat ~/f")).Exec.Stdout, "hi\n")
}

func TestBackgroundCommandOutlivesThePlansLongestRun(t *testing.T) {
	w := setup(t)
	box := w.OK(s1.Acquire(events.E2B)).Sandbox
	background := s1.Exec(untilGo + "; echo done > ended")
	background.Background = true
	w.ended(w.Do(background), events.StatusRunning)
	w.E2B.Set(func(s *e2b.Switches) { s.PauseRunsAt = 2 * time.Second })
	w.must(w.E2B.Pause(box.ID))
	testenv.Eventually(t, "two runs more", func() bool { return w.E2B.Count(standin.CallResume) >= 2 })
	w.letGo(box)
	testenv.Eventually(t, "the command to end", func() bool { return w.file(box, "ended") == "done\n" })
}
