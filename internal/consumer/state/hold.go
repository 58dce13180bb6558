package state

import "github.com/sandmeter/sandmeter/internal/events"

// Binding is the sandbox that a session uses or last used, and how it came by it.
type Binding struct {
	Ref
	Workspace    WorkspaceName          `json:"workspace,omitempty"`
	Boot         events.Boot            `json:"boot"`
	Reason       events.SelectionReason `json:"reason"`
	FallbackFrom string                 `json:"fallback_from,omitempty"`
	LeftBehind   Ref                    `json:"left_behind,omitzero"`
	Restored     *Restored              `json:"restored,omitempty"`
	// Epoch identifies the sandbox's record of started commands.
	Epoch string `json:"epoch"`
	// Rollbacks is the sandbox's count of them, and RolledBackTo is set if the session has to be told of the latest.
	Rollbacks    int  `json:"rollbacks,omitempty"`
	RolledBackTo Time `json:"rolled_back_to,omitempty"`
}

// Describe gives the sandbox field of a result, or nil if there is no sandbox.
func (b Binding) Describe() *events.Sandbox {
	if b.Ref == (Ref{}) {
		return nil
	}
	described := &events.Sandbox{
		Provider: b.Provider, ID: b.ID, Identity: b.String(), Workspace: b.Workspace.String(), Boot: b.Boot,
		SelectionReason: b.Reason, FallbackFrom: b.FallbackFrom, LeftBehind: b.LeftBehind.String(), Restored: b.Restored.describe(),
	}
	if b.RolledBackTo != 0 {
		described.RolledBackTo = b.RolledBackTo.UTC()
	}
	return described
}

// Held gives the sandbox that the session holds for new commands, or nil.
func (r *Record) Held(s *Session) *Sandbox {
	if box := r.Sandbox(s.Binding.Ref); box != nil && box.Meter.Held(s.Holder) {
		return box
	}
	return nil
}

// WorkedIn notes that a workspace's latest files are in a sandbox, unless that is beyond use by now.
func (rec Change) WorkedIn(box *Sandbox) {
	if !box.Dead() {
		rec.EditWorkspace(box.Workspace).LastWorked = box.Ref
	}
}

// GaveUp reports whether the sandbox that the session last held was terminated or is long gone, and is not where its workspace's latest files are.
func (rec Change) GaveUp(s *Session) bool {
	box := rec.Sandbox(s.Binding.Ref)
	return rec.LastWorked(s.Workspace) != s.Binding.Ref && (box == nil || box.TerminatedBy != "")
}

// Bind makes the session hold a sandbox from the given time. It reports false
// if the sandbox has stopped being usable since it was made ready.
func (rec Change) Bind(s *Session, b Binding, from Time) bool {
	box := rec.Sandbox(b.Ref)
	if box == nil || box.Dead() || !box.Running(rec.Now) || rec.pausing(box) {
		return false
	}
	b.Workspace, b.LeftBehind = s.Workspace, rec.leftBehind(s, b.Ref)
	rec.tellOfFiles(s, box, &b)
	b.Rollbacks, b.RolledBackTo = box.Rollbacks.Count, rec.rollbackToTell(s, box)
	box.Rollbacks.Untold = false
	if rec.Held(s) != box {
		box.Meter.Join(s.Holder, from)
		rec.takeReadings(box)
	}
	s.Binding, s.CameFrom = b, Ref{}
	for _, other := range rec.Sessions {
		if other.Binding.Ref == b.Ref {
			other.Binding.Epoch = b.Epoch // under an old one, no start of theirs could be called off
		}
	}
	rec.WorkedIn(box)
	rec.completeFresh(rec.EditWorkspace(s.Workspace))
	s.Binds++
	s.cost(b.Ref)
	if s.OverLimit {
		s.OverLimit, s.Tag = false, rec.newTag()
	}
	rec.followUses(s)
	rec.enforceLimit()
	box.Fresh, box.NeedsProbe, box.WantedUntil, box.StopAsked = false, false, 0, 0
	rec.endTrouble(box)
	rec.reinstate(box) // it works after all
	rec.Renew(s)
	return true
}

// leftBehind names the sandbox whose files the session will miss in next.
func (rec Change) leftBehind(s *Session, next Ref) Ref {
	if s.Binding.Ref == next && rec.Held(s) != nil {
		return s.Binding.LeftBehind
	}
	for _, earlier := range []Ref{s.Binding.Ref, s.CameFrom, rec.LastWorked(s.Workspace)} {
		if earlier != next && earlier != (Ref{}) {
			return earlier
		}
	}
	return Ref{}
}

// LetGo ends every hold of a session whose commands are being stopped.
func (rec Change) LetGo(s *Session, at Time) {
	s.Uses = nil
	for _, box := range rec.holdings(s) {
		rec.leave(s, box, at)
	}
}

func (rec Change) leave(s *Session, box *Sandbox, at Time) {
	box.Meter.Leave(s.Holder, at)
	box.IdleFrom = max(box.IdleFrom, at)
	rec.scheduleCostRead(box)
	rec.takeReadings(box)
}
