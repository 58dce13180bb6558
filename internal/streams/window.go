package streams

import (
	"cmp"
	"context"
	"fmt"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
)

// windowBytes bounds the memory of messages that await their acknowledgement.
const windowBytes = 8 << 20

// Window publishes messages in order, without waiting for each to be acknowledged.
type Window struct {
	js       jetstream.JetStream
	size     int
	acked    func(*jetstream.PubAck)
	inFlight []jetstream.PubAckFuture
	bytes    int
}

// NewWindow lets size messages be in flight, and calls acked for each that has been stored.
func NewWindow(js jetstream.JetStream, size int, acked func(*jetstream.PubAck)) *Window {
	return &Window{js: js, size: size, acked: acked}
}

// Publish sends msg, and waits while the window is full. Its error may be an earlier message's.
func (w *Window) Publish(ctx context.Context, msg *nats.Msg) error {
	ack, err := w.js.PublishMsgAsync(msg)
	if err != nil {
		return fmt.Errorf("publish on %s: %w", msg.Subject, err)
	}
	w.inFlight, w.bytes = append(w.inFlight, ack), w.bytes+len(msg.Data)
	return w.await(ctx, w.size)
}

// Drain waits until every message has been stored.
func (w *Window) Drain(ctx context.Context) error { return w.await(ctx, 0) }

// await returns a failure only once every message in flight has its answer. Otherwise NATS could
// still be storing some of them after the caller has said that it stopped.
func (w *Window) await(ctx context.Context, left int) (failure error) {
	for len(w.inFlight) > left || w.bytes > windowBytes {
		oldest := w.inFlight[0]
		select {
		case ack := <-oldest.Ok():
			w.acked(ack)
		case err := <-oldest.Err():
			failure, left = cmp.Or(failure, fmt.Errorf("publish on %s: %w", oldest.Msg().Subject, err)), 0
		case <-ctx.Done():
			return cmp.Or(failure, ctx.Err())
		}
		w.inFlight[0] = nil
		w.inFlight, w.bytes = w.inFlight[1:], w.bytes-len(oldest.Msg().Data)
	}
	return failure
}
