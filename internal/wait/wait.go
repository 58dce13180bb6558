// Package wait passes time without outliving a context. Its file retry.go says what is retried, and how often.
package wait

import (
	"context"
	"sync"
	"time"
)

// For waits for d, and reports whether ctx is still alive.
func For(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(d):
		return true
	}
}

// Every calls do after each period, until the returned function is called. That waits for do to return.
func Every(ctx context.Context, period time.Duration, do func(context.Context)) (stop func()) {
	ctx, cancel := context.WithCancel(ctx)
	var wg sync.WaitGroup
	wg.Go(func() {
		for For(ctx, period) {
			do(ctx)
		}
	})
	return func() { cancel(); wg.Wait() }
}

// Linger gives a context that outlives ctx by d, for recording the outcome of work that a shutdown has waited for.
func Linger(ctx context.Context, d time.Duration) (context.Context, context.CancelFunc) {
	longer, cancel := context.WithCancel(context.WithoutCancel(ctx))
	stop := context.AfterFunc(ctx, func() {
		For(longer, d)
		cancel()
	})
	return longer, func() { stop(); cancel() }
}
