package state

import (
	"cmp"
	"slices"
	"time"

	"github.com/sandmeter/sandmeter/internal/meter"
	"github.com/sandmeter/sandmeter/internal/providers"
)

// TaskKind is background work that calls a provider.
type TaskKind string

// The chores.
const (
	// Kill ends the commands of sessions that have closed or reached their budget.
	Kill TaskKind = "kill"
	// Renew moves the provider's deadline.
	Renew   TaskKind = "renew"
	Pause   TaskKind = "pause"
	Destroy TaskKind = "destroy"
	// Find looks for the sandbox of a create whose answer never came.
	Find TaskKind = "find"
	// Check asks the provider what state a sandbox is in.
	Check TaskKind = "check"
	// Cost reads the provider's own counters after activity, and Poll does so now and then while a sandbox runs.
	Cost TaskKind = "cost"
	Poll TaskKind = "poll"
)

// TaskKinds lists them all.
func TaskKinds() []TaskKind { return []TaskKind{Kill, Renew, Pause, Destroy, Find, Check, Cost, Poll} }

const (
	// CostTimeout bounds one read of a provider's counters.
	CostTimeout = 2 * time.Second
	pollEvery   = 5 // intervals
	// lateEvidence is how long a provider's history may take to show a run, or its false word to be taken back.
	lateEvidence = 10 * time.Minute
	// lookFor is how long a create may take to land.
	lookFor = time.Hour
	// setupRefresh is well inside the time after which a session's stored env expires.
	setupRefresh = 12 * time.Hour
)

// Wait keeps a chore from being done before Until: it is claimed (Held), or it has failed Tries times.
type Wait struct {
	Until Time `json:"until"`
	Held  bool `json:"held,omitempty"`
	Tries int  `json:"tries,omitempty"`
}

// Untried reports whether the chore has not failed since it last succeeded. w may be nil.
func (w *Wait) Untried() bool { return w == nil || w.Tries == 0 }

// Task is a chore for one sandbox or, for Find, one create, whose token is then the ID.
type Task struct {
	TaskKind TaskKind
	Ref
}

// Plan is everything that a record is waiting for.
type Plan struct {
	// Tick is when [Change.Tick] next has something to do, or meter.Forever.
	Tick  Time
	Tasks map[Task]Time
}

// Idle reports whether nothing will ever fall due.
func (p Plan) Idle() bool { return p.Tick == meter.Forever && len(p.Tasks) == 0 }

// Plan tells what falls due when. upSince is when this consumer last began to get commands.
func (t Change) Plan(upSince Time) Plan {
	p := Plan{Tick: t.nextTick(upSince), Tasks: map[Task]Time{}}
	for _, c := range t.Creates {
		p.Tasks[Task{Find, Ref{c.Provider, c.Token}}] = c.Until
	}
	for _, box := range t.Sandboxes {
		for _, chore := range TaskKinds() {
			if due := t.due(box, chore); due != 0 {
				p.Tasks[Task{chore, box.Ref}] = due
			}
		}
	}
	return p
}

func (t Change) nextTick(upSince Time) Time {
	next := meter.Forever
	if t.Pressing() > 0 || len(t.Archivable()) > 0 {
		next = t.Now
	} else if len(t.Outbox) > 0 {
		next = t.Outbox[0].Taken.Add(t.Policy.MeterInterval)
	}
	for _, box := range t.Sandboxes {
		next = min(next, cmp.Or(box.ReadingAt, next), t.dropAt(box))
	}
	for _, s := range t.Sessions {
		if s.Open() {
			next = min(next, t.lapseAt(s, upSince), s.RefreshAt())
		}
	}
	sessions, left := t.budgeted()
	for i, s := range sessions {
		if left[i] <= 0 {
			next = t.Now
		} else if box := t.Held(s); box != nil && box.Running(t.Now) {
			next = min(next, t.Now+box.Meter.TimeToSpend(t.Policy.Rates, t.Now, left[i]))
		}
	}
	return next
}

// RefreshAt is when the session's stored env has to be written again.
func (s *Session) RefreshAt() Time {
	if s.Setup == "" {
		return meter.Forever
	}
	return s.SetupSaved.Add(setupRefresh)
}

