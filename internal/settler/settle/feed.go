package settle

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/sandmeter/sandmeter/internal/streams"
	"golang.org/x/sync/semaphore"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/ledger"
)

const (
	// A batch is one COPY into each table, and the feed reads one batch ahead. Once
	// each sandbox has an index page of its own, most of the cost is fetching that
	// page, so a batch should hold several readings of each.
	batchRecords = 24_000
	batchBytes   = 16 << 20
	// firstBatch is small, and batches grow from it, so that Postgres starts work early.
	firstBatch = 2_000
	// pullBytes is what NATS may send beyond that.
	pullBytes = 2 << 20
	// straggleWait is how long a batch stays open for a message that NATS says is coming.
	straggleWait = 50 * time.Millisecond
	// stampToStore allows for a server that reads its clock and its stream's end at different moments.
	stampToStore = 500 * time.Millisecond
)

// errNotInStream means that the stream does not have the message that a position names.
var errNotInStream = errors.New("the stream does not have the message at the ledger's position")

// feed reads and decodes the usage stream in order, ahead of its caller.
//
// It ends at the first fault. nats.go's ordered consumer would instead carry on
// from the next sequence, even in a stream that had been replaced meanwhile.
type feed struct {
	js       jetstream.JetStream
	consumer jetstream.Consumer
	// state is the stream's when the feed was opened.
	state jetstream.StreamState
	// skew is how far a message's timestamp may lie before that of the one ahead of it.
	skew time.Duration

	// at is the last message taken, and more whether the stream had others behind it.
	at    ledger.Position
	more  bool
	taken uint64
	batch []ledger.Record

	ahead chan delivery
	room  *semaphore.Weighted
	stop  context.CancelFunc
	// err is why ahead was closed.
	err error
}

type delivery struct {
	ledger.Record
	more bool
}

func (d *delivery) weight() int64 { return int64(min(len(d.Body), batchBytes)) }

// openFeed reads what follows from. It fails with errNotInStream unless the stream has that very message.
func openFeed(ctx context.Context, js jetstream.JetStream, from ledger.Position) (*feed, error) {
	stream, err := usageStream(ctx, js)
	if err != nil {
		return nil, err
	}
	info := stream.CachedInfo()
	if from.Seq > 0 && (from.Seq < info.State.FirstSeq || from.Seq > info.State.LastSeq) {
		return nil, errNotInStream
	}
	f := &feed{js: js, state: info.State, skew: time.Microsecond, ahead: make(chan delivery, batchRecords), room: semaphore.NewWeighted(batchBytes)}
	if info.Config.Replicas > 1 {
		// A message is stamped before a quorum has it, and the next leader has another clock.
		f.skew = 10 * time.Second
	}
	if err := f.start(ctx, stream, max(from.Seq, 1)); err != nil {
		return nil, fmt.Errorf("read stream %s: %w", events.StreamUsage, err)
	}
	if from.Seq > 0 {
		if err := f.skip(ctx, from); err != nil {
			f.close(ctx)
			return nil, err
		}
	}
	return f, nil
}

func (f *feed) start(ctx context.Context, stream jetstream.Stream, seq uint64) (err error) {
	request, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	// Being in memory, the consumer survives neither its stream nor its server.
	// While it answers, the stream is therefore still the one that it began on.
	f.consumer, err = stream.CreateConsumer(request, jetstream.ConsumerConfig{
		Description: "Sandmeter settler", DeliverPolicy: jetstream.DeliverByStartSequencePolicy, OptStartSeq: seq,
		AckPolicy: jetstream.AckNonePolicy, MemoryStorage: true, Replicas: 1, InactiveThreshold: time.Minute,
	})
	if err != nil {
		return err
	}
	messages, err := f.consumer.Messages(
		streams.PullBytes(f.consumer, max(pullBytes, 4*int(f.js.Conn().MaxPayload()))),
		jetstream.PullExpiry(10*time.Second), jetstream.PullHeartbeat(5*time.Second))
	if err != nil {
		return err
	}
	ctx, f.stop = context.WithCancel(context.WithoutCancel(ctx)) // the reader runs until close
	context.AfterFunc(ctx, messages.Stop)
	go func() {
		defer close(f.ahead)
		f.err = fmt.Errorf("read stream %s: %w", events.StreamUsage, f.read(ctx, messages))
	}()
	return nil
}

func (f *feed) read(ctx context.Context, messages jetstream.MessagesContext) error {
	for n := uint64(1); ; n++ {
		msg, err := messages.Next()
		if err != nil {
			return err
		}
		meta, err := msg.Metadata()
		if err != nil {
			return err
		}
		if meta.Sequence.Consumer != n {
			return errors.New("a message was lost on its way from NATS")
		}
		d := delivery{decode(msg, meta), meta.NumPending > 0}
		if err := f.room.Acquire(ctx, d.weight()); err != nil {
			return err
		}
		f.ahead <- d // close drains it
	}
}

