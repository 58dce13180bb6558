package state

import (
	"cmp"
	"time"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/meter"
	"github.com/sandmeter/sandmeter/internal/providers"
)

// Providers count in whole seconds, so a smaller difference is no evidence.
const countResolution Time = 1000

// Counter relates the provider's lifetime counters to our own figures.
type Counter struct {
	// TheirMS and OurMS are the running time by each count, when they last agreed.
	TheirMS int64 `json:"their_ms,omitempty"`
	OurMS   int64 `json:"our_ms,omitempty"`
	// Adopted means that the counters began before we did. Until a read has
	// succeeded, TimeUnknown and CostUnknown say that we cannot tell how far.
	Adopted     bool `json:"adopted,omitempty"`
	TimeUnknown bool `json:"time_unknown,omitempty"`
	CostUnknown bool `json:"cost_unknown,omitempty"`
	// Prior is the part of the provider's cost that is not ours to charge.
	Prior events.Micros `json:"prior,omitempty"`
}

// markUnverified notes that the sandbox may have started or stopped unseen since from.
// The provider's count of running time settles it.
func (rec Change) markUnverified(box *Sandbox, from Time) {
	if rec.Policy.Traits[box.Provider].ReportsUsage {
		box.UnverifiedSpan = meter.Span{From: min(from, cmp.Or(box.UnverifiedSpan.From, from)), To: rec.Now}
		rec.scheduleCostRead(box)
	}
}

func (rec Change) scheduleCostRead(box *Sandbox) {
	if rec.Policy.Traits[box.Provider].ReportsUsage {
		box.CostOwed = rec.Now
	}
}

// applyRuntimeCount holds the provider's count of running time, read at the given time,
// against ours. The count may stall, reset or include pauses, so it never does
// more than settle a window in which we did not see what happened.
func (rec Change) applyRuntimeCount(box *Sandbox, runtime time.Duration, at Time) {
	c, m := &box.Counter, &box.Meter
	theirs := runtime.Milliseconds()
	window := box.UnverifiedSpan.Within(meter.Span{From: m.Horizon, To: at})
	ran := m.Runs.Within(window)
	// The window can only explain so much either way.
	least, most := -ran.MS()-2*int64(countResolution), window.MS()-ran.MS()+2*int64(countResolution)

	diff := theirs - c.TheirMS - (m.RanUntil(at) - c.OurMS)
	// While it seems to run, a count that is merely short may be that of a pause that we have yet to notice.
	if reset := theirs < c.TheirMS || diff < least && !box.Awake(); reset && box.Resumed {
		diff = theirs - m.Runs.Within(meter.Span{From: box.Run.From, To: at}).MS()
	}
	stalled := theirs == c.TheirMS && (box.Awake() || theirs == 0 && !box.NeverRan)
	ours, small := m.RanUntil(at), max(diff, -diff) <= int64(countResolution)
	switch {
	case c.TimeUnknown:
		diff = 0
	case small && (window.MS() == 0 || stalled || box.Awake()):
		// Only a count that has stopped is good to a second: a running one is also as old as the read took.
	case window.MS() > 0 && diff > most && box.State != providers.Paused:
		diff = 0 // the count includes time that we do not charge, and we start afresh from it
	case window.MS() == 0 || stalled || diff < least || diff > most:
		// The old point of agreement is kept: the difference may be a pause or a wake that we have yet to notice.
		box.UnverifiedSpan = meter.Span{}
		return
	case diff < 0:
		m.Runs = m.Runs.Without(ran.Last(-diff)...)
	default:
		for _, found := range (meter.Spans{window}).Without(ran...).Last(diff) {
			m.Runs = m.Runs.With(found)
		}
	}
	// A cut may be for a pause that we have yet to record, which will cut again. So the window waits for the next count.
	if small || diff >= 0 || !box.Awake() {
		box.UnverifiedSpan = meter.Span{}
	}
	// What is left of the difference is carried on, or errors of under a second each would add up unnoticed.
	c.TheirMS, c.OurMS, c.TimeUnknown = theirs, ours+diff, false
}

// Report takes a read of the provider's counters, asked and answered at the given
// times. It reports false if the read gave no cost, which is not a cost of zero.
func (rec Change) Report(box *Sandbox, usage providers.Usage, read meter.Span) bool {
	if usage.Runtime != nil && read.From >= box.UnverifiedSpan.To {
		rec.applyRuntimeCount(box, *usage.Runtime, read.To)
	}
	rec.takeReadings(box)
	if usage.Cost == nil || box.Meter.Owes(rec.Now) {
		return false
	}
	c, m := &box.Counter, &box.Meter
	switch {
	case c.CostUnknown:
		c.Prior, c.CostUnknown = *usage.Cost-m.Total(), false
	case c.Adopted && m.Reported != nil && *usage.Cost < c.Prior:
		// The provider's counter has reset, and what came before adoption went with it.
		c.Prior = -*m.Reported
	}
	rec.enqueue(box, m.Report(rec.Policy.Rates, rec.Now, *usage.Cost-c.Prior))
	box.CostRead = read.To
	if read.From >= box.CostOwed {
		box.CostOwed = 0
	}
	rec.enforceBudgets()
	return true
}
