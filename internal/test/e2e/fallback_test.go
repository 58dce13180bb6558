package e2e

import (
	"encoding/json"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/sandmeter/sandmeter/internal/consumer/store"
	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/stack/standin"
	"github.com/sandmeter/sandmeter/internal/stack/standin/miosa"
	"github.com/sandmeter/sandmeter/internal/stack/standin/posthog"
	"github.com/sandmeter/sandmeter/internal/test/testenv"
	"github.com/sandmeter/sandmeter/internal/test/testenv/rig"
)

func TestMiosaChargeSurvivesFallback(t *testing.T) {
	t.Parallel()
	for name, mode := range map[string]miosa.UsageMode{"reads fail": miosa.UsageFails, "reads hang": miosa.UsageHangs} {
		for how, breakIt := range map[string]func(*miosa.Server, string) error{"broken": (*miosa.Server).Break, "gone": (*miosa.Server).Kill} {
			t.Run(name+" and the sandbox is "+how, func(t *testing.T) {
				w := setup(t)
				w.Settler()
				w.MIOSA.Set(func(s *miosa.Switches) { s.Usage = mode })
				first := w.OK(s1.Acquire("")).Sandbox
				equal(t, "the first provider", first.Provider, events.MIOSA)
				equal(t, "the reason", first.SelectionReason, events.ReasonRollout)
				w.ended(w.Do(s1.Exec("sleep 0.3")), events.StatusExited)

				w.MIOSA.SetFault(failing(http.StatusServiceUnavailable, standin.CallCreate))
				w.must(breakIt(w.MIOSA, first.ID))
				result := w.Do(s1.Exec("sleep 0.2; echo moved; exit 7"))

				exec, second := w.ended(result, events.StatusExited), result.Sandbox
				equal(t, "stdout", exec.Stdout, "moved\n")
				equal(t, "the exit code", *exec.ExitCode, 7)
				equal(t, "the second provider", second.Provider, events.E2B)
				equal(t, "fallback_from", second.FallbackFrom, events.MIOSA)
				equal(t, "left_behind", second.LeftBehind, first.Identity)
				onMIOSA, onE2B := costOf(result, first).AmountMicros, costOf(result, second).AmountMicros
				if onMIOSA <= 0 || onE2B <= 0 || result.Cost.TotalMicros != onMIOSA+onE2B {
					t.Fatalf("the cost is %+v; want a charge for each sandbox", result.Cost)
				}

				released := w.OK(s1.Release())
				testenv.Eventually(t, "the ledger to hold both charges", func() bool {
					const query = "SELECT amount_micros FROM ledger.session_totals WHERE sandbox_id = $1 AND session_id = 's1'"
					return w.number(query, first.ID) == int64(onMIOSA) && w.number(query, second.ID) == int64(costOf(released, second).AmountMicros)
				})
				equal(t, "gaps", w.number("SELECT count(*) FROM ledger.gaps"), 0)
				testenv.Eventually(t, "the failed reads to be logged and counted", func() bool {
					return w.consumer.Metric("sandmeter_usage_read_failures_total") > 0 && strings.Contains(w.consumer.Output(), "usage read failed")
				})
				equal(t, "fallbacks", w.consumer.Metric("sandmeter_fallbacks_total"), 1)
			})
		}
	}
}

func TestTwentyParallelAcquiresMakeOneSandbox(t *testing.T) {
	onBoth(t, func(t *testing.T, name string) {
		w := setup(t)
		w.Consumer()
		var ids []string
		for i := range 20 {
			c := s1.Acquire(name)
			c.SessionID = fmt.Sprint("s", i)
			ids = append(ids, w.Send(c))
		}
		boots := map[events.Boot]int{}
		for _, id := range ids {
			result := w.Result(id)
			if !result.OK {
				t.Fatal(result.Error)
			}
			equal(t, "the sandbox", result.Sandbox.ID, w.provider(name).Sandboxes()[0].ID)
			boots[result.Sandbox.Boot]++
		}
		equal(t, "sandboxes", len(w.MIOSA.Sandboxes())+len(w.E2B.Sandboxes()), 1)
		equal(t, "sessions that created it", boots[events.BootCreated], 1)
	})
}

