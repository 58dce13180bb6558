package state

import (
	"slices"

	"github.com/sandmeter/sandmeter/internal/providers"
)

// Terminate dooms one sandbox or, given the zero Ref, all, and closes the
// sessions that held them. The same command dooms nothing a second time.
func (rec Change) Terminate(commandID string, only Ref) {
	if slices.Contains(rec.Terminates, commandID) {
		return
	}
	const kept = 8
	rec.Terminates = lastN(append(rec.Terminates, commandID), kept)
	all := only == Ref{}
	for _, box := range rec.Sandboxes {
		if all || box.Ref == only {
			rec.MarkForDestroy(box, commandID)
		}
	}
	for _, s := range rec.Sessions {
		if s.Open() && (all || s.Binding.Ref == only) {
			rec.Close(s, Terminated, rec.Now)
		}
	}
	if all || rec.LastWorked == only {
		rec.LastWorked = Ref{}
		if left := find(rec.Sandboxes, func(b *Sandbox) bool { return b.Role == Current && !b.Dead() && !b.Fresh }); left != nil {
			rec.LastWorked = left.Ref
		}
	}
	for _, c := range rec.Creates {
		if all {
			rec.Abandon(c.Token, false)
		}
	}
}

// MarkForDestroy marks a sandbox for destruction by a terminate command, unless an earlier one has accounted for it.
func (rec Change) MarkForDestroy(box *Sandbox, commandID string) {
	if box.State == providers.Gone && (box.Killed || box.DoomedBy != "") {
		return
	}
	box.Role, box.DoomedBy = Doomed, commandID
	// The command destroys it at once, and background work only steps in if that fails.
	*box.wait(Destroy) = Wait{Until: rec.Now.Add(rec.Policy.ClaimFor(Destroy)), Held: true}
}