// TakeoverTime is how long another consumer may need to pick up a dead one's command.
func (p *Policy) TakeoverTime() time.Duration { return 2*p.AckWait + 2*time.Second }

// lapseAt gives a session with a command running the time to be taken over after a crash or an outage.
func (t Change) lapseAt(s *Session, upSince Time) Time {
	if s.Busy {
		return max(s.Expires, upSince).Add(t.Policy.TakeoverTime())
	}
	return s.Expires
}

// dropAt is when a destroyed sandbox can leave the record.
func (t Change) dropAt(box *Sandbox) Time {
	if box.State != providers.Gone || box.ReadingAt != 0 || box.CostOwed != 0 ||
		slices.ContainsFunc(t.Outbox, func(u Unsent) bool { return u.Sandbox == box.Ref }) {
		return meter.Forever
	}
	return box.Changed.Add(lateEvidence)
}

// due is when a chore falls due for a sandbox, or 0 if it does not.
func (t Change) due(box *Sandbox, chore TaskKind) Time {
	var at Time
	// A sandbox that nobody ever held is destroyed where another would be paused.
	unused := box.Fresh && box.Role != Stray && box.State != providers.Gone
	switch chore {
	case Kill:
		// A destroy ends the commands by itself, unless it fails.
		if len(box.Stops) > 0 && box.State == providers.Running && (box.Role != Doomed || !box.Waits[Destroy].Untried()) {
			at = box.Changed
		}
	case Renew:
		if box.Awake() && !box.Dead() && box.Role != Stray && box.RenewAt < t.idleAt(box) {
			at = box.RenewAt
		}
	case Pause:
		firstKill := len(box.Stops) > 0 && box.Waits[Kill].Untried()
		if box.Awake() && !box.Dead() && box.Role != Stray && !unused && !firstKill {
			at = t.idleAt(box)
		}
	case Destroy:
		if box.Role == Doomed && box.State != providers.Gone {
			at = box.Changed
		} else if unused {
			at = t.idleAt(box)
		}
	case Check:
		if at = box.CheckAt; box.Awake() {
			at = min(cmp.Or(at, box.Run.To), box.Run.To)
		}
	case Cost:
		at = box.CostOwed
	case Poll:
		if box.Awake() && box.CostOwed == 0 && t.Policy.Traits[box.Provider].ReportsUsage {
			at = box.CostRead.Add(pollEvery * t.Policy.MeterInterval)
		}
	case Find:
	}
	if at == 0 || at == meter.Forever {
		return 0
	}
	if w := box.Waits[chore.turn()]; w != nil {
		at = max(at, w.Until)
	}
	return at
}

// idleAt is when a sandbox will have been idle for long enough to stop.
func (t Change) idleAt(box *Sandbox) Time {
	if box.Meter.Holders() != nil {
		return meter.Forever
	}
	return max(box.IdleFrom.Add(t.Policy.IdlePauseAfter), box.WantedUntil)
}

// turn is the chore whose claim this one uses: there is one read of the counters at a time.
func (c TaskKind) turn() TaskKind {
	if c == Poll {
		return Cost
	}
	return c
}

func (s *Sandbox) wait(chore TaskKind) *Wait {
	if s.Waits == nil {
		s.Waits = map[TaskKind]*Wait{}
	}
	if s.Waits[chore.turn()] == nil {
		s.Waits[chore.turn()] = &Wait{}
	}
	return s.Waits[chore.turn()]
}

// Claimed reports whether somebody is doing the chore.
func (s *Sandbox) Claimed(chore TaskKind, now Time) bool {
	w := s.Waits[chore.turn()]
	return w != nil && w.Held && now < w.Until
}

func (t Change) pausing(box *Sandbox) bool { return box.Claimed(Pause, t.Now) }

// ClaimFor is how long a chore may take before another consumer does it again.
func (p *Policy) ClaimFor(chore TaskKind) time.Duration {
	if chore.turn() == Cost {
		return CostTimeout + time.Second
	}
	return max(p.AckWait, 3*CostTimeout)
}

