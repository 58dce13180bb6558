package cloud

import (
	"cmp"
	"context"
	"time"

	"github.com/sandmeter/sandmeter/internal/stack/standin"
	"github.com/sandmeter/sandmeter/internal/stack/standin/machine"
)

// Full reports whether the cap on running sandboxes leaves no room for another.
func (c *Cloud) Full() bool {
	limit := c.provider.Common().MaxRunning
	return limit > 0 && c.InState[standin.StateRunning]+c.InState[standin.StateStarting]+c.InState[standin.StateResuming] >= limit
}

// Enter changes a sandbox's state now. It needs the lock.
func (c *Cloud) Enter(sb *Record, state standin.State) { c.enterAt(sb, state, time.Now()) }

// enterAt is the only place where a state, and so a run, begins or ends.
func (c *Cloud) enterAt(sb *Record, state standin.State, now time.Time) {
	from := sb.State
	sb.stopTimer()
	c.InState[from]--
	c.InState[state]++
	c.Changes++
	sb.State = state
	if from == standin.StateRunning {
		sb.Runs[len(sb.Runs)-1].To, sb.RunEnded = now, now
		sb.CutStreams()
	}
	mode := machine.Frozen
	switch state {
	case standin.StateRunning:
		mode = machine.Running
		if from != standin.StateStarting || sb.RunStarted.IsZero() { // a seed's start is earlier
			sb.RunStarted = now
		}
		sb.Runs, sb.FirstStarted, sb.Active = append(sb.Runs, standin.Run{From: now}), cmp.Or(sb.FirstStarted, now), now
		c.Renew(sb, sb.TTL)
	case standin.StateStopped, standin.StateBroken:
		sb.Machine.WantKill()
	case standin.StateDestroyed:
		mode, sb.Destroyed = machine.Removed, now
	}
	sb.Machine.Want(mode)
	c.Unsettled = append(c.Unsettled, sb.Machine)
	c.provider.Entered(sb, from)
	c.SetLists(sb, c.provider.Lists(sb))
	if c.Options.Persist && from == standin.StateStarting {
		_ = c.saveLocked() // Close saves again, and reports a failure
	}
	if sb.moved != nil {
		close(sb.moved)
		sb.moved = nil
	}
}

// Pass takes a sandbox to a state by way of another.
func (c *Cloud) Pass(sb *Record, through standin.State, delay time.Duration, to standin.State) {
	if delay > 0 && sb.State != through {
		c.Enter(sb, through)
	}
	c.after(sb, delay, func() { c.Enter(sb, to) })
}

// Destroy needs the lock.
func (c *Cloud) Destroy(sb *Record, reason string) {
	sb.KillReason = reason
	c.Enter(sb, standin.StateDestroyed)
}

// after does something under the lock, later, unless the sandbox changes state first.
func (c *Cloud) after(sb *Record, delay time.Duration, act func()) {
	sb.stopTimer()
	if delay <= 0 {
		act()
		return
	}
	var timer *time.Timer
	timer = time.AfterFunc(delay, func() {
		if !c.Admit() {
			return
		}
		defer c.Work.Done()
		c.Mu.Lock()
		defer c.Unlock()
		if sb.timer == timer {
			act()
		}
	})
	sb.timer = timer
}

func (sb *Record) stopTimer() {
	if sb.timer != nil {
		sb.timer.Stop()
		sb.timer = nil
	}
}

// Renew restarts a running sandbox's countdown.
func (c *Cloud) Renew(sb *Record, ttl time.Duration) {
	sb.TTL, sb.Deadline = ttl, time.Time{}
	if ttl > 0 {
		sb.Deadline = time.Now().Add(ttl)
	}
	c.Watch(sb)
}

// Watch looks again when its timer fires, so activity need not touch the timer.
func (c *Cloud) Watch(sb *Record) {
	due := func() time.Time {
		if idle := sb.Active.Add(sb.Idle); sb.Idle > 0 && (sb.Deadline.IsZero() || idle.Before(sb.Deadline)) {
			return idle
		}
		return sb.Deadline
	}
	if sb.stopTimer(); due().IsZero() {
		return
	}
	c.after(sb, max(time.Until(due()), 1), func() {
		if time.Now().Before(due()) {
			c.Watch(sb)
		} else {
			c.provider.Expire(sb)
		}
	})
}

// Await lets go of the lock until a sandbox is in a lasting state, the limit
// passes or ctx ends.
func (c *Cloud) Await(ctx context.Context, sb *Record, limit time.Duration) {
	if !sb.State.Waking() && sb.State != standin.StatePausing {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	for (sb.State.Waking() || sb.State == standin.StatePausing) && ctx.Err() == nil {
		if sb.moved == nil {
			sb.moved = make(chan struct{})
		}
		moved := sb.moved
		c.Unlock()
		select {
		case <-moved:
		case <-ctx.Done():
		}
		c.Mu.Lock()
	}
}
