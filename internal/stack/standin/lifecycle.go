package standin

import (
	"cmp"
	"context"
	"time"

	"github.com/sandmeter/sandmeter/internal/stack/standin/machine"
)

// full reports whether the cap on running sandboxes leaves no room for another.
func (c *cloud) full() bool {
	limit := c.provider.common().MaxRunning
	return limit > 0 && c.inState[StateRunning]+c.inState[StateStarting]+c.inState[StateResuming] >= limit
}

func (c *cloud) enter(sb *sandbox, state State) { c.enterAt(sb, state, time.Now()) }

// enterAt is the only place where a state, and so a run, begins or ends.
func (c *cloud) enterAt(sb *sandbox, state State, now time.Time) {
	from := sb.State
	sb.stopTimer()
	c.inState[from]--
	c.inState[state]++
	c.changes++
	sb.State = state
	if from == StateRunning {
		sb.Runs[len(sb.Runs)-1].To, sb.RunEnded = now, now
		sb.cutStreams()
	}
	mode := machine.Frozen
	switch state {
	case StateRunning:
		mode = machine.Running
		if from != StateStarting || sb.RunStarted.IsZero() { // a seed's start is earlier
			sb.RunStarted = now
		}
		sb.Runs, sb.FirstStarted, sb.active = append(sb.Runs, Run{From: now}), cmp.Or(sb.FirstStarted, now), now
		c.renew(sb, sb.TTL)
	case StateStopped, StateBroken:
		sb.machine.WantKill()
	case StateDestroyed:
		mode, sb.Destroyed = machine.Removed, now
	}
	sb.machine.Want(mode)
	c.unsettled = append(c.unsettled, sb.machine)
	c.provider.entered(sb, from)
	c.shelve(sb, c.provider.shelves(sb))
	if c.options.Persist && from == StateStarting {
		_ = c.saveLocked() // Close saves again, and reports a failure
	}
	if sb.moved != nil {
		close(sb.moved)
		sb.moved = nil
	}
}

// pass takes a sandbox to a state by way of another.
func (c *cloud) pass(sb *sandbox, through State, delay time.Duration, to State) {
	if delay > 0 && sb.State != through {
		c.enter(sb, through)
	}
	c.after(sb, delay, func() { c.enter(sb, to) })
}

func (c *cloud) destroy(sb *sandbox, reason string) {
	sb.KillReason = reason
	c.enter(sb, StateDestroyed)
}

// after does something under the lock, later, unless the sandbox changes state first.
func (c *cloud) after(sb *sandbox, delay time.Duration, act func()) {
	sb.stopTimer()
	if delay <= 0 {
		act()
		return
	}
	var timer *time.Timer
	timer = time.AfterFunc(delay, func() {
		if !c.admit() {
			return
		}
		defer c.work.Done()
		c.mu.Lock()
		defer c.unlock()
		if sb.timer == timer {
			act()
		}
	})
	sb.timer = timer
}

func (sb *sandbox) stopTimer() {
	if sb.timer != nil {
		sb.timer.Stop()
		sb.timer = nil
	}
}

// renew restarts a running sandbox's countdown.
func (c *cloud) renew(sb *sandbox, ttl time.Duration) {
	sb.TTL, sb.Deadline = ttl, time.Time{}
	if ttl > 0 {
		sb.Deadline = time.Now().Add(ttl)
	}
	c.watch(sb)
}

// watch looks again when its timer fires, so activity need not touch the timer.
func (c *cloud) watch(sb *sandbox) {
	due := func() time.Time {
		if idle := sb.active.Add(sb.Idle); sb.Idle > 0 && (sb.Deadline.IsZero() || idle.Before(sb.Deadline)) {
			return idle
		}
		return sb.Deadline
	}
	if sb.stopTimer(); due().IsZero() {
		return
	}
	c.after(sb, max(time.Until(due()), 1), func() {
		if time.Now().Before(due()) {
			c.watch(sb)
		} else {
			c.provider.expire(sb)
		}
	})
}

// await lets go of the lock until a sandbox is in a lasting state, the limit
// passes or ctx ends.
func (c *cloud) await(ctx context.Context, sb *sandbox, limit time.Duration) {
	if !sb.State.waking() && sb.State != StatePausing {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	for (sb.State.waking() || sb.State == StatePausing) && ctx.Err() == nil {
		if sb.moved == nil {
			sb.moved = make(chan struct{})
		}
		moved := sb.moved
		c.unlock()
		select {
		case <-moved:
		case <-ctx.Done():
		}
		c.mu.Lock()
	}
}
