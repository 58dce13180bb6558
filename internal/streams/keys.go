package streams

import (
	"context"
	"strings"

	"github.com/nats-io/nats.go/jetstream"
)

// Keys gives the keys that match a pattern and have a value, with a request for each. It waits out any trouble with NATS.
func (b *Bucket) Keys(ctx context.Context, pattern string) (keys []string, err error) {
	for after := uint64(0); ; {
		msg, err := RetryForever(ctx, func() (*jetstream.RawStreamMsg, error) { return b.stream.Next(ctx, b.prefix+pattern, after) })
		if msg == nil {
			return keys, err
		}
		if after = msg.Sequence; len(msg.Data) > 0 {
			keys = append(keys, strings.TrimPrefix(msg.Subject, b.prefix))
		}
	}
}
