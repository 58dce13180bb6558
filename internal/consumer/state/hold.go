package state

import "github.com/sandmeter/sandmeter/internal/events"

// Binding is the sandbox that a session uses or last used, and how it came by it.
type Binding struct {
	Ref
	Boot         events.Boot            `json:"boot"`
	Reason       events.SelectionReason `json:"reason"`
	FallbackFrom string                 `json:"fallback_from,omitempty"`
	LeftBehind   Ref                    `json:"left_behind,omitzero"`
	// Epoch identifies the sandbox's record of started commands.
	Epoch string `json:"epoch"`
}

// Describe gives the sandbox field of a result, or nil if there is no sandbox.
func (b Binding) Describe() *events.Sandbox {
	if b.Ref == (Ref{}) {
		return nil
	}
	return &events.Sandbox{
		Provider: b.Provider, ID: b.ID, Identity: b.String(), Boot: b.Boot,
		SelectionReason: b.Reason, FallbackFrom: b.FallbackFrom, LeftBehind: b.LeftBehind.String(),
	}
}

// Held gives the sandbox that the session holds, or nil.
func (r *Record) Held(s *Session) *Sandbox {
	if box := r.Sandbox(s.Binding.Ref); box != nil && box.Meter.Held(s.Holder) {
		return box
	}
	return nil
}

// WorkedIn notes that the user's latest files are in a sandbox, unless that is beyond use by now.
func (t Change) WorkedIn(box *Sandbox) {
	if !box.Dead() {
		t.LastWorked = box.Ref
	}
}

// StillUses puts off the pause of a sandbox that an open session has moved from, with a command still running there.
func (t Change) StillUses(s *Session, ref Ref) {
	if box := t.Sandbox(ref); box != nil && ref != s.Binding.Ref && t.Held(s) != nil {
		box.IdleFrom = max(box.IdleFrom, t.Now)
	}
}

// GaveUp reports whether the sandbox that the session last held was terminated or is long gone, and is not where the user last worked.
func (t Change) GaveUp(s *Session) bool {
	box := t.Sandbox(s.Binding.Ref)
	return t.LastWorked != s.Binding.Ref && (box == nil || box.DoomedBy != "")
}

// Bind makes the session hold a sandbox from the given time. It reports false
// if the sandbox has stopped being usable since it was made ready.
func (t Change) Bind(s *Session, b Binding, from Time) bool {
	box := t.Sandbox(b.Ref)
	if box == nil || box.Dead() || !box.Running(t.Now) || t.pausing(box) {
		return false
	}
	b.LeftBehind = t.leftBehind(s, b.Ref)
	if t.Held(s) != box {
		t.LetGo(s, t.Now)
		box.Meter.Join(s.Holder, from)
		t.read(box)
	}
	s.Binding, s.CameFrom, t.LastWorked = b, Ref{}, b.Ref
	s.Binds++
	s.cost(b.Ref)
	box.Fresh, box.NeedsProbe, box.WokeUnready, box.WantedUntil, box.StopAsked = false, false, false, 0, 0
	if box.Role == Retired && t.Current(box.Provider) == nil {
		box.Role = Current // it works after all, and nothing has taken its place
	}
	t.Renew(s)
	return true
}

// leftBehind names the sandbox whose files the session will miss in next.
func (t Change) leftBehind(s *Session, next Ref) Ref {
	if s.Binding.Ref == next && t.Held(s) != nil {
		return s.Binding.LeftBehind
	}
	for _, earlier := range []Ref{s.Binding.Ref, s.CameFrom, t.LastWorked} {
		if earlier != next && earlier != (Ref{}) {
			return earlier
		}
	}
	return Ref{}
}

// LetGo ends the session's hold on its sandbox, if it has one.
func (t Change) LetGo(s *Session, at Time) {
	box := t.Held(s)
	if box == nil {
		return
	}
	box.Meter.Leave(s.Holder, at)
	box.IdleFrom = max(box.IdleFrom, at)
	t.oweCost(box)
	t.read(box)
}
