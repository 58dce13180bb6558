package state

import (
	"cmp"
	"time"

	"github.com/sandmeter/sandmeter/internal/providers"
)

// Observation is a provider's answer about one sandbox. The times in Sandbox and
// Runs are on the provider's clock, and the rest on the deployment's.
type Observation struct {
	providers.Sandbox
	// Generation is the sandbox's when the question was asked.
	Generation int
	// Asked, if set, is when the call was first sent, and At is when the answer came.
	Asked, At Time
	// Caused means that the answer follows our own create, resume, pause or
	// destroy at once, so that a change of state happened at At.
	Caused bool
	// Clock is the latest measurement of the provider's clock, or nil.
	Clock *ClockBounds
	// TTL is how long a sandbox found running is taken to run on, if the provider does not say.
	TTL time.Duration
	// Runs is the provider's history of the sandbox, if it was asked for.
	Runs []providers.Run
	// Swept is when the provider last listed all that was running.
	Swept Time
}

const (
	// promptAnswer is how soon a call must be answered for the answer's time to stand for the change's.
	promptAnswer = 250 * time.Millisecond
	// dyingTime is how long a sandbox that we destroyed may still be shown as running.
	dyingTime = 5 * time.Second
)

// Observe brings the record of a sandbox in line with a provider's answer. It
// reports false, and changes nothing, if the answer may be older than the record.
func (rec Change) Observe(box *Sandbox, o Observation) bool {
	if box.outdates(o) {
		return false
	}
	box.followClock(o.Clock)
	rec.applyRuns(box, o.Runs)
	box.Template = cmp.Or(o.Template, box.Template)
	if o.VCPUs > 0 && o.MemoryMB > 0 {
		box.Meter.VCPUs, box.Meter.MemoryMB = o.VCPUs, o.MemoryMB
	}
	box.CheckAt = 0
	switch o.State {
	case providers.Starting:
		box.CheckAt = rec.Now.Add(rec.Policy.MeterInterval)
		return true
	case providers.Running:
		rec.seenRunning(box, o)
		rec.applyLaterHistory(box, o.Runs)
	default:
		rec.seenStopped(box, o)
	}
	if o.Caused && o.Asked != 0 && o.At > o.Asked.Add(promptAnswer) {
		// The call was repeated, or its sender was held up: the change came at some time since it was sent.
		rec.markUnverified(box, o.Asked)
	}
	box.Seen, box.ListMismatch, box.Unlisted = max(box.Seen, o.At), false, 0
	if o.Runtime != nil {
		counted := o.At
		if o.State == providers.Gone {
			counted = max(o.At, rec.Now) // the count is final, so it also covers what was charged after the answer came
		}
		rec.applyRuntimeCount(box, *o.Runtime, counted)
	}
	if o.Caused && o.State == providers.Running {
		// The session that woke it is about to join, and pays for this time too.
		box.ReadingAt = rec.Now.Add(rec.Policy.MeterInterval)
	} else {
		rec.takeReadings(box)
	}
	return true
}

// outdates reports whether the record knows of something later than the answer does.
func (s *Sandbox) outdates(o Observation) bool {
	if o.Generation != s.Generation {
		return true
	}
	survived := o.State == providers.Running && o.At >= s.Changed.Add(dyingTime)
	return s.Killed && o.State != providers.Gone && !survived
}

// Surprises reports whether the provider's word differs from the record.
func (s *Sandbox) Surprises(seen providers.Sandbox, now Time) bool {
	return seen.State != s.State || s.isNewRun(seen) || (seen.State == providers.Running && !s.Running(now))
}

// setState records a new state, and what follows from it.
func (rec Change) setState(box *Sandbox, state providers.State) {
	if box.State == providers.Gone {
		rec.reinstate(box) // the word that it was gone was false, and its files are still the user's
	}
	box.State, box.Changed, box.Meter.Destroyed = state, rec.Now, state == providers.Gone
	box.NeverRan = box.Booting && state != providers.Running
	box.Booting = false
	box.Generation++
	if state == providers.Running {
		box.Killed = false
		if w := box.Waits[Kill]; w != nil && !w.Held {
			delete(box.Waits, Kill) // the next pause waits for a fresh try at what is left to kill
		}
		return
	}
	rec.scheduleCostRead(box)
	if state != providers.Paused {
		box.retire()
		box.Stops = nil
		for _, h := range box.Meter.Holders() {
			box.Meter.Leave(h, rec.Now)
		}
	}
}
