package e2e

import (
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/stack/standin"
	"github.com/sandmeter/sandmeter/internal/stack/standin/miosa"
	"github.com/sandmeter/sandmeter/internal/test/testenv"
)

const dollar = 100 * events.Cent

func TestCostRisesToMiosasFigure(t *testing.T) {
	w := setup(t)
	w.Settler()
	w.MIOSA.Set(func(s *miosa.Switches) { s.UsageExtraCents = 200 })
	box := w.OK(s1.Acquire(events.MIOSA)).Sandbox
	w.OK(s1.Release())
	testenv.Eventually(t, "the session's cost and the ledger to rise", func() bool {
		return w.OK(s1.Usage()).Cost.TotalMicros >= 2*dollar && w.ledgerTotal(box) >= 2*dollar
	})
	w.OK(s1.TerminateAll())
	w.waitMetered(box, events.StateDestroyed, time.Second)
	if total := w.last(box).TotalMicros; total > 2*dollar+2*events.Cent {
		t.Fatalf("the total is %d: the figure was charged more than once", total)
	}
}

func TestFrozenFigureIsNotZero(t *testing.T) {
	w := setup(t)
	w.MIOSA.Set(func(s *miosa.Switches) { s.Usage = miosa.UsageFlat })
	box := w.OK(s1.Acquire(events.MIOSA)).Sandbox
	w.waitRan(box, 3*time.Second)
	w.OK(s1.TerminateAll())
	w.waitMetered(box, events.StateDestroyed, time.Second)
	last := w.last(box)
	equal(t, "the total", int64(last.TotalMicros), (last.TotalRunningMS*89_262+1_800_000)/3_600_000)
	equal(t, "the reported figure", *last.ReportedMicros, 0)
}

func TestSessionsSplitASandboxAndIdleTimeGoesToTheUser(t *testing.T) {
	onBoth(t, func(t *testing.T, name string) {
		w := setup(t, "IDLE_PAUSE_AFTER=1s")
		w.Settler()
		labelled := s2.Acquire(name)
		labelled.Labels = events.Labels{"org": "acme"}
		box := w.OK(s1.Acquire(name)).Sandbox
		w.OK(labelled)
		w.waitRan(box, time.Second)
		first, second := w.OK(s1.Release()).Cost, w.OK(s2.Release()).Cost
		w.waitMetered(box, events.StatePaused, time.Second)
		testenv.Eventually(t, "the ledger to catch up", func() bool { return w.ledgerTotal(box) == w.last(box).TotalMicros })

		idle := w.number(`SELECT sum(amount_micros) FROM ledger.entries WHERE kind = 'idle' AND session_id IS NULL AND labels->>'org' = 'acme'`)
		if idle <= 0 || first.TotalMicros <= 0 || second.TotalMicros <= 0 {
			t.Fatalf("the sessions cost %d and %d, and idle time %d", first.TotalMicros, second.TotalMicros, idle)
		}
		inSessions := w.number(`SELECT sum(amount_micros) FROM ledger.entries WHERE session_id IS NOT NULL`)
		equal(t, "the sessions' entries", events.Micros(inSessions), w.OK(s1.Usage()).Cost.TotalMicros+w.OK(s2.Usage()).Cost.TotalMicros)
		equal(t, "gaps", w.number("SELECT count(*) FROM ledger.gaps"), 0)
	})
}

func TestChangesWhileEveryConsumerIsDownAreMetered(t *testing.T) {
	onBoth(t, func(t *testing.T, name string) {
		t.Parallel()
		for what, state := range map[string]events.State{"pause": events.StatePaused, "kill": events.StateDestroyed, "pause and wake": events.StateDestroyed, "wake": events.StateDestroyed} {
			t.Run(what, func(t *testing.T) {
				w := setup(t)
				p, box := w.provider(name), w.OK(s1.Acquire(name)).Sandbox
				if what == "wake" {
					w.must(p.Pause(box.ID))
					w.waitMetered(box, events.StatePaused, time.Second)
				}
				w.consumer.Kill()

				// The time that passes here is the subject of the test.
				const unseen = 4 * time.Second
				for step := range strings.SplitSeq(what, " and ") {
					time.Sleep(unseen / 2)
					w.must(map[string]func(string) error{"pause": p.Pause, "wake": p.Wake, "kill": p.Kill}[step](box.ID))
					time.Sleep(unseen)
				}
				w.Consumer()
				if strings.HasSuffix(what, "wake") {
					w.OK(s1.TerminateAll())
				}
				w.waitMetered(box, state, time.Duration(len(w.truth(box).Runs))*time.Second)
			})
		}
	})
}

