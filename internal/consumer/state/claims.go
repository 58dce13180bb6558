package state

import (
	"cmp"
	"time"

	"github.com/sandmeter/sandmeter/internal/providers"
	"github.com/sandmeter/sandmeter/internal/wait"
)

// Wait keeps a task from being done before Until: it is claimed (Held), or it has failed Tries times.
type Wait struct {
	Until Time `json:"until"`
	Held  bool `json:"held,omitempty"`
	Tries int  `json:"tries,omitempty"`
}

// Untried reports whether the task has not failed since it last succeeded. w may be nil.
func (w *Wait) Untried() bool { return w == nil || w.Tries == 0 }

// claimKind is the task whose claim this one uses: there is one read of the counters at a time.
func (c TaskKind) claimKind() TaskKind {
	if c == Poll {
		return Cost
	}
	return c
}

func (s *Sandbox) wait(kind TaskKind) *Wait {
	if s.Waits == nil {
		s.Waits = map[TaskKind]*Wait{}
	}
	if s.Waits[kind.claimKind()] == nil {
		s.Waits[kind.claimKind()] = &Wait{}
	}
	return s.Waits[kind.claimKind()]
}

// Claimed reports whether somebody is doing the task.
func (s *Sandbox) Claimed(kind TaskKind, now Time) bool {
	w := s.Waits[kind.claimKind()]
	return w != nil && w.Held && now < w.Until
}

func (rec Change) pausing(box *Sandbox) bool { return box.Claimed(Pause, rec.Now) }

// ClaimFor is how long a task may take before another consumer does it again.
func (p *Policy) ClaimFor(kind TaskKind) time.Duration {
	if kind.claimKind() == Cost {
		return CostTimeout + time.Second
	}
	return max(p.AckWait, 3*CostTimeout)
}

// Claim takes a task if it is due. For a pause or a destroy this stores the intent.
func (rec Change) Claim(task Task) bool {
	if task.TaskKind == Erase {
		return rec.claimErasure(task.ID)
	}
	if task.TaskKind == Find {
		c := rec.Create(task.ID)
		if c == nil || c.Until > rec.Now {
			return false
		}
		c.Until = rec.Now.Add(rec.Policy.ClaimFor(Find))
		return true
	}
	box := rec.Sandbox(task.Ref)
	if box == nil {
		return false
	}
	if due := rec.due(box, task.TaskKind); due == 0 || due > rec.Now {
		return false
	}
	rec.Take(box, task.TaskKind)
	return true
}

// Take claims a task whether it is due or not.
func (rec Change) Take(box *Sandbox, kind TaskKind) {
	w := box.wait(kind)
	if w.Held && w.Until <= rec.Now {
		w.Tries++ // its last claimant died, perhaps half way
	}
	w.Until, w.Held = rec.Now.Add(rec.Policy.ClaimFor(kind)), true
	if kind == Checkpoint {
		rec.beginAttempt(box)
	}
	if kind == Destroy {
		box.Role = ToDestroy
	}
	if kind == Pause || kind == Destroy {
		box.StopAsked = cmp.Or(box.StopAsked, rec.Now)
	}
}

// ExtendClaim keeps a task that takes long from being taken over. A claim that has run out stays so.
func (rec Change) ExtendClaim(box *Sandbox, kind TaskKind) {
	if box.Claimed(kind, rec.Now) {
		box.wait(kind).Until = rec.Now.Add(rec.Policy.ClaimFor(kind))
	}
}

// Finish gives a claim back. A task that failed is tried again, less and less often.
func (rec Change) Finish(box *Sandbox, kind TaskKind, ok bool) {
	if ok {
		delete(box.Waits, kind.claimKind())
		return
	}
	limit := min(rec.Policy.MeterInterval, wait.Task.Max)
	if kind.claimKind() == Cost {
		limit = pollEvery * rec.Policy.MeterInterval
		if box.State == providers.Gone && rec.Now > box.Changed.Add(createWindow) {
			box.CostOwed = 0
		}
	}
	box.wait(kind).fail(rec.Now, limit)
}

func (w *Wait) fail(now Time, limit time.Duration) {
	w.Until, w.Held = now.Add(wait.Task.UpTo(limit).Delay(w.Tries)), false
	w.Tries++
}
