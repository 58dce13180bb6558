package providers

import (
	"context"
	"errors"
	"time"

	"github.com/cenkalti/backoff/v5"

	"github.com/sandmeter/sandmeter/internal/wait"
)

// faultTries is how often a call is made while the provider itself fails. It is
// small so that an outage leads to fallback in about a second.
const faultTries = 3

// Retry makes a call that is safe to repeat. A rate limit or a busy sandbox is
// waited out for as long as ctx allows, a fault is tried a few times, and
// anything else is returned at once. The error is always the call's own.
func Retry[T any](ctx context.Context, call func(context.Context) (T, error)) (T, error) {
	delays := backoff.NewExponentialBackOff()
	delays.InitialInterval, delays.MaxInterval = 100*time.Millisecond, 2*time.Second
	for faults := 0; ; {
		value, err := call(ctx)
		e, ok := errors.AsType[*Error](err)
		if !ok || e.Permanent {
			return value, err
		}
		switch {
		case errors.Is(err, ErrRateLimited), errors.Is(err, ErrBusy):
		case errors.Is(err, ErrUnavailable) && faults+1 < faultTries:
			faults++
		default:
			return value, err
		}
		delay := max(delays.NextBackOff(), e.RetryAfter)
		if deadline, ok := ctx.Deadline(); ok && time.Until(deadline) < delay {
			return value, err
		}
		if !wait.For(ctx, delay) {
			return value, err
		}
	}
}

// RetryErr is [Retry] for a call without a value.
func RetryErr(ctx context.Context, call func(context.Context) error) error {
	_, err := Retry(ctx, func(ctx context.Context) (struct{}, error) { return struct{}{}, call(ctx) })
	return err
}
