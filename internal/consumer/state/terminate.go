package state

import (
	"slices"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/providers"
)

// Scope is what a terminate destroys: one sandbox, else one workspace, else all that the user has.
type Scope struct {
	Sandbox   Ref
	Workspace *WorkspaceName
}

// All reports whether the scope is all that the user has.
func (s Scope) All() bool { return s == Scope{} }

// HasWorkspace reports whether the whole of a workspace is in the scope.
func (s Scope) HasWorkspace(name WorkspaceName) bool {
	return s.Sandbox == Ref{} && (s.Workspace == nil || *s.Workspace == name)
}

// hasSandbox leaves a stray to a terminate of everything, because nobody knows whose files it has.
func (s Scope) hasSandbox(box *Sandbox) bool {
	return s.All() || box.Ref == s.Sandbox || (s.HasWorkspace(box.Workspace) && box.Role != Stray)
}

// Terminate marks the sandboxes in a scope to be destroyed, and closes the sessions that held
// them. The same command marks nothing a second time.
func (rec Change) Terminate(commandID string, scope Scope) {
	if slices.Contains(rec.Terminates, commandID) {
		return
	}
	rec.Terminates = lastN(append(rec.Terminates, commandID), events.MaxWorkspaces)
	for _, box := range rec.Sandboxes {
		if scope.hasSandbox(box) {
			rec.MarkForDestroy(box, commandID)
		}
	}
	for _, s := range rec.Sessions {
		onSandbox := scope.Sandbox != Ref{} && s.Binding.Ref == scope.Sandbox
		if s.Open() && (onSandbox || scope.HasWorkspace(s.Workspace)) {
			rec.Close(s, Terminated, rec.Now)
		}
	}
	rec.eraseCheckpoints(commandID, scope)
	for name, w := range rec.Workspaces {
		if scope.HasWorkspace(name) || (scope.Sandbox != Ref{} && w.LastWorked == scope.Sandbox) {
			rec.forgetLatestFiles(name)
		}
	}
	for _, c := range rec.Creates {
		if scope.HasWorkspace(c.Workspace) {
			rec.Abandon(c.Token, false)
		}
	}
}

// forgetLatestFiles leaves a workspace with the files of the sandbox that it still has. If it has none, and no checkpoint, it ends.
func (rec Change) forgetLatestFiles(name WorkspaceName) {
	kept := rec.CheckpointsOf(name)
	if delete(rec.Workspaces, name); kept != nil {
		rec.EditWorkspace(name).Checkpoints = kept
	}
	left := find(rec.Sandboxes, func(b *Sandbox) bool { return b.Workspace == name && b.Role == Current && !b.Dead() && !b.Fresh })
	if left != nil {
		rec.EditWorkspace(name).LastWorked = left.Ref
	}
}

// MarkForDestroy marks a sandbox for destruction by a terminate command, unless an earlier one has accounted for it.
func (rec Change) MarkForDestroy(box *Sandbox, commandID string) {
	if box.State == providers.Gone && (box.Killed || box.TerminatedBy != "") {
		return
	}
	box.Role, box.TerminatedBy = ToDestroy, commandID
	// The command destroys it at once, and background work only steps in if that fails.
	*box.wait(Destroy) = Wait{Until: rec.Now.Add(rec.Policy.ClaimFor(Destroy)), Held: true}
}
