package sandboxes

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/sandmeter/sandmeter/internal/consumer/state"
	"github.com/sandmeter/sandmeter/internal/streams"
	"github.com/sandmeter/sandmeter/internal/wait"
)

// idlePrefix starts the stored form of every record that waits for nothing.
var idlePrefix = fmt.Appendf(nil, `{"v":%d,"data":{"idle":true,`, streams.Format)

// watch keeps the agenda in step with the user records.
func (s *Service) watch(ctx context.Context) {
	for ok := true; ok; ok = wait.For(ctx, 250*time.Millisecond) {
		err := s.watchOnce(ctx)
		if s.agenda.loaded.Swap(false) && ctx.Err() == nil {
			s.log.Info("reading the user records again", "reason", err)
		}
	}
}

// watchOnce reads every record and then every change. It ends whenever NATS may
// have been replaced or restored, since revisions then mean nothing any more.
func (s *Service) watchOnce(ctx context.Context) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	name, reconnects := streams.BucketStream(streams.BucketUsers), s.js.Conn().Stats().Reconnects
	stream, err := s.js.Stream(ctx, name)
	if err != nil {
		return err
	}
	info := stream.CachedInfo()
	consumer, err := stream.OrderedConsumer(ctx, jetstream.OrderedConsumerConfig{InactiveThreshold: 30 * time.Second})
	if err != nil {
		return err
	}
	s.agenda.clear()
	messages, err := consumer.Messages(jetstream.PullMaxBytes(4<<20), jetstream.PullExpiry(4*time.Second))
	if err != nil {
		return err
	}
	defer messages.Stop()
	defer wait.Every(ctx, time.Second, func(ctx context.Context) {
		if s.js.Conn().Stats().Reconnects != reconnects || !s.js.Conn().IsConnected() {
			cancel(errors.New("the connection to NATS broke"))
		} else if same, err := s.js.Stream(ctx, name); errors.Is(err, jetstream.ErrStreamNotFound) ||
			err == nil && (!same.CachedInfo().Created.Equal(info.Created) || same.CachedInfo().State.LastSeq < info.State.LastSeq) {
			cancel(fmt.Errorf("%s was replaced", name))
		}
	})()

	for caughtUp := info.State.Msgs == 0; ; {
		if caughtUp && !s.agenda.loaded.Load() {
			s.agenda.upSince.Store(int64(now()))
			s.agenda.loaded.Store(true)
		}
		msg, err := messages.Next(jetstream.NextContext(ctx))
		if err != nil {
			return errors.Join(context.Cause(ctx), err)
		}
		meta, err := msg.Metadata()
		if err != nil {
			return err
		}
		s.take(strings.TrimPrefix(msg.Subject(), streams.BucketPrefix(streams.BucketUsers)), msg.Data(), meta.Sequence.Stream)
		caughtUp = caughtUp || meta.NumPending == 0 || meta.Sequence.Stream >= info.State.LastSeq
	}
}

func (s *Service) take(key string, raw []byte, revision uint64) {
	var record *state.Record
	if !bytes.HasPrefix(raw, idlePrefix) && !s.agenda.has(key, revision) {
		var err error
		if record, err = streams.Decode[state.Record](raw); err != nil {
			s.log.Error("cannot read a user record, so its sandboxes are not metered here", "key", key, "error", err)
		}
	}
	s.agenda.note(key, record, revision, false)
}
