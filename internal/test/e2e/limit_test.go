package e2e

import (
	"net/http"
	"testing"
	"time"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/stack/standin"
	"github.com/sandmeter/sandmeter/internal/stack/standin/miosa"
	"github.com/sandmeter/sandmeter/internal/test/testenv"
	"github.com/sandmeter/sandmeter/internal/test/testenv/rig"
)

func acquireIn(s rig.Session, workspace, provider string) *events.Acquire {
	c := s.Acquire(provider)
	c.Workspace = workspace
	return c
}

func (w *world) userCost(s rig.Session) *events.UserCost {
	w.t.Helper()
	return w.OK(&events.Usage{Header: s.In().Header}).UserCost
}

func TestMonthlyLimitHoldsAcrossConsumersAndAgreesWithTheLedger(t *testing.T) {
	w := setup(t, "USER_MONTHLY_LIMIT_USD=1000", "IDLE_PAUSE_AFTER=1h", "METER_INTERVAL=1h")
	second := w.Consumer()
	boxes := []*events.Sandbox{w.OK(acquireIn(s1, "a", events.MIOSA)).Sandbox, w.OK(acquireIn(s2, "b", events.E2B)).Sandbox}
	running := []string{w.started(s1.Exec("echo begun; sleep 600")), w.started(s2.Exec("echo begun; sleep 600"))}
	equal(t, "the default limit", *w.userCost(s1).LimitMicros, 1000*dollar)
	limit := w.userCost(s1).TotalMicros + 100
	w.OK(&events.SetLimit{Header: s1.In().Header, MonthlyMicros: &limit})

	for i, box := range boxes {
		w.ended(w.Result(running[i]), events.StatusBudgetExceeded)
		w.waitMetered(box, events.StatePaused, 1500*time.Millisecond)
	}
	const fiveSecondsOfBoth = 300
	if over := w.userCost(s1).TotalMicros - limit; over < -fiveSecondsOfBoth/5 || over > fiveSecondsOfBoth {
		t.Errorf("the user ended %d micros past the limit", over)
	}
	w.Settler()
	testenv.Eventually(t, "the user's total to be the ledger's", func() bool {
		cost := w.userCost(s1)
		const query = "SELECT sum(amount_micros) FROM ledger.invoice_lines WHERE user_id = $1 AND to_char(month, 'YYYY-MM') = $2"
		return events.Micros(w.number(query, s1.UserID, cost.Month)) == cost.TotalMicros
	})

	w.consumer.Kill()
	second.Kill()
	w.Consumer()
	refusal := w.Do(s1.Exec("true"))
	w.refused(refusal, events.CodeUserLimitExceeded)
	equal(t, "retryable", refusal.Error.Retryable, false)
	w.refused(w.Do(rig.Session{UserID: s1.UserID, ID: "new"}.Acquire("")), events.CodeUserLimitExceeded)
	equal(t, "another user's total", w.userCost(other).TotalMicros, 0)

	equal(t, "the limit", *w.OK(&events.SetLimit{Header: s1.In().Header}).UserCost.LimitMicros, 1000*dollar)
	equal(t, "the output", w.ended(w.Do(s1.Exec("echo again")), events.StatusExited).Stdout, "again\n")
}

func TestWorkspacesAreListedAndTerminatedApart(t *testing.T) {
	w := setup(t)
	labelled := acquireIn(s1, "task-7", events.E2B)
	labelled.Labels = events.Labels{"org": "acme"}
	task, home := w.OK(labelled).Sandbox, w.OK(s2.Acquire(events.E2B)).Sandbox
	equal(t, "the workspace", w.OK(s1.Exec("echo mine >f")).Sandbox.Workspace, "task-7")
	equal(t, "the other workspace's file", w.file(home, "f"), "")

	list := w.OK(&events.List{Header: s1.In().Header}).List
	equal(t, "the sandboxes", len(list.Sandboxes), 2)
	equal(t, "the first", list.Sandboxes[0], events.ListedSandbox{Provider: events.E2B, ID: task.ID, Workspace: "task-7", State: "running", Template: task.Capabilities.Template})
	if got := list.Sessions; len(got) != 2 || got[0].Labels["org"] != "acme" || len(got[0].Cost.BySandbox) != 1 || got[1].Workspace != "default" {
		t.Errorf("the sessions are %+v", got)
	}
	equal(t, "another user's sandboxes", len(w.OK(&events.List{Header: other.In().Header}).List.Sandboxes), 0)

	equal(t, "the number killed", w.OK(&events.Terminate{Header: s1.In().Header, Workspace: "task-7"}).Terminated.Killed, 1)
	w.refused(w.Do(s1.Exec("true")), events.CodeSessionClosed)
	equal(t, "the default workspace's sandbox", w.OK(s2.Exec("true")).Sandbox.ID, home.ID)
	equal(t, "the sandboxes left", len(w.OK(&events.List{Header: s1.In().Header}).List.Sandboxes), 1)
}

func TestOwnLeaseOutlastsACommandAndThenLapses(t *testing.T) {
	w := setup(t, "SESSION_LEASE=1h", "IDLE_PAUSE_AFTER=1s")
	brief := s1.Acquire(events.E2B)
	brief.LeaseMS = new(int64(1000))
	box := w.OK(brief).Sandbox
	w.ended(w.Do(s1.Exec("sleep 3")), events.StatusExited)
	w.waitState(box, standin.StatePaused)
	w.refused(w.Do(s1.Exec("true")), events.CodeSessionClosed)
}

func TestSessionPaysForItsCommandAfterItHasMoved(t *testing.T) {
	w := setup(t, "IDLE_PAUSE_AFTER=2s", briefAcquire)
	w.MIOSA.Set(func(s *miosa.Switches) { s.NoWakeOnExec = true })
	old := w.OK(s1.Acquire(events.MIOSA)).Sandbox
	id := w.started(s1.Exec(inTwoHalves))
	w.MIOSA.SetFault(failing(http.StatusInternalServerError, standin.CallExec))
	equal(t, "the next provider", w.OK(s1.Acquire("")).Sandbox.Provider, events.E2B)
	w.MIOSA.SetFault(nil)
	w.waitRan(old, 4*time.Second)
	stillRunning := w.truth(old).RunningTime()
	w.letGo(old)
	w.wantWhole(id, old)
	answered := w.truth(old).RunningTime()

	w.waitMetered(old, events.StatePaused, time.Second)
	paid := time.Duration(costOf(w.OK(s1.Usage()), old).RunningMS) * time.Millisecond
	if paid < stillRunning-time.Second || paid > answered+time.Second {
		t.Errorf("the session pays for %s, and its command ended between %s and %s", paid, stillRunning, answered)
	}
}
