package store

import (
	"context"
	"encoding/json"
	"errors"
	"time"

	"github.com/google/uuid"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/sandmeter/sandmeter/internal/streams"
)

// Presence is this consumer's entry among those that are alive.
type Presence struct {
	js     jetstream.JetStream
	bucket *streams.Bucket
	stream *streams.Stream
	self   string
}

// sign is a presence's value.
type sign struct {
	At time.Time `json:"at"`
}

// StoredFormat rises whenever that of a record or a journal entry does, since
// it is how a newer consumer knows an older one.
func (sign) StoredFormat() int { return 2 }

func newPresence(js jetstream.JetStream) *Presence {
	return &Presence{
		js: js, bucket: streams.OpenBucket(js, streams.BucketPresence),
		stream: streams.Open(js, streams.BucketStream(streams.BucketPresence)), self: uuid.NewString(),
	}
}

// Announce says that this consumer is alive for another [streams.PresenceTTL], and gives the number that are.
func (p *Presence) Announce(ctx context.Context) (alive int, err error) {
	raw, err := streams.Encode(&sign{At: time.Now().UTC()})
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

// Older counts the live consumers that write an earlier format than this one.
func (p *Presence) Older(ctx context.Context) (int, error) {
	older := map[string]bool{}
	for after := uint64(0); ; {
		msg, err := p.stream.Next(ctx, streams.BucketPrefix(streams.BucketPresence)+">", after)
		if errors.Is(err, jetstream.ErrStreamNotFound) {
			return 0, nil
		}
		if msg == nil {
			return len(older), err
		}
		var stored struct {
			Format int `json:"v"`
		}
		if json.Unmarshal(msg.Data, &stored) == nil && stored.Format < (sign{}).StoredFormat() {
			older[msg.Subject] = true
		}
		after = msg.Sequence
	}
}
