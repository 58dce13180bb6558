package e2e

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/standin"
	"github.com/sandmeter/sandmeter/internal/testenv"
)

func TestMiosaChargeSurvivesFallback(t *testing.T) {
	t.Parallel()
	for name, mode := range map[string]standin.UsageMode{"reads fail": standin.UsageFails, "reads hang": standin.UsageHangs} {
		for how, breakIt := range map[string]func(*standin.MIOSA, string) error{"broken": (*standin.MIOSA).Break, "gone": (*standin.MIOSA).Kill} {
			t.Run(name+" and the sandbox is "+how, func(t *testing.T) {
				w := setup(t)
				w.Settler()
				w.MIOSA.Set(func(s *standin.MIOSASwitches) { s.Usage = mode })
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
