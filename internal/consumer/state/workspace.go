package state

import (
	"cmp"
	"slices"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/providers"
)

// WorkspaceName names a set of a user's files, which has sandboxes of its own.
// The zero value is the default workspace, which is where all of a format 1 record belongs.
type WorkspaceName string

// DefaultWorkspace is the workspace of a session that names none.
const DefaultWorkspace WorkspaceName = ""

// NameWorkspace reads a name as a command gives it.
func NameWorkspace(name string) WorkspaceName {
	if name == events.DefaultWorkspace {
		return DefaultWorkspace
	}
	return WorkspaceName(name)
}

// String gives the name as a result does.
func (n WorkspaceName) String() string { return cmp.Or(string(n), events.DefaultWorkspace) }

// Workspace is what is known of one workspace, besides its sandboxes and sessions.
type Workspace struct {
	// LastWorked is where its latest files are.
	LastWorked Ref `json:"last_worked,omitzero"`
	// FreshBy is the latest acquire that asked for a fresh sandbox, so that one delivered again does not ask for another.
	FreshBy string `json:"fresh_by,omitempty"`
	// Replaced lists the sandboxes that this acquire retired, until a new one has taken their place.
	Replaced []Ref `json:"replaced,omitempty"`
	// Checkpoints is nil until one is attempted.
	Checkpoints *Checkpoints `json:"checkpoints,omitempty"`
}

// EditWorkspace finds a workspace, adding it if need be.
func (rec Change) EditWorkspace(name WorkspaceName) *Workspace {
	if rec.Workspaces == nil {
		rec.Workspaces = map[WorkspaceName]*Workspace{}
	}
	if rec.Workspaces[name] == nil {
		rec.Workspaces[name] = &Workspace{}
	}
	return rec.Workspaces[name]
}

// LastWorked is where a workspace's latest files are, or the zero Ref if it has none.
func (r *Record) LastWorked(name WorkspaceName) Ref {
	if w := r.Workspaces[name]; w != nil {
		return w.LastWorked
	}
	return Ref{}
}

// Current finds a workspace's current sandbox at a provider, or gives nil.
func (r *Record) Current(name WorkspaceName, provider string) *Sandbox {
	return find(r.Sandboxes, func(s *Sandbox) bool { return s.Workspace == name && s.Provider == provider && s.Role == Current })
}

// reinstate makes a retired sandbox current again, unless another has taken its place.
func (r *Record) reinstate(box *Sandbox) {
	if box.Role == Retired && r.Current(box.Workspace, box.Provider) == nil {
		box.Role = Current
	}
}

// admitWorkspace refuses a workspace that would be one too many. One that has only an open session counts too.
func (r *Record) admitWorkspace(name WorkspaceName) error {
	names := map[WorkspaceName]bool{}
	for known := range r.Workspaces {
		names[known] = true
	}
	for _, s := range r.Sessions {
		if s.Open() {
			names[s.Workspace] = true
		}
	}
	if !names[name] && len(names) >= events.MaxWorkspaces {
		return events.Errorf(events.CodeLimitExceeded, "this user has %d workspaces, which is the limit; terminate one", len(names))
	}
	return nil
}

// maxRetired keeps a user who always asks for a fresh sandbox from outgrowing their record.
const maxRetired = 200

func (r *Record) retired() (n int) {
	for _, box := range r.Sandboxes {
		if box.Role == Retired && box.State != providers.Gone {
			n++
		}
	}
	return n
}

// retireForFresh retires the current sandboxes of the session's workspace, so that it is given a new one at whichever provider.
func (rec Change) retireForFresh(s *Session, commandID string) error {
	w := rec.Workspaces[s.Workspace]
	other := find(rec.Sessions, func(o *Session) bool { return o != s && o.Workspace == s.Workspace && rec.Held(o) != nil })
	switch {
	case !rec.Policy.Checkpoints:
		return events.Errorf(events.CodeInvalidCommand, "fresh needs WORKSPACE_STORE to carry the files over, and this deployment has none")
	case w == nil || w.FreshBy == commandID || s.AskedBy == commandID:
		return nil
	case s.KeepWorkspace:
		return events.Errorf(events.CodeInvalidCommand, "fresh asks for a new sandbox, but session %s was opened with keep_workspace; use a new session", s.ID)
	case rec.retired() >= maxRetired:
		return events.Errorf(events.CodeLimitExceeded, "this user has %d replaced sandboxes, which is the limit; terminate some by their old sessions or their workspace", maxRetired)
	case other != nil:
		return events.Errorf(events.CodeInvalidCommand, "fresh cannot replace the sandbox of workspace %s while session %s holds it; release that first", s.Workspace, other.ID)
	}
	if box := rec.Held(s); box != nil {
		rec.leave(s, box, rec.Now)
	}
	w.FreshBy = commandID
	for _, box := range rec.Sandboxes {
		if box.Workspace == s.Workspace && box.Role == Current {
			box.retire()
			w.Replaced = append(w.Replaced, box.Ref)
		}
	}
	return nil
}

// completeFresh has the sandboxes that a new one replaces paused, without the usual wait.
func (rec Change) completeFresh(w *Workspace) {
	for _, ref := range w.Replaced {
		if box := rec.Sandbox(ref); box != nil {
			box.IdleFrom = min(box.IdleFrom, rec.Now.Add(-rec.Policy.IdlePauseAfter))
		}
	}
	w.Replaced = nil
}

// abortFresh gives a workspace its sandboxes back, after the acquire that retired them has failed.
func (rec Change) abortFresh(commandID string) {
	for _, w := range rec.Workspaces {
		if w.FreshBy != commandID {
			continue
		}
		for _, box := range rec.Sandboxes {
			if slices.Contains(w.Replaced, box.Ref) && !box.Dead() {
				rec.reinstate(box)
			}
		}
		w.FreshBy, w.Replaced = "", nil
	}
}
