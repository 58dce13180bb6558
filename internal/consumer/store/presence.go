package store

import (
	"context"
	"time"

	"github.com/google/uuid"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/sandmeter/sandmeter/internal/streams"
)

// Presence is this consumer's entry among those that are alive.
type Presence struct {
	js     jetstream.JetStream
	bucket *streams.Bucket
	self   string
}

func newPresence(js jetstream.JetStream) *Presence {
	return &Presence{js: js, bucket: streams.OpenBucket(js, streams.BucketPresence), self: uuid.NewString()}
}

// Announce says that this consumer is alive for another [streams.PresenceTTL], and gives the number that are.
func (p *Presence) Announce(ctx context.Context) (alive int, err error) {
	raw, err := streams.Encode(new(time.Now().UTC()))
	if err != nil {
		return 0, err
	}
	if err := p.bucket.Put(ctx, p.self, raw); err != nil {
		return 0, err
	}
	stream, err := p.js.Stream(ctx, streams.BucketStream(streams.BucketPresence))
	if err != nil {
		return 0, err
	}
	return int(stream.CachedInfo().State.Msgs), nil
}