func TestHungUsageReadNeverDelaysACommand(t *testing.T) {
	w := setup(t)
	w.MIOSA.SetFault(faulty(standin.Fault{Hang: true}, standin.CallUsage))
	// Each release starts a read, which fails only by its timeout. So a command that is
	// sent after a read has begun, and ends before that has failed, did not wait for it.
	sessions := 0
	fresh := func() rig.Session {
		sessions++
		s := rig.Session{UserID: fmt.Sprint("u", sessions), ID: "s"}
		w.OK(s.Acquire(events.MIOSA))
		return s
	}
	for _, command := range []func(rig.Session) events.Command{
		func(s rig.Session) events.Command { return s.Acquire(events.MIOSA) },
		func(s rig.Session) events.Command { return s.Exec("true") },
		func(s rig.Session) events.Command { return s.Usage() },
		func(s rig.Session) events.Command { return s.Release() },
	} {
		testenv.Eventually(t, "a command to finish while a read hangs", func() bool {
			stayer := fresh()
			leaver := rig.Session{UserID: stayer.UserID, ID: "leaver"}
			box := w.OK(leaver.Acquire(events.MIOSA)).Sandbox
			w.OK(leaver.Release())
			testenv.Eventually(t, "a read to begin", func() bool {
				return slices.ContainsFunc(w.MIOSA.Requests(), func(r standin.Request) bool { return r.Call == standin.CallUsage && r.Sandbox == box.ID })
			})
			w.OK(command(stayer))
			return !strings.Contains(w.consumer.Output(), `own clock" provider=miosa sandbox_id=`+box.ID)
		})
	}
	testenv.Eventually(t, "the reads to fail", func() bool { return strings.Contains(w.consumer.Output(), `own clock" provider=miosa sandbox_id=`) })
}

func TestFallbackAtAcquireIsReportedToPostHog(t *testing.T) {
	w := setup(t)
	w.MIOSA.Set(func(s *miosa.Switches) { s.NoCredit = true })
	box := w.OK(s1.Acquire("")).Sandbox
	equal(t, "the provider", box.Provider, events.E2B)
	equal(t, "the reason", box.SelectionReason, events.ReasonRollout)
	equal(t, "the template", box.Capabilities.Template, "base")
	equal(t, "the memory", box.Capabilities.MemoryMB, 512)

	// The session stays on E2B even when it needs another sandbox, and nothing here asks for the flag.
	w.MIOSA.Set(func(s *miosa.Switches) { s.NoCredit = false })
	w.OK(s1.Exec("true"))
	equal(t, "the boot of a renewal", w.OK(s1.Acquire("")).Sandbox.Boot, events.BootReused)
	w.must(w.E2B.Kill(box.ID))
	next := w.OK(s1.Exec("true")).Sandbox
	equal(t, "the next provider", next.Provider, events.E2B)
	equal(t, "left_behind", next.LeftBehind, box.Identity)
	equal(t, "flag calls", len(w.PostHog.FlagCalls()), 1)

	testenv.Eventually(t, "PostHog's events", func() bool { return len(w.PostHog.Events()) >= 5 })
	for name, want := range map[string]posthog.Properties{
		"miosa_cloud_sandbox_rollout_exposed": {"variant": "miosa"},
		"cloud_sandbox_provider_fallback":     {"from_provider": "miosa", "to_provider": "e2b", "error_code": "quota"},
		"cloud_sandbox_acquisition_failed":    {"provider": "miosa", "error_code": "quota"},
		"cloud_sandbox_acquisition_completed": {
			"preferred_provider": "miosa", "sandbox_provider": "e2b", "provider_selection_reason": "miosa_rollout",
			"fallback_used": true, "sandbox_boot_path": "created",
		},
	} {
		got := w.PostHog.Events(name)[0]
		equal(t, "the person", got.DistinctID, s1.UserID)
		for key, value := range want {
			equal(t, name+"'s "+key, got.Properties[key], value)
		}
	}
	equal(t, "exposures", len(w.PostHog.Events("miosa_cloud_sandbox_rollout_exposed")), 1)
}

func TestE2BDoesNotFallBack(t *testing.T) {
	w := setup(t)
	w.E2B.SetFault(failing(http.StatusServiceUnavailable, standin.CallCreate))
	result := w.Do(s1.Acquire(events.E2B))
	w.refused(result, events.CodeProviderUnavailable)
	equal(t, "retryable", result.Error.Retryable, true)
	equal(t, "MIOSA's sandboxes", len(w.MIOSA.Sandboxes()), 0)
	w.refused(w.Do(s1.Usage()), events.CodeSessionNotFound)
}

