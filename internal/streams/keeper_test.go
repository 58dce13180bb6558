package streams_test

import (
	"errors"
	"testing"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/streams"
	"github.com/sandmeter/sandmeter/internal/test/testenv"
)

func TestDeletedStreamIsNotMadeAgainAtOnce(t *testing.T) {
	srv := testenv.NATS(t)
	js, ctx := srv.JetStream(t), t.Context()
	keeper := streams.NewKeeper(js, 1, streams.All()...)
	if err := keeper.Ensure(ctx); err != nil {
		t.Fatal("streams that never existed need no wait:", err)
	}
	// The second round shows that a stream made again is treated like the first.
	for range 2 {
		srv.DeleteStream(js, events.StreamUsage)
		if err := keeper.Check(ctx); !errors.Is(err, streams.ErrDeleted) {
			t.Fatalf("the first look gave %v, want ErrDeleted", err)
		}
		if _, err := js.Stream(ctx, events.StreamUsage); !errors.Is(err, jetstream.ErrStreamNotFound) {
			t.Fatalf("looking up the stream gave %v, want it still missing", err)
		}
		testenv.Eventually(t, "the stream to be made again", func() bool { return keeper.Check(ctx) == nil })
		ack, err := js.Publish(ctx, events.UsageSubject(events.E2B, "box"), nil)
		if err != nil || ack.Sequence != 1 {
			t.Fatalf("the new stream answered %+v, %v; want sequence 1", ack, err)
		}
	}
}
