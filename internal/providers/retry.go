package providers

import (
	"context"
	"errors"
	"time"

	"github.com/sandmeter/sandmeter/internal/wait"
)

// Retry makes a call that is safe to repeat. A rate limit or a busy sandbox is
// waited out for as long as ctx allows, a fault is tried a few times, and
// anything else is returned at once. The error is always the call's own.
func Retry[T any](ctx context.Context, call func(context.Context) (T, error)) (T, error) {
	backoff := wait.Provider.Backoff()
	for faults := 0; ; {
		value, err := call(ctx)
		e, ok := errors.AsType[*Error](err)
		if !ok || e.Permanent {
			return value, err
		}
		switch {
		case errors.Is(err, ErrRateLimited), errors.Is(err, ErrBusy):
		case errors.Is(err, ErrUnavailable) && faults+1 < wait.FaultTries:
			faults++
		default:
			return value, err
		}
		delay := max(backoff.Next(), e.RetryAfter)
		if deadline, ok := ctx.Deadline(); ok && time.Until(deadline) < delay {
			return value, err
		}
		if !errors.Is(err, ErrBusy) {
			backoff.Log(ctx, "a call to a provider", err)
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
