package store

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/sandmeter/sandmeter/internal/consumer/state"
	"github.com/sandmeter/sandmeter/internal/streams"
	"github.com/sandmeter/sandmeter/internal/wait"
)

// isIdle tells a record that waits for nothing from the start of its stored form, in either format.
func isIdle(raw []byte) bool {
	const idle = `{"idle":true,`
	data, current := bytes.CutPrefix(raw, recordPrefix)
	if !current {
		data = bytes.TrimPrefix(raw, []byte(`{"v":1,"data":`))
	}
	return bytes.HasPrefix(data, []byte(idle))
}

// Watcher is what [Records.Watch] calls, one call at a time.
type Watcher struct {
	// Begin comes before the first record, and CaughtUp once every stored record has been seen.
	Begin, CaughtUp func()
	// Knows reports whether a revision need not be decoded.
	Knows func(key string, revision uint64) bool
	// Record gets nil for a record that waits for nothing, or with the reason why it cannot be read.
	Record func(key string, record *state.Record, revision uint64, err error)
}

// Watch reads every record and then every change. It ends whenever NATS may
// have been replaced or restored, since revisions then mean nothing any more.
func (r *Records) Watch(ctx context.Context, w Watcher) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	name, reconnects := streams.BucketStream(streams.BucketUsers), r.js.Conn().Stats().Reconnects
	stream, err := r.js.Stream(ctx, name)
	if err != nil {
		return err
	}
	info := stream.CachedInfo()
	consumer, err := stream.OrderedConsumer(ctx, jetstream.OrderedConsumerConfig{InactiveThreshold: 30 * time.Second})
	if err != nil {
		return err
	}
	w.Begin()
	messages, err := consumer.Messages(streams.PullBytes(consumer, 4<<20), jetstream.PullExpiry(4*time.Second))
	if err != nil {
		return err
	}
	defer messages.Stop()
	defer wait.Every(ctx, time.Second, func(ctx context.Context) {
		if r.js.Conn().Stats().Reconnects != reconnects || !r.js.Conn().IsConnected() {
			cancel(errors.New("the connection to NATS broke"))
		} else if r.replaced(ctx, info) {
			cancel(fmt.Errorf("%s was replaced", name))
		}
	})()

	report := sync.OnceFunc(w.CaughtUp)
	for caughtUp := info.State.Msgs == 0; ; {
		if caughtUp {
			report()
		}
		msg, err := messages.Next(jetstream.NextContext(ctx))
		if err != nil {
			return errors.Join(context.Cause(ctx), err)
		}
		meta, err := msg.Metadata()
		if err != nil {
			return err
		}
		w.deliver(strings.TrimPrefix(msg.Subject(), streams.BucketPrefix(streams.BucketUsers)), msg.Data(), meta.Sequence.Stream)
		caughtUp = caughtUp || meta.NumPending == 0 || meta.Sequence.Stream >= info.State.LastSeq
	}
}

// replaced reports whether a stream has been deleted, made again or restored to an earlier point.
func (r *Records) replaced(ctx context.Context, before *jetstream.StreamInfo) bool {
	stream, err := r.js.Stream(ctx, before.Config.Name)
	if err != nil {
		return errors.Is(err, jetstream.ErrStreamNotFound)
	}
	now := stream.CachedInfo()
	return !now.Created.Equal(before.Created) || now.State.LastSeq < before.State.LastSeq
}

func (w Watcher) deliver(key string, raw []byte, revision uint64) {
	switch {
	case isIdle(raw):
		w.Record(key, nil, revision, nil)
	case !w.Knows(key, revision):
		record, err := streams.Decode[state.Record](raw)
		if err != nil {
			err = badRecord(userOf(key), err)
		}
		w.Record(key, record, revision, err)
	}
}
