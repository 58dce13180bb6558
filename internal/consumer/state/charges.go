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

// cost finds the session's line for a sandbox, adding it if need be.
func (s *Session) cost(ref Ref) *events.SandboxCost {
	i := slices.IndexFunc(s.Costs, func(c events.SandboxCost) bool { return Ref{c.Provider, c.SandboxID} == ref })
	if i < 0 {
		i, s.Costs = len(s.Costs), append(s.Costs, events.SandboxCost{Provider: ref.Provider, SandboxID: ref.ID})
	}
	return &s.Costs[i]
}

func (s *Session) charge(ref Ref, ms int64, amount events.Micros) {
	c := s.cost(ref)
	c.RunningMS += ms
	c.AmountMicros += amount
}

// Cost is the session's cost up to now. It does not change the record.
func (t Change) Cost(s *Session) *events.Cost { return t.costs([]*Session{s})[0] }

// costs adds to each session's charges what readings taken now would charge it.
func (t Change) costs(sessions []*Session) []*events.Cost {
	copies := make(map[meter.Holder]*Session, len(sessions))
	for _, s := range sessions {
		copies[s.Holder] = &Session{Costs: append([]events.SandboxCost{}, s.Costs...)}
	}
	for _, box := range t.Sandboxes {
		if !slices.ContainsFunc(sessions, func(s *Session) bool { return box.Meter.Mentions(s.Holder) }) {
			continue
		}
		for _, r := range box.Meter.Clone().Advance(t.Policy.Rates, t.Now, meter.Unlimited) {
			for _, share := range r.Shares {
				if s := copies[share.Holder]; s != nil && !share.Idle {
					s.charge(box.Ref, share.RunningMS, share.Amount)
				}
			}
		}
	}
	costs := make([]*events.Cost, len(sessions))
	for i, s := range sessions {
		costs[i] = &events.Cost{BySandbox: copies[s.Holder].Costs}
		for _, c := range costs[i].BySandbox {
			costs[i].TotalMicros += c.AmountMicros
		}
	}
	return costs
}

func (t Change) overBudget(s *Session) bool {
	return s.Budget != nil && t.Cost(s).TotalMicros >= *s.Budget
}

// budgeted lists the sessions that may yet reach a budget, with what each has left.
func (t Change) budgeted() (sessions []*Session, left []events.Micros) {
	for _, s := range t.Sessions {
		if s.Open() && s.Budget != nil && !s.Exhausted {
			sessions = append(sessions, s)
		}
	}
	for i, cost := range t.costs(sessions) {
		left = append(left, *sessions[i].Budget-max(0, cost.TotalMicros))
	}
	return sessions, left
}

func (t Change) enforceBudgets() {
	sessions, left := t.budgeted()
	for i, s := range sessions {
		if left[i] <= 0 {
			s.Exhausted = true
			t.stop(s, events.StatusBudgetExceeded)
			t.LetGo(s, t.Now)
		}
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

// Missed sums up readings that the usage stream has and the record has not,
// because the record was restored from a backup or lost.
type Missed struct {
	// Last is the one with the highest seq, and Until the latest end of any.
	Last      events.Reading
	Until     Time
	StreamSeq uint64
	BySession map[string]events.SandboxCost
}

// Add counts one reading.
func (m *Missed) Add(r events.Reading) {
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
func (t Change) CatchUp(box *Sandbox, missed Missed) {
	t.Outbox = slices.DeleteFunc(t.Outbox, func(u Unsent) bool {
		if u.Sandbox != box.Ref {
			return false
		}
		for _, e := range u.Entries {
			if s := t.Session(e.SessionID, t.Now); s != nil {
				s.charge(box.Ref, -e.RunningMS, -e.Amount)
			}
		}
		return true
	})
	for _, s := range t.Sessions {
		if c, ok := missed.BySession[s.ID]; ok {
			s.charge(box.Ref, c.RunningMS, c.AmountMicros)
		}
	}
	box.Meter.Rebase(missed.Last, missed.Until)
	if missed.Last.State != events.StateRunning && box.Seen < missed.Until && box.Awake() {
		// The stream saw it stop after the record last saw it run.
		t.endRun(box, missed.Until, true)
		t.become(box, pausedOrGone(missed.Last.State))
	}
	box.StreamSeq, box.CheckAt = missed.StreamSeq, t.Now
	t.doubt(box, missed.Until)
	t.read(box)
}