// Claim takes a task if it is due. For a pause or a destroy this stores the intent.
func (t Change) Claim(task Task) bool {
	if task.TaskKind == Find {
		c := t.Create(task.ID)
		if c == nil || c.Until > t.Now {
			return false
		}
		c.Until = t.Now.Add(t.Policy.ClaimFor(Find))
		return true
	}
	box := t.Sandbox(task.Ref)
	if box == nil {
		return false
	}
	if due := t.due(box, task.TaskKind); due == 0 || due > t.Now {
		return false
	}
	t.Take(box, task.TaskKind)
	return true
}

// Take claims a chore whether it is due or not.
func (t Change) Take(box *Sandbox, chore TaskKind) {
	w := box.wait(chore)
	if w.Held && w.Until <= t.Now {
		w.Tries++ // its last claimant died, perhaps half way
	}
	w.Until, w.Held = t.Now.Add(t.Policy.ClaimFor(chore)), true
	if chore == Destroy {
		box.Role = Doomed
	}
	if chore == Pause || chore == Destroy {
		box.StopAsked = cmp.Or(box.StopAsked, t.Now)
	}
}

// Finish gives a claim back. A chore that failed is tried again, less and less often.
func (t Change) Finish(box *Sandbox, chore TaskKind, ok bool) {
	if ok {
		delete(box.Waits, chore.turn())
		return
	}
	limit := min(t.Policy.MeterInterval, 30*time.Second)
	if chore.turn() == Cost {
		limit = pollEvery * t.Policy.MeterInterval
		if box.State == providers.Gone && t.Now > box.Changed.Add(lookFor) {
			box.CostOwed = 0
		}
	}
	box.wait(chore).fail(t.Now, limit)
}

func (w *Wait) fail(now Time, limit time.Duration) {
	w.Until, w.Held = now.Add(min(500*time.Millisecond<<min(w.Tries, 20), limit)), false
	w.Tries++
}

// Missing records a look that did not find a create's sandbox. Only a provider
// that answered can end the search.
func (t Change) Missing(token string, answered bool) {
	c := t.Create(token)
	if c == nil {
		return
	}
	c.Abandoned = true
	c.fail(t.Now, lateEvidence)
	if answered && t.Now > c.At.Add(lookFor) {
		t.Abandon(token, true)
	}
}

// Tick does what is due and needs no provider. swept gives when a provider last listed all that runs.
func (t Change) Tick(upSince Time, swept func(provider string) Time) {
	for _, s := range t.Sessions {
		if s.Open() && t.lapseAt(s, upSince) <= t.Now {
			t.Close(s, Lapsed, s.Expires)
		}
	}
	t.enforceBudgets()
	for _, box := range t.Sandboxes {
		t.Confirm(box, swept(box.Provider))
		if before := len(t.Outbox); box.ReadingAt != 0 && box.ReadingAt <= t.Now {
			if t.read(box); len(t.Outbox) == before+1 && box.ReadingAt != 0 {
				t.Outbox[before].Routine = true
			}
		}
		box.forget()
	}
	t.Sandboxes = slices.DeleteFunc(t.Sandboxes, func(box *Sandbox) bool { return t.dropAt(box) <= t.Now })
}

// forget drops what no correction is likely to need, which lets closed sessions
// leave the record. It keeps more of what the provider has yet to confirm.
func (s *Sandbox) forget() {
	const keptConfirmed, keptAtMost = 16, 256
	var ends []Time
	for _, h := range s.Meter.Holds {
		if h.To != meter.Forever {
			ends = append(ends, h.To)
		}
	}
	slices.Sort(ends)
	beyond := func(kept int) Time {
		if len(ends) <= kept {
			return 0
		}
		return ends[len(ends)-kept]
	}
	confirmed := min(s.Seen, cmp.Or(s.UnverifiedSpan.From, s.Seen))
	s.Meter.Forget(max(confirmed.Add(-lateEvidence), min(confirmed, beyond(keptConfirmed)), beyond(keptAtMost)))
	s.Ended = slices.DeleteFunc(s.Ended, func(r Run) bool { return r.To < s.Meter.Horizon.Add(-lateEvidence) })
}
