package streams_test

import (
	"errors"
	"testing"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/sandmeter/sandmeter/internal/streams"
	"github.com/sandmeter/sandmeter/internal/test/testenv"
)

func TestAFailedWindowLeavesNothingInFlight(t *testing.T) {
	js, ctx := testenv.NATS(t).JetStream(t), t.Context()
	stream, err := js.CreateStream(ctx, jetstream.StreamConfig{Name: "S", Subjects: []string{"s"}, MaxMsgSize: 100})
	if err != nil {
		t.Fatal(err)
	}
	const size = 500
	var acked uint64
	window := streams.NewWindow(js, size, func(*jetstream.PubAck) { acked++ })
	// The first is refused, and the window learns of it with all the others behind it.
	err = window.Publish(ctx, &nats.Msg{Subject: "s", Data: make([]byte, 200)})
	for sent := 0; err == nil && sent < size; sent++ {
		err = window.Publish(ctx, &nats.Msg{Subject: "s"})
	}
	if refusal := new(jetstream.APIError); !errors.As(err, &refusal) {
		t.Fatalf("got %v, want NATS's refusal", err)
	}
	pending := js.PublishAsyncPending()
	info, err := stream.Info(ctx)
	if err != nil {
		t.Fatal(err)
	}
	if pending != 0 || acked != size || info.State.Msgs != size {
		t.Fatalf("%d in flight, %d acknowledged and %d stored; want 0, %d and %[4]d", pending, acked, info.State.Msgs, size)
	}
}