func decode(msg jetstream.Msg, meta *jetstream.MsgMetadata) ledger.Record {
	r := ledger.Record{
		Position: ledger.Position{Seq: meta.Sequence.Stream, StoredNS: meta.Timestamp.UnixNano()},
		Subject:  msg.Subject(), Body: msg.Data(),
	}
	r.Event, r.Problem = events.DecodeUsage(r.Body)
	if header := msg.Headers().Get(events.HeaderBookedAt); header != "" && r.Problem == nil {
		r.FirstBooked, r.Problem = parseBookedAt("header "+events.HeaderBookedAt, header)
	}
	return r
}

func parseBookedAt(name, value string) (time.Time, error) {
	t, err := time.Parse(time.RFC3339Nano, value)
	if err != nil || t.Unix() < 0 || t.UTC().Year() > 9999 {
		return time.Time{}, fmt.Errorf("%s must be an RFC 3339 time from 1970 on, got %.40q", name, value)
	}
	return t, nil
}

// close waits for the reader. A consumer that cannot be deleted expires.
func (f *feed) close(ctx context.Context) {
	f.stop()
	for range f.ahead {
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), time.Second)
	defer cancel()
	_ = f.js.DeleteConsumer(ctx, events.StreamUsage, f.consumer.CachedInfo().Name)
}

// next appends one record to the batch, or reports that none came within wait.
func (f *feed) next(ctx context.Context, wait time.Duration) (bool, error) {
	var d delivery
	var open bool
	select {
	case d, open = <-f.ahead:
	default:
		select {
		case d, open = <-f.ahead:
		case <-time.After(wait):
			return false, nil
		case <-ctx.Done():
			return false, ctx.Err()
		}
	}
	if !open {
		return false, f.err
	}
	f.room.Release(d.weight())
	f.at, f.more, f.batch = d.Position, d.more, append(f.batch, d.Record)
	f.taken++
	return true, nil
}

// skip takes the first message, which must be the one at from.
func (f *feed) skip(ctx context.Context, from ledger.Position) error {
	for {
		got, err := f.next(ctx, time.Second)
		if err != nil {
			return err
		}
		if got {
			break
		}
		if _, ended, err := f.atEnd(ctx); err != nil {
			return err
		} else if ended {
			break
		}
	}
	if f.at != from {
		return errNotInStream
	}
	return nil
}

// take gives the next batch, which is empty if nothing came within wait. It is valid until the next call.
func (f *feed) take(ctx context.Context, wait time.Duration) ([]ledger.Record, error) {
	clear(f.batch)
	f.batch = f.batch[:0]
	limit := int(min(firstBatch+f.taken, batchRecords))
	for size := 0; len(f.batch) < limit && size < batchBytes; size += len(f.batch[len(f.batch)-1].Body) {
		if got, err := f.next(ctx, wait); err != nil || !got {
			return f.batch, err
		}
		wait = 0
		if f.more {
			wait = straggleWait
		}
	}
	return f.batch, nil
}

// through is a time up to which every message has been taken. It is zero in the
// midst of imported ones, since those to come may be booked in any month.
func (f *feed) through() time.Time {
	if f.at.Seq == 0 || slices.ContainsFunc(f.batch, func(r ledger.Record) bool { return !r.FirstBooked.IsZero() }) {
		return time.Time{}
	}
	return f.at.StoredAt().Add(-f.skew)
}

// atEnd reports whether every message has been taken, and if so up to what time by the server's clock.
func (f *feed) atEnd(ctx context.Context) (through time.Time, ended bool, err error) {
	stream, err := usageStream(ctx, f.js)
	if err != nil {
		return time.Time{}, false, err
	}
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	// Asked second, the consumer vouches that the answer above was about our stream.
	consumer, err := f.consumer.Info(ctx)
	if err != nil {
		return time.Time{}, false, fmt.Errorf("read stream %s: %w", events.StreamUsage, err)
	}
	info := stream.CachedInfo()
	passedDeleted := consumer.Delivered.Stream >= info.State.LastSeq && consumer.Delivered.Consumer == f.taken
	if f.at.Seq < info.State.LastSeq && info.State.Msgs > 0 && !passedDeleted {
		return time.Time{}, false, nil
	}
	return info.TimeStamp.Add(-f.skew - stampToStore), true, nil
}

// each passes batches to fn until it has passed the message at last, or the stream has no more.
func (f *feed) each(ctx context.Context, last uint64, fn func([]ledger.Record) error) error {
	for f.at.Seq < last {
		batch, err := f.take(ctx, time.Second)
		if err != nil {
			return err
		}
		if len(batch) == 0 {
			if _, ended, err := f.atEnd(ctx); err != nil || ended {
				return err
			}
		} else if err := fn(batch); err != nil {
			return err
		}
	}
	return nil
}
