package commands

import (
	"maps"
	"sync"
	"time"
)

// What comes back from the queue, over all users: 500 commands a second, or 8 MiB.
const (
	comebackPerCommand = 2 * time.Millisecond
	comebackPerMiB     = 125 * time.Millisecond
)

// comebacks spaces out the return of commands that were sent back to the queue for want of room. NATS delivers those
// before any new command, so a backlog that came back faster than it can be read would keep everybody else's from arriving.
type comebacks struct {
	mu sync.Mutex
	// last has, for each user with a backlog, when the last of it is due.
	last   map[string]time.Time
	pruned time.Time
}

func newComebacks() *comebacks { return &comebacks{last: map[string]time.Time{}} }

// delay gives a command of this size its place behind the user's others, at least that long from now.
func (c *comebacks) delay(user string, size int, least time.Duration, now time.Time) time.Duration {
	c.mu.Lock()
	defer c.mu.Unlock()
	if now.Sub(c.pruned) > time.Second {
		maps.DeleteFunc(c.last, func(_ string, due time.Time) bool { return due.Before(now) })
		c.pruned = now
	}
	if c.last[user].Before(now) {
		c.last[user] = now
	}
	cost := comebackPerCommand + comebackPerMiB*time.Duration(size)>>20
	c.last[user] = c.last[user].Add(cost * time.Duration(len(c.last)))
	return max(least, c.last[user].Sub(now))
}