func TestUnseenPauseBeforeADestroyIsNotCharged(t *testing.T) {
	w := setup(t)
	box := w.OK(s1.Acquire(events.MIOSA)).Sandbox
	w.MIOSA.SetFault(failing(http.StatusServiceUnavailable, standin.CallGet, standin.CallList))
	w.must(w.MIOSA.Pause(box.ID))
	testenv.Eventually(t, "the pause to be charged for", func() bool {
		return time.Duration(w.last(box).TotalRunningMS)*time.Millisecond > w.truth(box).RunningTime()+3*time.Second
	})
	w.OK(&events.Terminate{Header: s1.In().Header, SessionID: &s1.ID})
	w.waitMetered(box, events.StateDestroyed, time.Second)
}

func TestBudgetEndsARunningCommand(t *testing.T) {
	onBoth(t, func(t *testing.T, name string) {
		w := setup(t, "METER_INTERVAL=1h")
		box := w.OK(s1.Acquire(name)).Sandbox
		background := s1.Exec("sleep 600")
		background.Background = true
		w.ended(w.Do(background), events.StatusRunning)
		id := w.started(s1.Exec("echo begun; sleep 600"))
		capped := s1.Acquire(name)
		capped.BudgetMicros = new(w.OK(s1.Usage()).Cost.TotalMicros + 100)
		w.Do(capped)

		result := w.Result(id)
		equal(t, "the output", w.ended(result, events.StatusBudgetExceeded).Stdout, "begun\n")
		const twoSeconds = 61
		if over := result.Cost.TotalMicros - *capped.BudgetMicros; over < 0 || over > twoSeconds {
			t.Fatalf("it ended %d micros past its budget", over)
		}
		w.waitNoProcess(box)
		w.refused(w.Do(s1.Exec("true")), events.CodeBudgetExceeded)
		w.refused(w.Do(s1.Acquire(name)), events.CodeBudgetExceeded)
		equal(t, "the cost since", w.OK(s1.Usage()).Cost.TotalMicros, result.Cost.TotalMicros)

		raised := s1.Acquire(name)
		raised.BudgetMicros = new(dollar)
		w.OK(raised)
		w.ended(w.Do(s1.Exec("true")), events.StatusExited)
	})
}

func TestTrueUpCountsTowardsTheBudget(t *testing.T) {
	w := setup(t)
	capped := s1.Acquire(events.MIOSA)
	capped.BudgetMicros = new(dollar)
	w.OK(capped)
	id := w.started(s1.Exec("echo begun; sleep 600"))
	w.MIOSA.Set(func(s *miosa.Switches) { s.UsageExtraCents = 150 })
	w.ended(w.Result(id), events.StatusBudgetExceeded)
}

func TestAdoptedSandboxIsChargedOnlyFromNow(t *testing.T) {
	w := setup(t)
	id, err := w.MIOSA.Seed(standin.Seed{PriorCents: 500, PriorRuntime: 56 * time.Hour})
	w.must(err)
	box := sandboxAt(events.MIOSA, id)
	w.MIOSA.SetFault(failing(http.StatusInternalServerError, standin.CallUsage))
	adopt := func(userID, id string) events.Result {
		return w.Do(&events.Adopt{Header: events.Header{UserID: userID}, Provider: events.MIOSA, SandboxID: id})
	}
	equal(t, "the adopted sandbox", adopt(s1.UserID, id).Sandbox.Identity, box.Identity)
	w.refused(adopt(other.UserID, id), events.CodeInvalidCommand)
	w.refused(adopt(s1.UserID, w.OK(other.Acquire(events.MIOSA)).Sandbox.ID), events.CodeInvalidCommand)
	w.refused(adopt(s1.UserID, "5f0c2f6e-8a53-4d0b-9a44-0d5f1c7be001"), events.CodeNotFound)
	equal(t, "the session's sandbox", w.OK(s1.Acquire(events.MIOSA)).Sandbox.ID, id)

	testenv.Eventually(t, "reads to fail", func() bool { return w.consumer.Metric("sandmeter_usage_read_failures_total") >= 2 })
	w.MIOSA.SetFault(nil)
	testenv.Eventually(t, "a read to succeed", func() bool { return w.last(box).ReportedMicros != nil })
	w.OK(s1.TerminateAll())
	testenv.Eventually(t, "the last reading", func() bool { return w.last(box).State == events.StateDestroyed })
	if last := w.last(box); last.TotalMicros <= 0 || last.TotalMicros > events.Cent || *last.ReportedMicros > 2*events.Cent {
		t.Fatalf("charged %d, with %d reported; none of the $5 is ours", last.TotalMicros, *last.ReportedMicros)
	}
}
