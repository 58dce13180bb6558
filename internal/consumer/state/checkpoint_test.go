package state_test

import (
	"slices"
	"testing"
	"time"

	"github.com/sandmeter/sandmeter/internal/consumer/state"
	"github.com/sandmeter/sandmeter/internal/events"
)

func TestCheckpointThatTheStoreHasLostIsGivenUpAfterTenMinutes(t *testing.T) {
	w := newWorld(t)
	w.Policy.Checkpoints, w.Policy.CheckpointInterval = true, 30*time.Second
	ref := w.open("s", events.E2B)
	attempt := func(after time.Duration, o state.Outcome) *state.Checkpoints {
		w.pass(after)
		w.Take(w.Sandbox(ref), state.Checkpoint)
		a := w.AttemptOn(w.Sandbox(ref))
		if o.Error == "" {
			w.Own(a).SwapHead(a, state.Head{}, state.Head{Rev: 1, Base: "manifest"}, state.StoredListing{Attempt: a.Name})
		}
		w.NoteCheckpoint(a, o)
		w.EndAttempt(a, false, 0)
		return w.CheckpointsOf(state.DefaultWorkspace)
	}
	missing, away := state.Outcome{Error: "missing", Missing: true}, state.Outcome{Error: "away"}
	first := attempt(0, state.Outcome{Through: 1}).Lineage
	for i, o := range []state.Outcome{away, away, away, missing, away, missing, missing} {
		if c := attempt(9*time.Minute, o); c.Lineage != first || c.Head.Rev != 1 {
			t.Fatalf("the checkpoint was given up at failure %d", i)
		}
	}
	c := attempt(time.Minute, missing)
	if own := c.CopyIn(ref); c.Lineage == first || c.Head.Rev != 0 || own.Saved != 0 || own.Stored.Attempt != "" || own.Error == "" {
		t.Fatalf("the checkpoints are %+v, and the sandbox's copy %+v", c, own)
	}
	if len(w.Erasures) != 0 || !slices.Equal(c.Former, []string{first}) {
		t.Errorf("what is left of the old lineage should wait for a terminate: erasures %v, former %v", w.Erasures, c.Former)
	}
}
