package state_test

import (
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/sandmeter/sandmeter/internal/consumer/state"
	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/streams"
)

func wantCode(t *testing.T, err error, want events.Code) {
	t.Helper()
	if got, ok := errors.AsType[*events.Error](err); !ok || got.Code != want {
		t.Fatalf("got %v, want %s", err, want)
	}
}

func (w *world) openIn(workspace, id, provider string) state.Ref {
	w.t.Helper()
	ref, err := w.acquireAs(state.Opening{SessionID: id, Workspace: workspace}, provider)
	if err != nil {
		w.t.Fatalf("acquire %s: %v", id, err)
	}
	return ref
}

func TestEachWorkspaceHasSandboxesOfItsOwn(t *testing.T) {
	w := newWorld(t)
	home, a, b := w.open("home", events.E2B), w.openIn("a", "a1", events.E2B), w.openIn("b", "b1", events.E2B)
	if home == a || a == b || w.openIn("a", "a2", events.E2B) != a || w.openIn("default", "home2", events.E2B) != home {
		t.Fatalf("the sandboxes are %v, %v and %v", home, a, b)
	}
	if got := w.Session("a2", w.Now).Binding.Describe(); got.Workspace != "a" || got.LeftBehind != "" {
		t.Errorf("work in another workspace leaves nothing behind, but the result says %+v", got)
	}
	if w.open("a1", events.E2B) != a {
		t.Error("an acquire that names no workspace moved its session")
	}
	_, err := w.Open(state.Opening{SessionID: "a1", Workspace: "b"})
	wantCode(t, err, events.CodeInvalidCommand)

	elsewhere := w.openIn("a", "a3", events.MIOSA)
	w.Terminate("t", state.Scope{Workspace: new(state.NameWorkspace("a"))})
	for ref, dead := range map[state.Ref]bool{home: false, b: false, a: true, elsewhere: true} {
		if w.Sandbox(ref).Dead() != dead {
			t.Errorf("%v: dead is not %v", ref, dead)
		}
	}
	if w.Session("a1", w.Now).Open() || !w.Session("b1", w.Now).Open() || w.LastWorked("a") != (state.Ref{}) || w.LastWorked("b") != b {
		t.Errorf("the terminate left %+v", w.Workspaces)
	}
}

func TestAUserHasAHundredWorkspaces(t *testing.T) {
	w := newWorld(t)
	for i := range events.MaxWorkspaces {
		name := fmt.Sprint("w", i)
		if _, err := w.Open(state.Opening{SessionID: name, Workspace: name}); err != nil {
			t.Fatal(err)
		}
		w.Want(state.NameWorkspace(name), events.E2B, name)
	}
	if len(w.Creates) != events.MaxWorkspaces {
		t.Errorf("%d creates that are under way were forgotten", events.MaxWorkspaces-len(w.Creates))
	}
	_, err := w.Open(state.Opening{SessionID: "more", Workspace: "more"})
	wantCode(t, err, events.CodeLimitExceeded)
	w.Terminate("t", state.Scope{Workspace: new(state.NameWorkspace("w0"))})
	w.openIn("more", "more", events.E2B)
}

func TestFreshReplacesTheSandboxOnceAndKeepsTheOld(t *testing.T) {
	w := newWorld(t)
	old := w.open("first", events.E2B)
	fresh := state.Opening{SessionID: "second", CommandID: "c", Fresh: true}
	_, err := newWorld(t).Open(fresh)
	wantCode(t, err, events.CodeInvalidCommand) // no store
	w.Policy.Checkpoints = true
	_, err = w.Open(fresh)
	wantCode(t, err, events.CodeInvalidCommand) // held by another
	w.release("first")
	w.Sandbox(old).Stops = nil

	if _, err := w.Open(fresh); err != nil || w.Current("", events.E2B) != nil {
		t.Fatalf("the old sandbox is still current: %v", err)
	}
	if w.Discard("second", "c"); w.Current("", events.E2B) == nil {
		t.Fatal("a failed acquire left the workspace without its sandbox")
	}

	made, err := w.acquireAs(fresh, events.E2B)
	again, _ := w.acquireAs(fresh, events.E2B)
	if err != nil || made == old || again != made {
		t.Fatalf("got %v and then %v in place of %v: %v", made, again, old, err)
	}
	w.pass(time.Minute) // its pause waits that long at most for a checkpoint
	if w.Sandbox(old).Role != state.Retired || !w.due(state.Pause, old) || w.due(state.Destroy, old) {
		t.Errorf("the old one is %+v", *w.Sandbox(old))
	}
}

func TestReplacedSandboxesAreBounded(t *testing.T) {
	w := newWorld(t)
	w.Policy.Checkpoints = true
	var err error
	for i := 0; err == nil && i < 300; i++ {
		_, err = w.acquireAs(state.Opening{SessionID: "s", CommandID: fmt.Sprint(i), Fresh: true}, events.E2B)
	}
	if wantCode(t, err, events.CodeLimitExceeded); len(w.Sandboxes) != 201 {
		t.Errorf("the record has %d sandboxes", len(w.Sandboxes))
	}
}

func TestFormat1RecordIsTheDefaultWorkspace(t *testing.T) {
	record, err := streams.Decode[state.Record]([]byte(`{"v":1,"data":{"user_id":"u","last_worked":{"provider":"e2b","id":"a"},
		"sandboxes":[{"provider":"e2b","id":"a","role":"current"}],"sessions":[{"id":"s","binding":{"provider":"e2b","id":"a"}}]}}`))
	if err != nil {
		t.Fatal(err)
	}
	raw, _ := streams.Encode(record)
	if record, err = streams.Decode[state.Record](raw); err != nil || string(raw[:7]) != `{"v":2,` {
		t.Fatalf("stored as %s: %v", raw, err)
	}
	ref := state.Ref{Provider: events.E2B, ID: "a"}
	if record.LastWorked(state.DefaultWorkspace) != ref || record.Current(state.DefaultWorkspace, events.E2B).Ref != ref ||
		record.Sessions[0].Binding.Describe().Workspace != "default" {
		t.Errorf("read as %s", raw)
	}
}
