package state

import (
	"cmp"
	"slices"

	"github.com/sandmeter/sandmeter/internal/meter"
	"github.com/sandmeter/sandmeter/internal/providers"
)

// ApplyHistory takes finished runs from the provider's history. clock is as in an [Observation].
func (rec Change) ApplyHistory(box *Sandbox, runs []providers.Run, clock *ClockBounds) {
	box.followClock(clock)
	rec.applyRuns(box, runs)
	if box.Meter.Owes(box.Meter.Cursor) || !box.Awake() {
		rec.takeReadings(box)
	}
}

func (rec Change) applyRuns(box *Sandbox, runs []providers.Run) {
	for _, r := range runs {
		rec.applyRun(box, meter.Span{From: meter.At(r.From), To: meter.At(r.To)})
	}
}

// applyLaterHistory ends the run that was just seen running, if history has already told of its
// end: either in runs, which were read after that answer, or before we knew of the run at all.
func (rec Change) applyLaterHistory(box *Sandbox, runs []providers.Run) {
	key := box.Run.Key
	same := func(r Run) bool {
		theirs := r.onProviderClock()
		return r.Key == 0 && r.Exact && theirs.To > key && abs(theirs.From-key) <= countResolution
	}
	if i := slices.IndexFunc(box.Ended, same); i >= 0 {
		theirs := box.Ended[i].onProviderClock()
		box.Ended = slices.Delete(box.Ended, i, i+1)
		rec.applyRun(box, theirs)
	}
	rec.applyRuns(box, runs)
}

// applyRun takes one finished run, whose times are on the provider's clock.
func (rec Change) applyRun(box *Sandbox, theirs meter.Span) {
	box.bootedBy(theirs.From - box.Clock.Offset)
	run, offset := box.matchRun(theirs), box.Clock.Offset
	if run != nil {
		offset = run.Offset
	}
	told := meter.Span{From: theirs.From - offset, To: min(theirs.To-offset, rec.Now)}
	switch {
	case told.To <= box.Meter.Horizon:
		// It is too old to correct.
	case run == nil:
		// It began and ended between two looks.
		box.Meter.Runs = box.Meter.Runs.With(told)
		box.Ended = lastN(append(box.Ended, Run{Span: told, Offset: offset, Exact: true}), keptRuns)
		box.CheckAt = cmp.Or(box.CheckAt, rec.Now)
	case run.Exact && told.To >= run.To:
		// History times a pause after its snapshot, which is later than the billing stopped.
		// An earlier end counts: ours may be the time of an answer that came late.
	default:
		box.moveEnd(run, max(told.To, run.earliestEnd()))
		run.Exact = true
		if run == &box.Run && box.Awake() {
			rec.setState(box, providers.Paused)
			box.CheckAt = rec.Now
		}
	}
}

// bootedBy takes the start of a run in history as the end of the boot, if the sandbox stopped before we saw it run.
func (s *Sandbox) bootedBy(started Time) {
	for _, run := range s.knownRuns() {
		if assumed := run.Key == 0 && run.SeenRunning == 0 && !run.Exact; assumed && started <= run.To+2*countResolution {
			s.delayStart(run, started.Clamp(run.From, run.To))
		}
	}
}

func (s *Sandbox) knownRuns() []*Run {
	known := []*Run{&s.Run}
	for i := range s.Ended {
		known = append(known, &s.Ended[i])
	}
	return known
}

// onProviderClock gives the run as the provider would.
func (r Run) onProviderClock() meter.Span {
	return meter.Span{From: cmp.Or(r.Key, r.From+r.Offset), To: r.To + r.Offset}
}

// matchRun finds the known run that history tells of, or gives nil. That is the one which
// began nearest to it, if the two overlap, or else one that we first met in its middle.
func (s *Sandbox) matchRun(theirs meter.Span) *Run {
	distance := func(r *Run) Time { return abs(r.onProviderClock().From - theirs.From) }
	nearest := slices.MinFunc(s.knownRuns(), func(a, b *Run) int { return cmp.Compare(distance(a), distance(b)) })
	ours := nearest.onProviderClock()
	sameStart := distance(nearest) <= 2*countResolution && ours.From < theirs.To && ours.To > theirs.From
	if sameStart || (nearest.Key == 0 && theirs.Has(ours.From)) {
		return nearest
	}
	return nil
}
