package state

import (
	"slices"
	"time"

	"github.com/sandmeter/sandmeter/internal/wait"
)

// EraseTimeout bounds one try at emptying a folder of the workspace store.
const EraseTimeout = time.Minute

// Erasure is a folder of checkpoints that a terminate has cut loose, until the store is known to hold none of it.
type Erasure struct {
	Lineage string `json:"lineage"`
	// By is the terminate, which empties the folder at once. A checkpoint that was under way may write to it
	// for a little longer, so background work always empties it again.
	By   string `json:"by"`
	Wait Wait   `json:"wait"`
}

// eraseCheckpoints goes with a terminate. That of one sandbox takes the checkpoints only if it had the latest files.
func (rec Change) eraseCheckpoints(commandID string, scope Scope) {
	for name, w := range rec.Workspaces {
		c := w.Checkpoints
		if c == nil {
			continue
		}
		hadLatest := scope.Sandbox != Ref{} && w.LastWorked == scope.Sandbox && c.CopyIn(scope.Sandbox).Through >= c.Head.Rev
		if !scope.HasWorkspace(name) && !hadLatest {
			continue
		}
		w.Checkpoints = nil
		for _, lineage := range append([]string{c.Lineage}, c.Former...) {
			rec.Erasures = append(rec.Erasures, &Erasure{Lineage: lineage, By: commandID, Wait: Wait{Until: rec.Now.Add(rec.Policy.ClaimFor(Checkpoint))}})
		}
	}
}

func (r *Record) erasure(lineage string) *Erasure {
	return find(r.Erasures, func(e *Erasure) bool { return e.Lineage == lineage })
}

func (rec Change) claimErasure(lineage string) bool {
	e := rec.erasure(lineage)
	if e == nil || e.Wait.Until > rec.Now {
		return false
	}
	e.Wait.Until, e.Wait.Held = rec.Now.Add(EraseTimeout), true
	return true
}

// FinishErasure gives the claim on an Erase task back.
func (rec Change) FinishErasure(lineage string, ok bool) {
	if e := rec.erasure(lineage); e != nil && !ok {
		e.Wait.fail(rec.Now, wait.Task.Max)
		return
	}
	rec.Erasures = slices.DeleteFunc(rec.Erasures, func(e *Erasure) bool { return e.Lineage == lineage })
}
