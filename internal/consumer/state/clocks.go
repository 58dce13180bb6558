package state

import (
	"time"

	"github.com/sandmeter/sandmeter/internal/meter"
)

// clockSlack is how far two consumers' measurements of one clock may miss each other, when it has not been set between them.
const clockSlack Time = 250

// ClockBounds is a measurement of a provider's clock: it is at least Low and at most High ahead of the deployment's time.
type ClockBounds struct {
	Low  Time `json:"low"`
	High Time `json:"high"`
}

// estimate takes clocks to agree unless the bounds rule that out.
func (b ClockBounds) estimate() Time {
	if b.Low <= 0 && 0 <= b.High {
		return 0
	}
	return (b.Low + b.High) / 2
}

// ProviderClock moves the times that a provider gives for one sandbox onto the deployment's time.
//
// Suppose that E2B is 90 s behind, and our measurement says 89.6 s. We send a resume
// at 100.0 s and see the sandbox running at 100.2 s; E2B says that it started at
// 10.1 s. By the measurement that is 99.7 s, which is too early, so the start is put at
// 100.0 s and Offset becomes -89.9 s. The run's end is moved by the same Offset,
// so its length is E2B's own end less E2B's own start, whatever the error.
type ProviderClock struct {
	// Offset is how far the provider's clock is taken to be ahead.
	Offset Time `json:"offset,omitempty"`
	// Measured is what the measurements have in common since that clock was last set, or nil before the first.
	Measured *ClockBounds `json:"measured,omitempty"`
}

// ours gives a provider's time on the deployment's clock. One that the provider did not give stays zero.
func (c ProviderClock) ours(theirs time.Time) Time {
	if theirs.IsZero() {
		return 0
	}
	return meter.At(theirs) - c.Offset
}

// Theirs gives one of our times on the provider's clock.
func (c ProviderClock) Theirs(ours Time) time.Time { return (ours + c.Offset).UTC() }

// calibrate places something that we caused, and so know to have happened within window. It corrects Offset to fit.
func (c *ProviderClock) calibrate(theirs time.Time, window meter.Span) Time {
	at := c.ours(theirs).Clamp(window.From, window.To)
	c.Offset = meter.At(theirs) - at
	return at
}

// follow takes a measurement, which may be nil. If that contradicts the earlier
// ones, the clock has been set since: Offset moves along, and follow gives the step.
func (c *ProviderClock) follow(now *ClockBounds) (step Time) {
	switch before := c.Measured; {
	case now == nil:
		return 0
	case before == nil:
		if c.Offset == 0 {
			step = now.estimate()
		}
	case now.Low > before.High+clockSlack || now.High < before.Low-clockSlack:
		step = now.estimate() - before.estimate()
	default:
		if both := (ClockBounds{Low: max(now.Low, before.Low), High: min(now.High, before.High)}); both.Low <= both.High {
			c.Measured = &both
		}
		return 0
	}
	c.Offset, c.Measured = c.Offset+step, new(*now)
	return step
}

func (s *Sandbox) followClock(measured *ClockBounds) {
	if step := s.Clock.follow(measured); s.Awake() {
		s.Run.Offset += step // its end will be stamped by the clock as it is now
	}
}

func abs[T ~int64](n T) T { return max(n, -n) }
