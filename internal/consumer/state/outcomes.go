package state

import (
	"slices"

	"github.com/sandmeter/sandmeter/internal/providers"
)

// ExtendCreate keeps others from looking for the sandbox of a create whose sender still waits for it.
func (rec Change) ExtendCreate(c *Create) {
	if !c.Abandoned {
		c.Until = rec.Now.Add(rec.Policy.AckWait)
	}
}

// RepeatCreate comes before a create is sent a second time.
func (rec Change) RepeatCreate(c *Create) { c.Repeated = true }

// Destroyed records the answer to a destroy. byUs is false if the sandbox was gone before.
func (rec Change) Destroyed(box *Sandbox, answer Observation, byUs bool) {
	// Nothing can overtake this answer: a destroyed sandbox has no later state.
	answer.Generation = box.Generation
	rec.Confirm(box, answer.Swept)
	rec.Observe(box, answer)
	box.Killed = box.Killed || byUs
}

// StopsDone records that the commands of these sessions have been killed.
func (rec Change) StopsDone(box *Sandbox, done []Stop) {
	box.Stops = slices.DeleteFunc(box.Stops, func(s Stop) bool { return slices.Contains(done, s) })
}

// CostNotFound follows a read of the counters that found no sandbox. Those of a destroyed one will not come back.
func (rec Change) CostNotFound(box *Sandbox) {
	if box.State == providers.Gone {
		box.CostOwed = 0
	}
}

// SendFailed makes every unsent reading urgent, so that it is sent again without waiting for the next.
func (rec Change) SendFailed() {
	for i := range rec.Outbox {
		rec.Outbox[i].Routine = false
	}
}

// NoteBackground records that the session has a command which outlives its result.
func (rec Change) NoteBackground(s *Session) { s.Background = true }

// AsReleased gives a copy of a lapsed session that cannot be reopened.
func (s *Session) AsReleased() *Session {
	released := *s
	released.Ending = Released
	return &released
}
