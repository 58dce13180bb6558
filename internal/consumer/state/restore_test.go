package state_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/sandmeter/sandmeter/internal/consumer/state"
	"github.com/sandmeter/sandmeter/internal/events"
)

func newWorldWithStore(t *testing.T) *world {
	w := newWorld(t)
	w.Policy.Checkpoints, w.Policy.CheckpointInterval = true, 30*time.Second
	return w
}

func (w *world) beginAttempt(ref state.Ref) state.Attempt {
	w.pass(time.Second)
	w.Take(w.Sandbox(ref), state.Checkpoint)
	return w.AttemptOn(w.Sandbox(ref))
}

// swap stores the next checkpoint, and does not record the attempt's outcome.
func (w *world) swap(a state.Attempt) (old, next state.Head) {
	w.t.Helper()
	old = w.Own(a).Head
	next = state.Head{Rev: old.Rev + 1, Base: fmt.Sprint("manifest", old.Rev+1)}
	if !w.Own(a).SwapHead(a, old, next, state.StoredListing{Attempt: a.Name}) {
		w.t.Fatalf("could not store checkpoint %d", next.Rev)
	}
	return old, next
}

// checkpoint stores a change of a sandbox that has all earlier ones, and in which nothing runs.
func (w *world) checkpoint(ref state.Ref) {
	a := w.beginAttempt(ref)
	_, head := w.swap(a)
	w.NoteCheckpoint(a, state.Outcome{Through: head.Rev, Quiet: true})
	w.EndAttempt(a, false, 0)
}

// restore brings a sandbox up to date for a session that has yet to be given it.
func (w *world) restore(id string, ref state.Ref) {
	w.t.Helper()
	s, err := w.Open(state.Opening{SessionID: id, Stored: w.Now})
	if err != nil {
		w.t.Fatalf("open %s: %v", id, err)
	}
	a := w.beginAttempt(ref)
	told, rev := w.BeginRestore(a, s), w.Own(a).Head.Rev
	w.NoteCheckpoint(a, state.Outcome{Through: rev})
	w.EndRestore(a, rev, &told, "")
	w.EndAttempt(a, false, 0)
}

// workOnBoth leaves a settled sandbox at each provider. The one at MIOSA has the latest files.
func (w *world) workOnBoth() (e2b, miosa state.Ref) {
	e2b = w.open("first", events.E2B)
	w.release("first")
	w.checkpoint(e2b)
	miosa = w.open("second", events.MIOSA)
	w.release("second")
	w.checkpoint(miosa)
	return e2b, miosa
}

func (w *world) wantRestored(id string, from state.Ref, complete bool, leftBehind state.Ref) {
	w.t.Helper()
	b := w.Session(id, w.Now).Binding
	if r := b.Restored; r == nil || r.From != from || r.Complete != complete || b.LeftBehind != leftBehind {
		w.t.Fatalf("got %+v, leaving %q behind; want from %s, complete %t, leaving %q behind", r, b.LeftBehind, from, complete, leftBehind)
	}
}

func TestRestoreIsCompleteOnlyIfThatStillHoldsWhenASessionIsTold(t *testing.T) {
	for name, c := range map[string]struct{ worked, stored bool }{
		"untouched": {}, "worked in since": {worked: true}, "checkpointed since": {worked: true, stored: true},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorldWithStore(t)
			e2b, miosa := w.workOnBoth()
			w.restore("abandoned", e2b)
			var leftBehind state.Ref
			if c.worked {
				leftBehind = w.open("third", events.MIOSA)
				w.release("third")
			}
			if c.stored {
				w.checkpoint(miosa)
			}
			w.open("s", events.E2B)
			w.wantRestored("s", miosa, !c.worked, leftBehind)
		})
	}
}

func TestCheckpointThatLeftPathsOutSaysSoAndIsNeverComplete(t *testing.T) {
	w := newWorldWithStore(t)
	e2b, miosa := w.workOnBoth()
	note := func(unreadable int64) string {
		a := w.beginAttempt(miosa)
		w.NoteCheckpoint(a, state.Outcome{Through: w.Own(a).Head.Rev, Quiet: true, Unreadable: unreadable})
		w.EndAttempt(a, false, 0)
		return w.CheckpointError(state.Binding{Ref: miosa})
	}
	if note(1) == "" || w.FailingCheckpoints() != 0 {
		t.Error("an unreadable path should be told to the user, and be no failure to the operator")
	}
	w.restore("s", e2b)
	w.open("s", events.E2B)
	w.wantRestored("s", miosa, false, miosa)
	if why := note(0); why != "" {
		t.Errorf("once all is readable, checkpoint_error is %q", why)
	}
}

func TestDiskThatWentBackIsToldTheAgeOfItsOwnCheckpoint(t *testing.T) {
	w := newWorldWithStore(t)
	_, miosa := w.workOnBoth()
	w.open("unsaved", events.MIOSA)
	w.restore("s", miosa)
	w.open("s", events.MIOSA)
	w.wantRestored("s", miosa, false, state.Ref{})
}

func TestTerminateRightAfterASwapErasesTheCheckpoint(t *testing.T) {
	w := newWorldWithStore(t)
	ref := w.open("s", events.E2B)
	w.swap(w.beginAttempt(ref))
	if w.Behind(w.Sandbox(ref)) {
		t.Error("a sandbox is behind its own checkpoint, so an acquire would wait")
	}
	if w.Terminate("t", state.Scope{Sandbox: ref}); len(w.Erasures) != 1 {
		t.Error("the terminated sandbox's files stay in the store")
	}
}

// An attempt that believes it lost deletes what it wrote, which the later checkpoint needs.
func TestSwapWhoseAnswerWasLostIsKnownAfterAnotherHasFollowed(t *testing.T) {
	w := newWorldWithStore(t)
	e2b, miosa := w.workOnBoth()
	a := w.beginAttempt(e2b)
	old, next := w.swap(a)
	w.checkpoint(miosa)
	stored := state.StoredListing{Attempt: a.Name}
	if c := w.Own(a); !c.SwapHead(a, old, next, stored) || c.Head.Rev != next.Rev+1 {
		t.Errorf("the swap was not recognised, and the head is %+v", c.Head)
	}
	if c := w.Own(a); c.SwapHead(a, next, next, stored) || c.SwapHead(a, next, state.Head{Rev: next.Rev + 1, Base: "late"}, stored) {
		t.Error("a swap of an outdated head was taken")
	}
}

func TestAnySessionThatHoldsASandboxMayHaveACommandThere(t *testing.T) {
	w := newWorldWithStore(t)
	ref := w.open("s", events.E2B)
	shared := func() bool { return w.HeldByAnother(w.Sandbox(ref), w.Session("s", w.Now)) }
	alone := shared()
	w.open("not yet noted as busy", events.E2B)
	if alone || !shared() {
		t.Errorf("shared is %t with one session, and %t with two", alone, shared())
	}
}
