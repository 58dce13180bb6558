package settle

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/streams"
)

// ErrAdjustmentDiffers means that an adjustment's ID is taken by one that says something else.
var ErrAdjustmentDiffers = errors.New("a different adjustment was already posted under this ID")

// PublishAdjustment appends an adjustment to the usage stream, unless the stream
// has one under its ID: then posted is false, and the error is
// [ErrAdjustmentDiffers] if the two are not the same. Follow it with
// [Conn.CatchUp] to see the adjustment in the ledger.
func (c *Conn) PublishAdjustment(ctx context.Context, a events.Adjustment) (posted bool, err error) {
	if err := a.Validate(); err != nil {
		return false, err
	}
	body, err := events.Marshal(events.NewAdjustmentEvent(a, time.Now()))
	if err != nil {
		return false, err
	}
	ctx, cancel := context.WithTimeout(ctx, 2*requestTimeout)
	defer cancel()
	subject := events.AdjustmentSubject(a.ID)
	_, err = c.js.Publish(ctx, subject, body, jetstream.WithExpectLastSequencePerSubject(0))
	switch {
	case streams.IsConflict(err):
		return false, c.samePosted(ctx, subject, body)
	case err != nil:
		return false, fmt.Errorf("publish adjustment %s: %w; it is safe to post it again under the same ID", a.ID, err)
	}
	return true, nil
}

func (c *Conn) samePosted(ctx context.Context, subject string, body []byte) error {
	stream, err := usageStream(ctx, c.js)
	if err != nil {
		return err
	}
	msg, err := stream.GetLastMsgForSubject(ctx, subject)
	if err != nil {
		return fmt.Errorf("read the adjustment that is already on %s: %w", subject, err)
	}
	ours, err := events.DecodeUsage(body)
	if err != nil {
		return err
	}
	if theirs, err := events.DecodeUsage(msg.Data); err != nil || theirs.Digest() != ours.Digest() {
		return ErrAdjustmentDiffers
	}
	return nil
}
