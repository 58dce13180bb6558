package state

import (
	"cmp"
	"time"

	"github.com/sandmeter/sandmeter/internal/meter"
	"github.com/sandmeter/sandmeter/internal/providers"
)

// Observation is a provider's answer about one sandbox.
type Observation struct {
	providers.Sandbox
	// Generation is the sandbox's when the question was asked, and At is when the answer came.
	Generation int
	At         Time
	// Caused means that the answer follows our own create, resume, pause or
	// destroy at once, so that a change of state happened at At.
	Caused bool
	// Asked, if set, is when that call was first sent.
	Asked Time
	// TTL is how long a sandbox found running is taken to run on, if the provider does not say.
	TTL time.Duration
	// Runs is the provider's history of the sandbox, if it was asked for.
	Runs []providers.Run
	// Swept is when the provider last listed all that was running.
	Swept Time
}

// promptAnswer is how soon a call must be answered for the answer's time to stand for the change's.
const promptAnswer = 250 * time.Millisecond

// Observe brings the belief about a sandbox in line with a sighting. It reports
// false, and changes nothing, if the sighting may be older than the belief.
//
// The provider's times are on the provider's clock, so each is clamped to the
// window in which we know, by ours, that the change must have happened.
func (rec Change) Observe(box *Sandbox, s Observation) bool {
	key := meter.At(s.RunStarted)
	const dying = 5 * time.Second // how long a sandbox that we destroyed may still be shown
	if s.Generation != box.Generation || key != 0 && key < box.Run.Key ||
		box.Killed && s.State != providers.Gone && (s.State != providers.Running || s.At < box.Changed.Add(dying)) {
		return false
	}
	rec.recallAll(box, s.Runs)
	box.Template = cmp.Or(s.Template, box.Template)
	if s.VCPUs > 0 && s.MemoryMB > 0 {
		box.Meter.VCPUs, box.Meter.MemoryMB = s.VCPUs, s.MemoryMB
	}
	box.CheckAt = 0
	switch s.State {
	case providers.Starting:
		box.CheckAt = rec.Now.Add(rec.Policy.MeterInterval)
		return true
	case providers.Running:
		rec.seenRunning(box, s)
		rec.recallOvertaking(box, s.Runs)
	default:
		rec.seenStopped(box, s)
	}
	if s.Caused && s.Asked != 0 && s.At > s.Asked.Add(promptAnswer) {
		// The call was repeated, or its sender was held up: the change came at some time since it was sent.
		rec.markUnverified(box, s.Asked)
	}
	box.Seen, box.ListMismatch = max(box.Seen, s.At), false
	if s.Runtime != nil {
		counted := s.At
		if s.State == providers.Gone {
			counted = max(s.At, rec.Now) // the count is final, so it also covers what was charged after the answer came
		}
		rec.applyRuntimeCount(box, *s.Runtime, counted)
	}
	if s.Caused && s.State == providers.Running {
		// The session that woke it is about to join, and pays for this time too.
		box.ReadingAt = rec.Now.Add(rec.Policy.MeterInterval)
	} else {
		rec.takeReadings(box)
	}
	return true
}

// isNewRun reports whether the provider speaks of a later run than the one that we know.
func (s *Sandbox) isNewRun(seen providers.Sandbox) bool {
	return s.Run.Key != 0 && meter.At(seen.RunStarted) > s.Run.Key
}

// Surprises reports whether the provider's word differs from the belief.
func (s *Sandbox) Surprises(seen providers.Sandbox, now Time) bool {
	return seen.State != s.State || s.isNewRun(seen) || seen.State == providers.Running && !s.Running(now)
}

