package commands

import (
	"testing"
	"time"
)

func TestBacklogComesBackAtABoundedRateAndDelaysNobodyElse(t *testing.T) {
	c, now := newComebacks(), time.Now()
	var last time.Duration
	for range 1000 {
		last = c.delay("heavy", 1<<20, time.Second, now)
	}
	if want := 127 * time.Second; last != want {
		t.Errorf("the last of 1,000 MiB comes back after %s, want %s", last, want)
	}
	if got := c.delay("light", 100, time.Second, now); got != time.Second {
		t.Errorf("another user's command comes back after %s", got)
	}
	if got := c.delay("heavy", 1<<20, 0, now) - last; got != 254*time.Millisecond {
		t.Errorf("beside another user's backlog, a MiB takes %s", got)
	}
	if got := c.delay("heavy", 0, 0, now.Add(time.Hour)); got != comebackPerCommand || len(c.last) != 1 {
		t.Errorf("an hour later the delay is %s, and %d users are remembered", got, len(c.last))
	}
}