func TestNobodyLosesFilesSilently(t *testing.T) {
	w := setup(t)
	home := w.OK(s1.Acquire("")).Sandbox
	w.OK(s1.Release())

	w.PostHog.SetFlag(rig.Flag, false)
	box := w.OK(keeping(s2)).Sandbox
	equal(t, "the kept sandbox", box.Identity, home.Identity)
	equal(t, "the reason", box.SelectionReason, events.ReasonWorkspaceKept)

	free := rig.Session{UserID: s1.UserID, ID: "free"}
	moved := w.OK(free.Acquire("")).Sandbox
	equal(t, "left_behind", moved.LeftBehind, home.Identity)

	w.must(w.MIOSA.Kill(home.ID))
	w.refused(w.Do(s2.Exec("true")), events.CodeWorkspaceUnavailable)
	equal(t, "MIOSA's sandboxes", len(w.MIOSA.Sandboxes()), 1)

	w.must(w.E2B.Kill(moved.ID))
	approved := free.Exec("touch ~/ran")
	approved.ExpectSandbox = moved.Identity
	result := w.Do(approved)
	w.refused(result, events.CodeSandboxChanged)
	equal(t, "left_behind", result.Sandbox.LeftBehind, moved.Identity)
	equal(t, "the files of the new sandbox", w.OK(free.Exec("ls")).Exec.Stdout, "")
}

func TestBreakerSkipsAFailingProviderUntilItIsEnabled(t *testing.T) {
	w := setup(t)
	w.MIOSA.Set(func(s *miosa.Switches) { s.NoCredit = true })
	user := 0
	acquire := func() *events.Sandbox {
		user++
		return w.OK(rig.Session{UserID: fmt.Sprint("u", user), ID: "s"}.Acquire(events.MIOSA)).Sandbox
	}
	for range 4 {
		equal(t, "fallback_from", acquire().FallbackFrom, events.MIOSA)
	}
	equal(t, "creates at MIOSA", w.MIOSA.Count(standin.CallCreate), 3)

	w.MIOSA.Set(func(s *miosa.Switches) { s.NoCredit = false })
	const skipped = `sandmeter_provider_skipped{provider="miosa"}`
	for _, c := range []struct {
		drained  bool
		skipped  float64
		provider string
	}{{false, 0, events.MIOSA}, {true, 1, events.E2B}} {
		w.must(store.OpenSwitches(w.JS).SetDrained(t.Context(), events.MIOSA, c.drained))
		testenv.Eventually(t, "the switch to be seen", func() bool { return w.consumer.Metric(skipped) == c.skipped })
		equal(t, "the provider", acquire().Provider, c.provider)
	}
	healthy := rig.Session{UserID: "u5", ID: "s"}
	equal(t, "a healthy session's provider", w.OK(healthy.Exec("true")).Sandbox.Provider, events.MIOSA)
}

func TestUnrestorableSandboxIsKeptAndOpensNoBreaker(t *testing.T) {
	w := setup(t, "IDLE_PAUSE_AFTER=1s")
	old := w.OK(s1.Acquire(events.MIOSA)).Sandbox
	w.OK(s1.Release())
	w.waitState(old, standin.StatePaused)
	w.must(w.MIOSA.MakeUnrestorable(old.ID))
	for range 4 {
		w.refused(w.Do(keeping(s2)), events.CodeWorkspaceUnavailable)
	}
	next := w.OK(s2.Acquire(events.MIOSA)).Sandbox
	equal(t, "the provider", next.Provider, events.MIOSA)
	equal(t, "left_behind", next.LeftBehind, old.Identity)
	w.OK(s2.Release())
	w.waitState(next, standin.StatePaused)
	equal(t, "the old sandbox", w.truth(old).State, standin.StatePaused)
}

func TestFailedLookupIsNotAbsence(t *testing.T) {
	w := setup(t, "IDLE_PAUSE_AFTER=1s")
	box := w.OK(s1.Acquire(events.MIOSA)).Sandbox
	w.OK(s1.Release())
	w.waitMetered(box, events.StatePaused, time.Second)

	w.MIOSA.SetFault(failing(http.StatusInternalServerError, standin.CallGet, standin.CallFind, standin.CallList))
	equal(t, "the provider", w.OK(s2.Acquire(events.MIOSA)).Sandbox.Provider, events.E2B)
	equal(t, "MIOSA's sandboxes", len(w.MIOSA.Sandboxes()), 1)

	// Losing the race to resume it is no failure either.
	w.MIOSA.SetFault(nil)
	w.MIOSA.Set(func(s *miosa.Switches) { s.ResumeRace = true })
	back := w.OK(rig.Session{UserID: s1.UserID, ID: "s3"}.Acquire(events.MIOSA)).Sandbox
	equal(t, "the sandbox", back.Identity, box.Identity)
	equal(t, "its boot", back.Boot, events.BootResumed)
}

func TestMiosaSandboxInheritsNothingAndNamesItsUser(t *testing.T) {
	w := setup(t)
	var body struct {
		NoEnv  bool   `json:"no_env"`
		UserID string `json:"external_user_id"`
	}
	w.must(json.Unmarshal(w.truth(w.OK(s1.Acquire(events.MIOSA)).Sandbox).CreateBody, &body))
	if !body.NoEnv || body.UserID != s1.UserID {
		t.Fatalf("it was created with %+v", body)
	}
}
