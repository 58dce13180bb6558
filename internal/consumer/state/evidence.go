package state

import (
	"cmp"
	"slices"
	"time"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/meter"
	"github.com/sandmeter/sandmeter/internal/providers"
)

// Providers count in whole seconds, so a smaller difference is no evidence.
const grain Time = 1000

// keptRuns bounds the earlier runs that a record holds for history to speak of.
const keptRuns = 8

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

// doubt notes that the sandbox may have started or stopped unseen since from.
// The provider's count of running time settles it.
func (t Change) doubt(box *Sandbox, from Time) {
	if t.Policy.Traits[box.Provider].ReportsUsage {
		box.UnverifiedSpan = meter.Span{From: min(from, cmp.Or(box.UnverifiedSpan.From, from)), To: t.Now}
		t.oweCost(box)
	}
}

func (t Change) oweCost(box *Sandbox) {
	if t.Policy.Traits[box.Provider].ReportsUsage {
		box.CostOwed = t.Now
	}
}

// applyRuntimeCount holds the provider's count of running time, read at the given time,
// against ours. The count may stall, reset or include pauses, so it never does
// more than settle a window in which we did not see what happened.
func (t Change) applyRuntimeCount(box *Sandbox, runtime time.Duration, at Time) {
	c, m := &box.Counter, &box.Meter
	theirs := runtime.Milliseconds()
	window := box.UnverifiedSpan.Within(meter.Span{From: m.Horizon, To: at})
	ran := m.Runs.Within(window)
	// The window can only explain so much either way.
	least, most := -ran.MS()-2*int64(grain), window.MS()-ran.MS()+2*int64(grain)

	diff := theirs - c.TheirMS - (m.RanUntil(at) - c.OurMS)
	if reset := theirs < c.TheirMS || diff < least; reset && box.Resumed {
		diff = theirs - m.Runs.Within(meter.Span{From: box.Run.From, To: at}).MS()
	}
	stalled := theirs == c.TheirMS && (box.Awake() || theirs == 0 && !box.NeverRan)
	ours, small := m.RanUntil(at), max(diff, -diff) <= int64(grain)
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
func (t Change) Report(box *Sandbox, usage providers.Usage, read meter.Span) bool {
	if usage.Runtime != nil && read.From >= box.UnverifiedSpan.To {
		t.applyRuntimeCount(box, *usage.Runtime, read.To)
	}
	t.read(box)
	if usage.Cost == nil || box.Meter.Owes(t.Now) {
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
	t.post(box, m.Report(t.Policy.Rates, t.Now, *usage.Cost-c.Prior))
	box.CostRead = read.To
	if read.From >= box.CostOwed {
		box.CostOwed = 0
	}
	t.enforceBudgets()
	return true
}

// ApplyHistory takes finished runs from the provider's history.
func (t Change) ApplyHistory(box *Sandbox, runs []providers.Run) {
	t.recallAll(box, runs)
	if box.Meter.Owes(box.Meter.Cursor) || !box.Awake() {
		t.read(box)
	}
}

func (t Change) recallAll(box *Sandbox, runs []providers.Run) {
	for _, r := range runs {
		t.recall(box, meter.Span{From: meter.At(r.From), To: min(meter.At(r.To), t.Now)})
	}
}

// recallOvertaking ends the run that was just seen, if history has already told
// of its end: in runs, which were read after the sighting, or before we knew of the run at all.
func (t Change) recallOvertaking(box *Sandbox, runs []providers.Run) {
	key := box.Run.Key
	same := func(r Run) bool { return r.Key == 0 && r.Exact && r.To > key && max(r.From-key, key-r.From) <= grain }
	if i := slices.IndexFunc(box.Ended, same); i >= 0 {
		told := box.Ended[i].Span
		box.Ended = slices.Delete(box.Ended, i, i+1)
		t.recall(box, told)
	}
	t.recallAll(box, runs)
}

func (t Change) recall(box *Sandbox, told meter.Span) {
	if told.To <= box.Meter.Horizon {
		return
	}
	run := box.match(told)
	switch {
	case run == nil:
		box.Meter.Runs = box.Meter.Runs.With(told)
		box.Ended = lastN(append(box.Ended, Run{Span: told, Exact: true}), keptRuns)
		box.CheckAt = cmp.Or(box.CheckAt, t.Now)
	case run.Exact && told.To >= run.To:
		// History times a pause after its snapshot, which is later than the billing stopped.
		// An earlier end counts: ours may be the time of an answer that came late.
	default:
		rest := meter.Spans{{From: told.To, To: run.To}}
		for i, other := range box.Ended {
			if other.Exact && run != &box.Ended[i] {
				rest = rest.Without(other.Span)
			}
		}
		box.Meter.Runs = box.Meter.Runs.With(meter.Span{From: run.From, To: told.To}).Without(rest...)
		run.To, run.Exact = max(run.From, told.To), true
		if run == &box.Run && box.Awake() {
			t.become(box, providers.Paused)
			box.CheckAt = t.Now
		}
	}
}

// match finds the run that history tells of: the one that began nearest to it,
// and before it ended, or the one that we met in its middle.
func (s *Sandbox) match(told meter.Span) *Run {
	known := []*Run{&s.Run}
	for i := range s.Ended {
		known = append(known, &s.Ended[i])
	}
	distance := func(r *Run) Time { d := cmp.Or(r.Key, r.From) - told.From; return max(d, -d) }
	nearest := slices.MinFunc(known, func(a, b *Run) int { return cmp.Compare(distance(a), distance(b)) })
	if distance(nearest) <= 2*grain && cmp.Or(nearest.Key, nearest.From) < told.To && nearest.To > told.From ||
		nearest.Key == 0 && told.Has(nearest.From) {
		return nearest
	}
	return nil
}
