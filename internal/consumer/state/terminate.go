package state

import (
	"slices"

	"github.com/sandmeter/sandmeter/internal/providers"
)

// Terminate dooms one sandbox or, given the zero Ref, all, and closes the
// sessions that held them. The same command dooms nothing a second time.
func (t Change) Terminate(commandID string, only Ref) {
	if slices.Contains(t.Terminates, commandID) {
		return
	}
	const kept = 8
	t.Terminates = lastN(append(t.Terminates, commandID), kept)
	all := only == Ref{}
	for _, box := range t.Sandboxes {
		if all || box.Ref == only {
			t.MarkForDestroy(box, commandID)
		}
	}
	for _, s := range t.Sessions {
		if s.Open() && (all || s.Binding.Ref == only) {
			t.Close(s, Terminated, t.Now)
		}
	}
	if all || t.LastWorked == only {
		t.LastWorked = Ref{}
		if left := find(t.Sandboxes, func(b *Sandbox) bool { return b.Role == Current && !b.Dead() && !b.Fresh }); left != nil {
			t.LastWorked = left.Ref
		}
	}
	for _, c := range t.Creates {
		if all {
			t.Abandon(c.Token, false)
		}
	}
}

// MarkForDestroy marks a sandbox for destruction by a terminate command, unless an earlier one has accounted for it.
func (t Change) MarkForDestroy(box *Sandbox, commandID string) {
	if box.State == providers.Gone && (box.Killed || box.DoomedBy != "") {
		return
	}
	box.Role, box.DoomedBy = Doomed, commandID
	// The command destroys it at once, and background work only steps in if that fails.
	*box.wait(Destroy) = Wait{Until: t.Now.Add(t.Policy.ClaimFor(Destroy)), Held: true}
}
