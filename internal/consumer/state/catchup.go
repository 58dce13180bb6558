package state

import (
	"slices"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/meter"
	"github.com/sandmeter/sandmeter/internal/providers"
)

// Missed sums up readings that the usage stream has and the record has not,
// because the record was restored from a backup or lost.
type Missed struct {
	// Last is the one with the highest seq, and Until the latest end of any.
	Last      events.Reading
	Until     Time
	StreamSeq uint64
	BySession map[string]events.SandboxCost
	Spending  Spending
}

// Add counts one reading, which entered the stream at booked.
func (m *Missed) Add(r events.Reading, booked Time) {
	if r.Seq >= m.Last.Seq {
		m.Last = r
	}
	m.Until = max(m.Until, meter.At(r.To))
	if m.BySession == nil {
		m.BySession = map[string]events.SandboxCost{}
	}
	for _, e := range r.Entries {
		c := m.BySession[e.SessionID]
		c.RunningMS += e.RunningMS
		c.AmountMicros += e.AmountMicros
		m.BySession[e.SessionID] = c
		m.Spending.add(monthOf(booked), e.AmountMicros)
	}
}

// Awaits reports whether a reading in the stream is one that is still in the outbox.
func (r *Record) Awaits(ref Ref, stored events.Reading) bool {
	return slices.ContainsFunc(r.Outbox, func(u Unsent) bool {
		ours := u.Event(r.UserID, nil).Data
		return u.Sandbox == ref && ours.Seq == stored.Seq && ours.From.Equal(stored.From) && ours.To.Equal(stored.To) &&
			ours.TotalRunningMS == stored.TotalRunningMS && ours.TotalMicros == stored.TotalMicros
	})
}

// CatchUp takes back the sandbox's unsent readings, whose numbers are used, and
// goes on from the missed ones. The time after those is read again.
func (rec Change) CatchUp(box *Sandbox, missed Missed) {
	rec.Outbox = slices.DeleteFunc(rec.Outbox, func(u Unsent) bool {
		if u.Sandbox != box.Ref {
			return false
		}
		for _, e := range u.Entries {
			rec.Spending.add(monthOf(u.Taken), -e.Amount)
			if s := rec.Session(e.SessionID, rec.Now); s != nil {
				s.charge(box.Ref, -e.RunningMS, -e.Amount)
			}
		}
		return true
	})
	for _, s := range rec.Sessions {
		if c, ok := missed.BySession[s.ID]; ok {
			s.charge(box.Ref, c.RunningMS, c.AmountMicros)
		}
	}
	rec.Spending.add(missed.Spending.Month, missed.Spending.Total)
	box.Meter.Rebase(missed.Last, missed.Until)
	if missed.Last.State != events.StateRunning && box.Seen < missed.Until && box.Awake() {
		// The stream saw it stop after the record last saw it run.
		box.endRun(missed.Until, true)
		rec.setState(box, pausedOrGone(missed.Last.State))
	}
	box.StreamSeq, box.CheckAt = missed.StreamSeq, rec.Now
	rec.markUnverified(box, missed.Until)
	rec.takeReadings(box)
}

func pausedOrGone(state events.State) providers.State {
	if state == events.StateDestroyed {
		return providers.Gone
	}
	return providers.Paused
}
