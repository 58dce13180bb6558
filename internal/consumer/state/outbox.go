package state

import (
	"slices"
	"time"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/meter"
)

const (
	// outboxCapacity bounds the readings and entries in the outbox. Past it, readings
	// are put off: the meters keep what they need to make them later.
	outboxCapacity = 1024
	// BackedUpAfter is how long a reading may stay unsent before sessions stop opening.
	BackedUpAfter = 10 * time.Second
)

// Unsent is a reading in the outbox.
type Unsent struct {
	Sandbox Ref           `json:"sandbox"`
	Taken   Time          `json:"taken"`
	Reading meter.Reading `json:"reading"`
	Entries []Entry       `json:"entries,omitempty"`
	// Routine marks a periodic reading. It is sent at once like any other, but left
	// in the outbox until the next, which saves a third of the writes of metering.
	Routine bool `json:"routine,omitempty"`
}

// UrgentReadings counts the readings in the outbox that are not routine.
func (r *Record) UrgentReadings() (n int) {
	for _, u := range r.Outbox {
		if !u.Routine {
			n++
		}
	}
	return n
}

// Entry is a line of an unsent reading. It names its labels by key, which keeps the record small.
type Entry struct {
	Kind      events.Kind   `json:"kind"`
	SessionID string        `json:"session_id,omitempty"`
	Labels    string        `json:"labels,omitempty"`
	RunningMS int64         `json:"ms"`
	Amount    events.Micros `json:"amount"`
}

// Event gives the usage event, the same each time. labels has the label set of every key in u.
func (u Unsent) Event(userID string, labels map[string]events.Labels) events.UsageEvent {
	entries := make([]events.Entry, len(u.Entries))
	for i, e := range u.Entries {
		entries[i] = events.Entry{Kind: e.Kind, SessionID: e.SessionID, RunningMS: e.RunningMS, AmountMicros: e.Amount, Labels: labels[e.Labels]}
	}
	r := u.Reading
	return events.NewUsageEvent(events.Reading{
		Provider: u.Sandbox.Provider, SandboxID: u.Sandbox.ID, Seq: r.Seq, UserID: userID, State: r.State,
		From: r.From.UTC(), To: r.To.UTC(), VCPUs: r.VCPUs, MemoryMB: r.MemoryMB, USDPerHour: r.USDPerHour,
		Entries: entries, TotalRunningMS: r.TotalMS, TotalMicros: r.Total, ReportedMicros: r.Reported,
	}, u.Taken.UTC())
}

func (r *Record) outboxSpace() int {
	room := outboxCapacity
	for _, u := range r.Outbox {
		room -= 1 + len(u.Entries)
	}
	return room
}

func (rec Change) backedUp() bool {
	return rec.outboxSpace() <= 0 && rec.Now > rec.Outbox[0].Taken.Add(BackedUpAfter)
}

// takeReadings takes the sandbox's readings up to now, as far as the outbox has room.
func (rec Change) takeReadings(box *Sandbox) {
	rec.enqueue(box, box.Meter.Advance(rec.Policy.Rates, rec.Now, rec.outboxSpace()))
	switch {
	case box.Meter.Owes(rec.Now):
		box.ReadingAt = rec.Now
	case box.Meter.Owes(meter.Forever):
		box.ReadingAt = rec.Now.Add(rec.Policy.MeterInterval)
	default:
		box.ReadingAt = 0
	}
}

// enqueue puts readings in the outbox, and adds them to their sessions' costs.
func (rec Change) enqueue(box *Sandbox, readings []meter.Reading) {
	for _, r := range readings {
		u := Unsent{Sandbox: box.Ref, Taken: rec.Now, Reading: r}
		for _, share := range r.Shares {
			e := Entry{Kind: share.Kind, RunningMS: share.RunningMS, Amount: share.Amount}
			rec.Spending.add(monthOf(rec.Now), e.Amount)
			if s := rec.holder(share.Holder); s != nil {
				e.Labels = s.Labels
				if !share.Idle {
					e.SessionID = s.ID
					s.charge(box.Ref, e.RunningMS, e.Amount)
				}
			}
			u.Entries = append(u.Entries, e)
		}
		rec.Outbox = append(rec.Outbox, u)
	}
}

// Sent drops a sandbox's readings up to seq, which the usage stream holds at streamSeq.
func (rec Change) Sent(ref Ref, seq int64, streamSeq uint64) {
	before := len(rec.Outbox)
	rec.Outbox = slices.DeleteFunc(rec.Outbox, func(u Unsent) bool { return u.Sandbox == ref && u.Reading.Seq <= seq })
	if box := rec.Sandbox(ref); box != nil && len(rec.Outbox) < before {
		box.StreamSeq = streamSeq
	}
}
