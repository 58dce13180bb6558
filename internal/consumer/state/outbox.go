package state

import (
	"slices"
	"time"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/meter"
)

const (
	// outboxRoom bounds the readings and entries in the outbox. Past it, readings
	// are put off: the meters keep what they need to make them later.
	outboxRoom = 1024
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

// Pressing counts the readings in the outbox that are not routine.
func (r *Record) Pressing() (n int) {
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

func (r *Record) room() int {
	room := outboxRoom
	for _, u := range r.Outbox {
		room -= 1 + len(u.Entries)
	}
	return room
}

func (t Change) backedUp() bool { return t.room() <= 0 && t.Now > t.Outbox[0].Taken.Add(BackedUpAfter) }

// read takes the sandbox's readings up to now, as far as the outbox has room.
func (t Change) read(box *Sandbox) {
	t.post(box, box.Meter.Advance(t.Policy.Rates, t.Now, t.room()))
	switch {
	case box.Meter.Owes(t.Now):
		box.ReadingAt = t.Now
	case box.Meter.Owes(meter.Forever):
		box.ReadingAt = t.Now.Add(t.Policy.MeterInterval)
	default:
		box.ReadingAt = 0
	}
}

// post puts readings in the outbox, and adds them to their sessions' costs.
func (t Change) post(box *Sandbox, readings []meter.Reading) {
	for _, r := range readings {
		u := Unsent{Sandbox: box.Ref, Taken: t.Now, Reading: r}
		for _, share := range r.Shares {
			e := Entry{Kind: share.Kind, RunningMS: share.RunningMS, Amount: share.Amount}
			if s := t.holder(share.Holder); s != nil {
				e.Labels = s.Labels
				if !share.Idle {
					e.SessionID = s.ID
					s.charge(box.Ref, e.RunningMS, e.Amount)
				}
			}
			u.Entries = append(u.Entries, e)
		}
		t.Outbox = append(t.Outbox, u)
	}
}

// Sent drops a sandbox's readings up to seq, which the usage stream holds at streamSeq.
func (t Change) Sent(ref Ref, seq int64, streamSeq uint64) {
	before := len(t.Outbox)
	t.Outbox = slices.DeleteFunc(t.Outbox, func(u Unsent) bool { return u.Sandbox == ref && u.Reading.Seq <= seq })
	if box := t.Sandbox(ref); box != nil && len(t.Outbox) < before {
		box.StreamSeq = streamSeq
	}
}
