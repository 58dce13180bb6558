package wait

import (
	"context"
	"math/rand/v2"
	"time"
)

// Schedule says how long to wait after each failure: First, then twice as long each time, up to Max.
type Schedule struct{ First, Max time.Duration }

// These are all the schedules that the programs use.
var (
	// Request repeats one request to NATS, until it succeeds or its caller stops. It
	// starts at 2 ms because most failures are a lost compare-and-set.
	Request = Schedule{First: 2 * time.Millisecond, Max: 500 * time.Millisecond}

	// Provider repeats a call to a provider that is safe to repeat, a start that
	// is proven not to have run, a kill, and the following of a command. A delay
	// that the provider asks for wins if it is longer.
	Provider = Schedule{First: 100 * time.Millisecond, Max: 2 * time.Second}

	// Loop restarts a loop that has lost NATS or Postgres, for as long as the program runs.
	Loop = Schedule{First: 50 * time.Millisecond, Max: time.Second}

	// Poll looks again at something that is on its way, such as a booting sandbox, until a deadline.
	Poll = Schedule{First: 10 * time.Millisecond, Max: 250 * time.Millisecond}

	// Task repeats background work on a sandbox, such as a pause or a destroy, until it succeeds or
	// is no longer needed. Its count of failures is in the user's record, so it survives a restart.
	Task = Schedule{First: 500 * time.Millisecond, Max: 30 * time.Second}
)

const (
	// FaultTries is how often a call is made while the provider itself fails. It
	// is small so that an outage leads to fallback in about a second.
	FaultTries = 3
	// StartTries is how often a command that keeps not starting is sent.
	StartTries = 5
)

// Delay is the wait after a failure that follows the given number of earlier ones. It has no random part.
func (s Schedule) Delay(earlier int) time.Duration {
	const doublings = 24 // enough to pass any Max, and too few to overflow
	return min(s.First<<min(max(earlier, 0), doublings), s.Max)
}

// UpTo gives the schedule with another Max.
func (s Schedule) UpTo(longest time.Duration) Schedule { return Schedule{First: s.First, Max: longest} }

// Backoff begins counting failures.
func (s Schedule) Backoff() *Backoff { return &Backoff{schedule: s} }

// Backoff is one run of failures. It is for one goroutine.
type Backoff struct {
	schedule Schedule
	failures int
	logged   bool
}

// Failures is the number counted since the last Reset.
func (b *Backoff) Failures() int { return b.failures }

// Reset follows a success.
func (b *Backoff) Reset() { b.failures, b.logged = 0, false }

// Next counts a failure and gives the time to wait. That is between half of the schedule's
// delay and all of it, at random, because those who retry in step keep colliding.
func (b *Backoff) Next() time.Duration {
	delay := b.schedule.Delay(b.failures)
	b.failures++
	return delay - rand.N(delay/2+1)
}

// Wait waits for [Backoff.Next], and reports whether ctx is still alive. It logs
// nothing, and so is for what is no fault: a poll, or a race that was lost.
func (b *Backoff) Wait(ctx context.Context) bool { return For(ctx, b.Next()) }

// Failed is [Backoff.Wait] after a fault. It logs the first one of the run.
func (b *Backoff) Failed(ctx context.Context, doing string, err error) bool {
	b.Log(ctx, doing, err)
	return b.Wait(ctx)
}

// Log is the logging of [Backoff.Failed], for a caller that does its own waiting.
func (b *Backoff) Log(ctx context.Context, doing string, err error) {
	if !b.logged && err != nil {
		b.logged = true
		LogRetry(ctx, doing, err)
	}
}