func (rec Change) seenRunning(box *Sandbox, s Observation) {
	key := meter.At(s.RunStarted)
	switch {
	case box.Booting:
		rec.booted(box, s)
	case box.isNewRun(s.Sandbox):
		rec.startNewRun(box, s)
	case box.Awake():
		if box.ListMismatch || box.Run.To < s.At || s.At > box.Seen.Add(rec.Policy.maxUnobserved()) {
			rec.markUnverified(box, box.Seen)
		}
	case key != 0 && key == box.Run.Key:
		// It never stopped: the provider's earlier word was false.
		box.Run.Exact, box.RenewAt = false, rec.Now
	default:
		rec.woke(box, s)
	}
	box.Run.Key, box.WakeAsked = cmp.Or(key, box.Run.Key), 0

	deadline := meter.At(s.Deadline)
	if deadline <= s.At {
		deadline = box.Run.To
	}
	if deadline <= s.At {
		deadline = s.At.Add(s.TTL)
	}
	rec.runUntil(box, deadline)
	box.RenewAt = min(cmp.Or(box.RenewAt, meter.Forever), (s.At+deadline)/2)
	if box.State != providers.Running {
		box.IdleFrom = max(box.IdleFrom, box.Run.From)
		rec.setState(box, providers.Running)
	}
}

// booted trims the time that a new sandbox spent starting, which no provider bills.
func (rec Change) booted(box *Sandbox, s Observation) {
	started := cmp.Or(meter.At(s.RunStarted), meter.At(s.FirstStarted))
	if started == 0 {
		rec.markUnverified(box, box.Run.From)
		return
	}
	started = started.Clamp(box.Run.From, s.At)
	box.Meter.Runs = box.Meter.Runs.Without(meter.Span{From: box.Run.From, To: started})
	box.Run.From = started
}

// startNewRun closes the known run, if it is open, where the provider's latest
// began. That may be too late; its history will say.
func (rec Change) startNewRun(box *Sandbox, s Observation) {
	started := meter.At(s.RunStarted).Clamp(box.Run.From, s.At)
	if box.Awake() {
		rec.endRun(box, started, false)
	}
	rec.beginRun(box, started)
	box.Run.Key = meter.At(s.RunStarted)
}

// woke starts a run that began at a time which the provider may not give.
func (rec Change) woke(box *Sandbox, s Observation) {
	asleep := rec.lastKnownStopped(box, s.Swept)
	switch {
	case !s.RunStarted.IsZero():
		rec.beginRun(box, meter.At(s.RunStarted).Clamp(box.Run.To, s.At))
	case s.Caused:
		rec.beginRun(box, s.At)
	default:
		// The latest time that fits: a true-up mends a charge that is too low, but nothing mends one too high.
		rec.beginRun(box, cmp.Or(box.WakeAsked, s.At).Clamp(asleep, s.At))
		rec.markUnverified(box, min(box.Run.From, asleep))
	}
}

func (rec Change) seenStopped(box *Sandbox, s Observation) {
	ended := meter.At(s.RunEnded)
	switch {
	case box.isNewRun(s.Sandbox):
		rec.startNewRun(box, s)
		rec.endRun(box, cmp.Or(ended, s.At).Clamp(box.Run.From, s.At), ended != 0)
	case !box.Awake():
		if box.ListMismatch {
			// A list showed it running, and it has stopped again.
			rec.markUnverified(box, box.Seen)
		}
		if box.WakeAsked != 0 && s.At >= box.WantedUntil {
			// A resume was sent, and nobody saw what came of it.
			rec.markUnverified(box, box.WakeAsked)
			box.WakeAsked = 0
		}
	case ended != 0:
		rec.endRun(box, ended.Clamp(box.Run.From, s.At), true)
	case s.Caused && !box.Booting:
		rec.endRun(box, s.At, true)
	default:
		latest := min(s.At, box.Run.To, cmp.Or(meter.At(s.GoneAt), meter.Forever), cmp.Or(box.StopAsked, meter.Forever))
		rec.markUnverified(box, min(box.Seen, latest))
		rec.endRun(box, max(latest, box.Seen), false)
	}
	if box.State != s.State {
		rec.setState(box, s.State)
	}
	if box.WakeAsked != 0 {
		box.CheckAt = box.WantedUntil
	}
	box.StopAsked = 0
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
