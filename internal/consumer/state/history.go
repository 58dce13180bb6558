package state

import (
	"cmp"
	"slices"

	"github.com/sandmeter/sandmeter/internal/meter"
	"github.com/sandmeter/sandmeter/internal/providers"
)

// ApplyHistory takes finished runs from the provider's history.
func (rec Change) ApplyHistory(box *Sandbox, runs []providers.Run) {
	rec.recallAll(box, runs)
	if box.Meter.Owes(box.Meter.Cursor) || !box.Awake() {
		rec.takeReadings(box)
	}
}

func (rec Change) recallAll(box *Sandbox, runs []providers.Run) {
	for _, r := range runs {
		rec.recall(box, meter.Span{From: meter.At(r.From), To: min(meter.At(r.To), rec.Now)})
	}
}

// recallOvertaking ends the run that was just seen, if history has already told
// of its end: in runs, which were read after the sighting, or before we knew of the run at all.
func (rec Change) recallOvertaking(box *Sandbox, runs []providers.Run) {
	key := box.Run.Key
	same := func(r Run) bool {
		return r.Key == 0 && r.Exact && r.To > key && max(r.From-key, key-r.From) <= countResolution
	}
	if i := slices.IndexFunc(box.Ended, same); i >= 0 {
		told := box.Ended[i].Span
		box.Ended = slices.Delete(box.Ended, i, i+1)
		rec.recall(box, told)
	}
	rec.recallAll(box, runs)
}

func (rec Change) recall(box *Sandbox, told meter.Span) {
	if told.To <= box.Meter.Horizon {
		return
	}
	run := box.match(told)
	switch {
	case run == nil:
		box.Meter.Runs = box.Meter.Runs.With(told)
		box.Ended = lastN(append(box.Ended, Run{Span: told, Exact: true}), keptRuns)
		box.CheckAt = cmp.Or(box.CheckAt, rec.Now)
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
			rec.setState(box, providers.Paused)
			box.CheckAt = rec.Now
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
	if distance(nearest) <= 2*countResolution && cmp.Or(nearest.Key, nearest.From) < told.To && nearest.To > told.From ||
		nearest.Key == 0 && told.Has(nearest.From) {
		return nearest
	}
	return nil
}
