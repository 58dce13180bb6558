package state

import (
	"cmp"
	"time"

	"github.com/sandmeter/sandmeter/internal/meter"
	"github.com/sandmeter/sandmeter/internal/providers"
)

// This file decides what time is charged: a sandbox is charged for its runs. Each
// end of a run is set by the best evidence there is.
//
//	Evidence                    A run starts                     A run ends
//	the provider gives a time   then                             then, but not before we last saw it run
//	we caused the change        when our call was answered       when our call was answered
//	neither                     when we asked for it or saw it   when we asked for it or saw it
//	nothing yet                 (no run)                         at the provider's deadline
//
// Evidence that comes later moves those ends, and the meter then makes a correction.
// It is a provider's history of runs (history.go) or its count of running seconds (counter.go).

// Run is one stretch of running.
type Run struct {
	meter.Span
	// Key is the provider's own start time for it, on the provider's clock. It tells one run from another.
	Key Time `json:"key,omitempty"`
	// Offset is how far ahead that clock is taken to be for this run; see [ProviderClock].
	Offset Time `json:"offset,omitempty"`
	// SeenRunning is the latest time at which we know that it had not ended.
	SeenRunning Time `json:"seen_running,omitempty"`
	// Exact means that its end is known rather than assumed.
	Exact bool `json:"exact,omitempty"`
	// LostBackTo is set if the run is in no snapshot: a resume takes the disk back to this time.
	LostBackTo Time `json:"lost_back_to,omitempty"`
}

// keptRuns bounds the earlier runs that a record holds for history to speak of.
const keptRuns = 8

// earliestEnd keeps any provider's time from refunding what we saw running.
func (r Run) earliestEnd() Time { return max(r.From, r.SeenRunning) }

// isNewRun reports whether the provider speaks of a later run than the one that we know.
// What is running now is the latest, even if a clock that was set back gives it an earlier start.
func (s *Sandbox) isNewRun(seen providers.Sandbox) bool {
	key := meter.At(seen.RunStarted)
	if key == 0 || s.Run.Key == 0 {
		return false
	}
	return key > s.Run.Key || (key < s.Run.Key && seen.State == providers.Running)
}

// seenRunning starts a run, or goes on with the one that is known, until the provider's deadline.
func (rec Change) seenRunning(box *Sandbox, o Observation) {
	key := meter.At(o.RunStarted)
	switch {
	case box.Booting:
		rec.booted(box, o)
	case box.Awake() && box.isNewRun(o.Sandbox):
		rec.restarted(box, o)
	case box.Awake():
		if box.ListMismatch || box.Run.To < o.At || o.At > box.Seen.Add(rec.Policy.maxUnobserved()) {
			rec.markUnverified(box, box.Seen)
		}
	case key != 0 && key == box.Run.Key:
		// It never stopped: the provider's earlier word was false.
		box.Run.Exact, box.Run.LostBackTo, box.RenewAt = false, 0, rec.Now
	default:
		rec.woke(box, o)
	}
	box.Run.Key, box.WakeAsked = cmp.Or(key, box.Run.Key), 0
	box.Run.SeenRunning = max(box.Run.SeenRunning, o.Asked)

	deadline := box.deadline(o)
	box.runUntil(deadline)
	box.RenewAt = min(cmp.Or(box.RenewAt, meter.Forever), (o.At+deadline)/2)
	if box.State != providers.Running {
		box.IdleFrom = max(box.IdleFrom, box.Run.From)
		rec.setState(box, providers.Running)
	}
}

// deadline is when the provider will stop a sandbox that it has just called running.
func (s *Sandbox) deadline(o Observation) Time {
	for _, at := range []Time{o.At.Add(o.TimeLeft), s.Clock.ours(o.Deadline), s.Run.To} {
		if at > o.At {
			return at
		}
	}
	return o.At.Add(o.TTL)
}

// booted takes off the time that a new sandbox spent starting, which no provider bills.
func (rec Change) booted(box *Sandbox, o Observation) {
	theirs := o.RunStarted
	if theirs.IsZero() {
		theirs = o.FirstStarted
	}
	if theirs.IsZero() {
		rec.markUnverified(box, box.Run.From)
		return
	}
	claimed := box.Clock.ours(theirs)
	started := box.Clock.calibrate(theirs, meter.Span{From: box.Run.From, To: o.At})
	if abs(claimed-started) > countResolution {
		rec.markUnverified(box, box.Run.From)
	}
	box.delayStart(&box.Run, started)
}

// delayStart moves the start of a run that has been charged since its create was sent.
func (s *Sandbox) delayStart(run *Run, started Time) {
	s.Meter.Runs = s.Meter.Runs.Without(meter.Span{From: run.From, To: started})
	run.From, run.Offset = started, s.Clock.Offset
}

