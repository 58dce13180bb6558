// Package clock gives a deployment one time, and measures how far other clocks are from it.
//
// The deployment's time is that of NATS, which stamps every command. Whatever is
// stored, or compared with something stored, is on that time, so it does not
// matter which consumer wrote it or how that machine's clock is set. Timeouts and
// durations within one process stay with package time.
package clock

import (
	"context"
	"fmt"
	"time"
)

// Large is the offset from which a clock is reported as wrong. HTTP's Date header
// counts whole seconds, so a smaller one cannot be told from its rounding.
const Large = 1500 * time.Millisecond

// Clock tells the deployment's time. It is safe for concurrent use. A nil Clock,
// like one that has not been synced yet, tells this machine's time.
type Clock struct {
	machine func() time.Time
	started time.Time
	offset  Offset
}

// New makes a Clock that runs on machine, or on time.Now if that is nil.
func New(machine func() time.Time) *Clock {
	if machine == nil {
		machine = time.Now
	}
	return &Clock{machine: machine, started: machine()}
}

// steady is the machine's time by its monotonic clock, which does not jump when somebody sets the date.
func (c *Clock) steady() time.Time { return c.started.UTC().Add(c.machine().Sub(c.started)) }

// Now is the deployment's time, in UTC. It is no deadline for a context or a timer: see [Clock.Until].
func (c *Clock) Now() time.Time {
	if c == nil {
		return time.Now().UTC()
	}
	offset, _ := c.offset.Get()
	return c.steady().Add(offset)
}

// Since is how long ago t was, for a t on the deployment's time.
func (c *Clock) Since(t time.Time) time.Duration { return c.Now().Sub(t) }

// Until is how long it is until t, for a t on the deployment's time.
func (c *Clock) Until(t time.Time) time.Duration { return t.Sub(c.Now()) }

// MachineOffset is how far this machine's clock is ahead of the deployment's time.
func (c *Clock) MachineOffset() time.Duration { return c.machine().Sub(c.Now()) }

// Source asks the deployment's time of whoever keeps it.
type Source func(context.Context) (time.Time, error)

// Sync asks source once, and sets the clock by its answer.
func (c *Clock) Sync(ctx context.Context, source Source) error {
	sent := c.steady()
	stamp, err := source(ctx)
	if err != nil {
		return fmt.Errorf("read the deployment's time: %w", err)
	}
	c.offset.Add(Sample{Sent: sent, Received: c.steady(), Stamp: stamp})
	return nil
}

// Describe puts an offset into words, such as "1m30s behind".
func Describe(offset time.Duration) string {
	size := offset.Abs().Round(100 * time.Millisecond).String()
	if offset < 0 {
		return size + " behind"
	}
	return size + " ahead of"
}
