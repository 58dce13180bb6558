package state

import (
	"cmp"
	"time"

	"github.com/sandmeter/sandmeter/internal/providers"
)

// NoteListMismatch asks for a check of a sandbox that a list begun at swept showed otherwise than it is believed to be.
// before is when the list before that one began. lacked means that the list did not have it at all: if the
// check then finds it stopped at an unknown time, it is charged until now, however late that check is.
func (rec Change) NoteListMismatch(box *Sandbox, swept, before Time, lacked bool) {
	if box.Changed >= swept {
		return
	}
	if lacked {
		box.Unlisted = cmp.Or(box.Unlisted, rec.Now)
	}
	if !box.Awake() {
		box.Seen = rec.lastKnownStopped(box, before)
	}
	box.ListMismatch = true
	box.CheckAt = min(cmp.Or(box.CheckAt, rec.Now), rec.Now)
}

// lastKnownStopped is the last time that a stopped sandbox is known not to have run, given when the latest complete list began.
func (rec Change) lastKnownStopped(box *Sandbox, swept Time) Time {
	if box.ListMismatch {
		swept = 0
	}
	// A list that shifts between its pages can miss a sandbox once.
	return max(box.Seen, box.Run.To, swept.Add(-rec.Policy.MeterInterval))
}

// Confirm records that a list begun at swept showed the sandbox as it is believed
// to be. Whatever a list shows otherwise is marked for a check before the list counts.
func (rec Change) Confirm(box *Sandbox, swept Time) {
	if box.State != providers.Running || box.CheckAt != 0 || swept <= max(box.Seen, box.Changed) {
		return
	}
	if swept > box.Seen.Add(rec.Policy.maxUnobserved()) {
		rec.markUnverified(box, box.Seen)
	}
	box.Seen, box.Run.SeenRunning = swept, swept
}

// maxUnobserved is how long a sandbox can go unseen before it may have been paused and woken meanwhile.
func (p *Policy) maxUnobserved() time.Duration { return 2 * p.MeterInterval }
