package state

import (
	"cmp"
	"time"

	"github.com/sandmeter/sandmeter/internal/providers"
)

// Wait keeps a chore from being done before Until: it is claimed (Held), or it has failed Tries times.
type Wait struct {
	Until Time `json:"until"`
	Held  bool `json:"held,omitempty"`
	Tries int  `json:"tries,omitempty"`
}

// Untried reports whether the chore has not failed since it last succeeded. w may be nil.
func (w *Wait) Untried() bool { return w == nil || w.Tries == 0 }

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
