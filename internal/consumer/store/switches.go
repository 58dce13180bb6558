package store

import (
	"context"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/sandmeter/sandmeter/internal/streams"
)

// Switch is an operator's say over a provider.
type Switch struct {
	// Drained keeps new sessions away. Its sandboxes are still metered, paused and terminated.
	Drained bool      `json:"drained"`
	Changed time.Time `json:"changed"`
}

// Switches holds each provider's switch.
type Switches struct{ bucket *streams.Bucket }

// OpenSwitches does no I/O.
func OpenSwitches(js jetstream.JetStream) *Switches {
	return &Switches{bucket: streams.OpenBucket(js, streams.BucketIndex)}
}

func switchKey(provider string) string { return "switch." + provider }

// SetDrained drains or enables a provider on every consumer, which takes about a
// second. Enabling also closes its breaker.
func (s *Switches) SetDrained(ctx context.Context, provider string, drained bool) error {
	raw, err := streams.Encode(&Switch{Drained: drained, Changed: time.Now().UTC()})
	if err != nil {
		return err
	}
	return s.bucket.Put(ctx, switchKey(provider), raw)
}

// Read gives a provider's switch; one never set is the zero Switch.
func (s *Switches) Read(ctx context.Context, provider string) (Switch, error) {
	raw, _, err := s.bucket.Get(ctx, switchKey(provider))
	if err != nil {
		return Switch{}, err
	}
	sw, err := streams.Decode[Switch](raw)
	if sw == nil {
		return Switch{}, err
	}
	return *sw, nil
}
