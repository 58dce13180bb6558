package state

import (
	"time"

	"github.com/sandmeter/sandmeter/internal/meter"
)

// Run is one stretch of running.
type Run struct {
	meter.Span
	// Key is the provider's own start time for it, if it gives one.
	Key Time `json:"key,omitempty"`
	// Exact means that its end is known rather than assumed.
	Exact bool `json:"exact,omitempty"`
}

// keptRuns bounds the earlier runs that a record holds for history to speak of.
const keptRuns = 8

func (rec Change) beginRun(box *Sandbox, at Time) {
	if box.Run.MS() > 0 {
		box.Ended, box.Resumed = lastN(append(box.Ended, box.Run), keptRuns), true
	}
	box.Run, box.RenewAt = Run{Span: meter.Span{From: at, To: at}}, 0
	box.Changed = rec.Now
	box.Generation++
}

func (rec Change) endRun(box *Sandbox, at Time, exact bool) {
	if !exact {
		at = min(at, box.Run.To)
	}
	rec.runUntil(box, at)
	box.Run.Exact = exact
}

// runUntil moves the end of the latest run.
func (rec Change) runUntil(box *Sandbox, end Time) {
	end = max(end, box.Run.From)
	// Only the difference is edited, so that what the provider's counter has cut out of the run stays out.
	box.Meter.Runs = box.Meter.Runs.With(meter.Span{From: box.Run.To, To: end}).Without(meter.Span{From: end, To: box.Run.To})
	box.Run.To = end
}

// Renewed records that the provider's deadline is now ttl after asked.
func (rec Change) Renewed(box *Sandbox, generation int, asked Time, ttl time.Duration) {
	if generation == box.Generation && box.Awake() {
		rec.runUntil(box, asked.Add(ttl))
		box.RenewAt = asked.Add(ttl / 2)
	}
}
