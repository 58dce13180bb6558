package state

import "cmp"

// Trouble is how a sandbox has failed since a session last got it. The zero value is none.
type Trouble struct {
	// Since is when the first failed try began, and Acquires how many acquires have given up on it.
	Since    Time `json:"since,omitempty"`
	Acquires int  `json:"acquires,omitempty"`
	// Restarted means that it has had its one restart.
	Restarted bool `json:"restarted,omitempty"`
	// SetAside means that it is retired only until it is known whether a new one does better.
	SetAside bool `json:"set_aside,omitempty"`
}

// NoteFailure records that a try at making the sandbox ready, begun at the given time, has failed.
func (rec Change) NoteFailure(box *Sandbox, began Time) {
	box.Trouble.Since = cmp.Or(box.Trouble.Since, began)
}

// NoteFailedAcquire records that an acquire has given up on the sandbox.
func (rec Change) NoteFailedAcquire(box *Sandbox) { box.Trouble.Acquires++ }

// NoteRestart stores the intent to restart the sandbox.
func (rec Change) NoteRestart(box *Sandbox) { box.Trouble.Restarted = true }

// UndoRestart lets a later acquire ask for the restart again.
func (rec Change) UndoRestart(box *Sandbox) { box.Trouble.Restarted = false }

// RequireProbe has the next command probe the sandbox before it is sent.
func (rec Change) RequireProbe(box *Sandbox) { box.NeedsProbe = !box.Dead() }

// CheckNow has the provider asked what state the sandbox is in.
func (rec Change) CheckNow(box *Sandbox) { box.CheckAt = rec.Now }

// SetAside frees a current sandbox's place for a new one. [Change.TakeBack] undoes it, until a session is given another.
func (rec Change) SetAside(box *Sandbox) {
	box.Trouble.SetAside = box.Trouble.SetAside || box.Role == Current
	rec.Retire(box)
}

// SetAsideAt finds the sandbox that a workspace has set aside at a provider, or gives nil.
func (r *Record) SetAsideAt(workspace WorkspaceName, provider string) *Sandbox {
	return find(r.Sandboxes, func(b *Sandbox) bool {
		return b.Trouble.SetAside && b.Workspace == workspace && b.Provider == provider && !b.Dead()
	})
}

// TakeBack gives a workspace the sandbox that it set aside, unless another has its place.
func (rec Change) TakeBack(workspace WorkspaceName, provider string) {
	if box := rec.SetAsideAt(workspace, provider); box != nil {
		rec.reinstate(box)
		box.Trouble.SetAside = box.Role != Current
	}
}

// endTrouble follows a sandbox's being given to a session. Those that were set aside for it now stay retired.
func (rec Change) endTrouble(box *Sandbox) {
	box.Trouble = Trouble{}
	for _, old := range rec.Sandboxes {
		if old.Workspace == box.Workspace && old.Provider == box.Provider {
			old.Trouble.SetAside = false
		}
	}
}

// EndReservation follows a wake that no acquire is waiting for, so that the sandbox pauses as soon as any other.
func (rec Change) EndReservation(box *Sandbox) { box.WantedUntil = 0 }

// FrozenUnderBackground reports whether the sandbox is paused under a session that has started a
// background command, as at the end of a plan's longest run. No command's handler would wake it.
func (rec Change) FrozenUnderBackground(box *Sandbox) bool {
	if box.Awake() || box.Dead() {
		return false
	}
	return find(rec.Sessions, func(s *Session) bool { return s.Background && rec.Held(s) == box }) != nil
}