// restarted begins a run that the provider gives the start of. If the run before
// is still open, it ends there, or when we asked it to. The provider's history may put that right.
func (rec Change) restarted(box *Sandbox, o Observation) {
	started := box.Clock.ours(o.RunStarted).Clamp(box.Run.earliestEnd(), o.At)
	if box.Awake() {
		box.endRun(min(started, max(box.Seen, cmp.Or(box.StopAsked, started))), false)
		box.StopAsked = 0
	}
	rec.beginRun(box, started)
	box.Run.Key = meter.At(o.RunStarted)
}

// woke begins the run of a sandbox that was known to be stopped.
func (rec Change) woke(box *Sandbox, o Observation) {
	timed := !o.RunStarted.IsZero()
	switch {
	case timed && o.Caused && o.Asked != 0:
		rec.beginRun(box, box.Clock.calibrate(o.RunStarted, meter.Span{From: o.Asked, To: o.At}))
	case timed:
		rec.restarted(box, o)
	case o.Caused:
		rec.beginRun(box, o.At)
	default:
		// Take the latest time that fits: a true-up mends a charge that is too low, but nothing mends one too high.
		stopped := rec.lastKnownStopped(box, o.Swept)
		rec.beginRun(box, cmp.Or(box.WakeAsked, o.At).Clamp(stopped, o.At))
		rec.markUnverified(box, min(box.Run.From, stopped))
	}
}

// seenStopped ends the run, if one is open, of a sandbox that is paused, broken or gone.
func (rec Change) seenStopped(box *Sandbox, o Observation) {
	if box.Booting {
		rec.booted(box, o)
	}
	newRun := box.isNewRun(o.Sandbox)
	if newRun {
		rec.restarted(box, o)
	}
	lost := box.describesEarlierSnapshot(o.Sandbox)
	if lost && o.State == providers.Paused {
		box.noteLostRun(o.Sandbox)
	}
	switch {
	case !box.Awake() && !newRun:
		rec.stillStopped(box, o)
	case !o.RunEnded.IsZero() && !lost:
		ended := meter.At(o.RunEnded) - box.Run.Offset
		box.endRun(ended.Clamp(box.Run.earliestEnd(), o.At), true)
	case newRun:
		// It started and stopped unseen, so nothing is charged unless its history says for how long.
	case o.Caused && !box.Booting && !lost:
		box.endRun(o.At, true)
	default:
		gone := cmp.Or(box.Clock.ours(o.GoneAt), meter.Forever)
		latest := min(o.At, box.Run.To, gone, cmp.Or(box.StopAsked, meter.Forever), cmp.Or(box.Unlisted, meter.Forever))
		rec.markUnverified(box, min(box.Seen, latest))
		box.endRun(max(latest, box.Seen), false)
	}
	if box.State != o.State {
		rec.setState(box, o.State)
	}
	if box.WakeAsked != 0 {
		box.CheckAt = box.WantedUntil
	}
	box.StopAsked = 0
}

// stillStopped notes any sign that a stopped sandbox has run since it was last seen.
func (rec Change) stillStopped(box *Sandbox, o Observation) {
	if box.ListMismatch {
		// A list showed it running, and it has stopped again.
		rec.markUnverified(box, box.Seen)
	}
	if box.WakeAsked != 0 && o.At >= box.WantedUntil {
		// A resume was sent, and nobody saw what came of it.
		rec.markUnverified(box, box.WakeAsked)
		box.WakeAsked = 0
	}
}

// Renewed records that the provider's deadline is now ttl after asked.
func (rec Change) Renewed(box *Sandbox, generation int, asked Time, ttl time.Duration) {
	if generation == box.Generation && box.Awake() {
		box.runUntil(asked.Add(ttl))
		box.RenewAt = asked.Add(ttl / 2)
	}
}

func (rec Change) beginRun(box *Sandbox, at Time) {
	if box.Run.LostBackTo != 0 {
		rec.rollBack(box)
	}
	if box.Run.MS() > 0 {
		box.Ended, box.Resumed = lastN(append(box.Ended, box.Run), keptRuns), true
	}
	box.Run, box.RenewAt = Run{Span: meter.Span{From: at, To: at}, Offset: box.Clock.Offset}, 0
	box.Changed, box.Unlisted = rec.Now, 0
	box.Generation++
}

// endRun ends the latest run. An end that is only assumed is never later than the provider's deadline.
func (s *Sandbox) endRun(at Time, exact bool) {
	if !exact {
		at = min(at, s.Run.To)
	}
	s.runUntil(at)
	s.Run.Exact = exact
}

// runUntil moves the end of the latest run.
func (s *Sandbox) runUntil(end Time) { s.moveEnd(&s.Run, end) }

// moveEnd moves the end of a known run. What it loses stays charged where another run is known to cover it.
func (s *Sandbox) moveEnd(run *Run, end Time) {
	end = max(end, run.From)
	cut := meter.Spans{{From: end, To: run.To}}
	for i, other := range s.Ended {
		if other.Exact && run != &s.Ended[i] {
			cut = cut.Without(other.Span)
		}
	}
	// Only the difference is edited, so that what the provider's counter has cut out of the run stays out.
	s.Meter.Runs = s.Meter.Runs.With(meter.Span{From: run.To, To: end}).Without(cut...)
	run.To = end
}
