package e2e

import (
	"fmt"
	"net/http"
	"sync/atomic"
	"testing"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/stack/standin"
	"github.com/sandmeter/sandmeter/internal/test/testenv/rig"
)

func keeping(s rig.Session) *events.Acquire {
	c := s.Acquire("")
	c.KeepWorkspace = true
	return c
}

func TestBriefFailureMovesNobodyFromTheirFiles(t *testing.T) {
	w := setup(t)
	home := w.OK(s1.Acquire(events.MIOSA)).Sandbox
	// Enough to fail one whole try at making the sandbox ready.
	var probes atomic.Int32
	w.MIOSA.SetFault(func(r standin.Request) standin.Fault {
		if r.Call == standin.CallExec && probes.Add(1) <= 6 {
			return standin.Fault{Status: http.StatusBadGateway}
		}
		return standin.Fault{}
	})
	equal(t, "the sandbox", w.OK(s1.Acquire("")).Sandbox.Identity, home.Identity)
	equal(t, "probes", probes.Load(), 7)
}

func TestTwoUsersOwnSandboxesOpenNoBreaker(t *testing.T) {
	w := setup(t)
	var boxes []string
	for _, s := range []rig.Session{s1, other} {
		boxes = append(boxes, w.OK(s.Acquire(events.MIOSA)).Sandbox.ID)
	}
	w.MIOSA.SetFault(func(r standin.Request) standin.Fault {
		if r.Call == standin.CallExec && (r.Sandbox == boxes[0] || r.Sandbox == boxes[1]) {
			return standin.Fault{Status: http.StatusForbidden}
		}
		return standin.Fault{}
	})
	for i, s := range []rig.Session{s1, other, s1, other} {
		s.ID = fmt.Sprint("later", i)
		equal(t, "fallback_from", w.OK(s.Acquire(events.MIOSA)).Sandbox.FallbackFrom, events.MIOSA)
	}
	equal(t, "a third user's provider", w.OK(rig.Session{UserID: "third", ID: "s"}.Acquire(events.MIOSA)).Sandbox.Provider, events.MIOSA)
}

func TestKeptWorkspaceIsWhereTheLatestCommandRan(t *testing.T) {
	w := setup(t)
	w.PostHog.SetFlag(rig.Flag, false)
	home := w.OK(s1.Acquire(events.MIOSA)).Sandbox
	w.OK(s2.Acquire(events.E2B))
	w.OK(s1.Exec("true"))
	w.OK(&events.Metrics{InSandbox: s2.Box()}) // which only looks
	equal(t, "the kept sandbox", w.OK(keeping(rig.Session{UserID: s1.UserID, ID: "s3"})).Sandbox.Identity, home.Identity)

	w.OK(s2.Exec("true"))
	w.OK(&events.Terminate{Header: s2.In().Header, SessionID: &s2.ID})
	equal(t, "the kept sandbox once the other is gone", w.OK(keeping(rig.Session{UserID: s1.UserID, ID: "s4"})).Sandbox.Identity, home.Identity)
}

func TestLapsedSessionAfterATerminate(t *testing.T) {
	w := setup(t, "SESSION_LEASE=2s", "IDLE_PAUSE_AFTER=1s")
	old := w.OK(keeping(s1)).Sandbox
	w.OK(keeping(s2))
	w.waitState(old, standin.StatePaused)
	w.OK(&events.Terminate{Header: s2.In().Header, SessionID: &s2.ID})
	w.refused(w.Do(keeping(s2)), events.CodeSessionClosed)
	// The user has no workspace left to keep.
	box := w.OK(keeping(s1)).Sandbox
	equal(t, "the boot", box.Boot, events.BootCreated)
	equal(t, "left_behind", box.LeftBehind, old.Identity)
}

func TestCommandsEndWhenTheirSandboxCannotBeDestroyed(t *testing.T) {
	onBoth(t, func(t *testing.T, name string) {
		w := setup(t)
		box := w.OK(s1.Acquire(name)).Sandbox
		id := w.started(s1.Exec("echo begun; sleep 600"))
		w.provider(name).SetFault(failing(http.StatusInternalServerError, standin.CallDestroy))
		w.refused(w.Do(s1.TerminateAll()), events.CodeTerminateIncomplete)
		w.ended(w.Result(id), events.StatusCancelled)
		w.waitNoProcess(box)
		equal(t, "its state", w.truth(box).State, standin.StateRunning)
	})
}
