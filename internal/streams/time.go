package streams

import (
	"context"
	"errors"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/sandmeter/sandmeter/internal/events"
)

// ErrNoTime means that the server does not tell its time, as before NATS 2.10.
var ErrNoTime = errors.New("this NATS does not tell its time")

// ServerTime gives a function that asks the time of the server that stamps commands. It writes nothing.
func ServerTime(js jetstream.JetStream) func(context.Context) (time.Time, error) {
	return func(ctx context.Context) (time.Time, error) {
		ctx, cancel := context.WithTimeout(ctx, CallTimeout)
		defer cancel()
		queue, err := js.Stream(ctx, events.StreamCommands)
		if err != nil {
			return time.Time{}, err
		}
		if stamp := queue.CachedInfo().TimeStamp; !stamp.IsZero() {
			return stamp, nil
		}
		return time.Time{}, ErrNoTime
	}
}
