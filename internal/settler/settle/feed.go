package settle

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/nats-io/nats.go/jetstream"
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
	js     jetstream.JetStream
	cursor *cursor
	// state is the stream's when the feed was opened.
	state jetstream.StreamState
	// skew is how far a message's timestamp may lie before that of the one ahead of it.
	skew time.Duration

	// at is the last message taken, and more whether the stream had others behind it.
	at   ledger.Position
	more bool
	// midCommit means that some of a commit's events have been taken, and not yet the commit. The ledger must not stop there.
	midCommit bool
	// taken counts messages, and not the events that commits have posted.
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

// openFeed reads what follows from, in batches of at most batchSize. It fails with errNotInStream unless the stream has that very message.
func openFeed(ctx context.Context, js jetstream.JetStream, from ledger.Position, batchSize int) (*feed, error) {
	stream, err := usageStream(ctx, js)
	if err != nil {
		return nil, err
	}
	info := stream.CachedInfo()
	if from.Seq > 0 && (from.Seq < info.State.FirstSeq || from.Seq > info.State.LastSeq) {
		return nil, errNotInStream
	}
	f := &feed{js: js, state: info.State, skew: time.Microsecond, ahead: make(chan delivery, batchSize), room: semaphore.NewWeighted(batchBytes)}
	if info.Config.Replicas > 1 {
		// A message is stamped before a quorum has it, and the next leader has another clock.
		f.skew = 10 * time.Second
	}
	if err := f.start(ctx, stream, from.Seq); err != nil {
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

// start reads from the message that was settled last, or for 0 from the first.
func (f *feed) start(ctx context.Context, stream jetstream.Stream, settled uint64) (err error) {
	if f.cursor, err = openCursor(ctx, f.js, stream, max(settled, 1)); err != nil {
		return err
	}
	ctx, f.stop = context.WithCancel(context.WithoutCancel(ctx)) // the reader runs until close
	go func() {
		defer close(f.ahead)
		f.err = fmt.Errorf("read stream %s: %w", events.StreamUsage, f.read(ctx, stream, settled))
	}()
	return nil
}

func (f *feed) read(ctx context.Context, stream jetstream.Stream, settled uint64) error {
	return f.cursor.each(ctx, func(m message) (bool, error) {
		d := delivery{more: m.pending > 0}
		switch {
		case m.Subject() == events.CommitSubject && m.at.Seq != settled:
			var err error
			if d.Record, err = f.readCommit(ctx, stream, m); err != nil {
				return false, err
			}
		case m.Headers().Get(events.HeaderBatch) != "":
			d.Record = ledger.Record{Position: m.at, Inert: true}
		default:
			d.Record = m.decode()
		}
		return true, f.deliver(ctx, d)
	})
}

func (f *feed) deliver(ctx context.Context, d delivery) error {
	if err := f.room.Acquire(ctx, d.weight()); err != nil {
		return err
	}
	f.ahead <- d // close drains it
	return nil
}

// readCommit delivers the events that a commit posts, and gives the commit's own record.
// It reads them from the stream again, so that neither memory nor the ledger holds what is only staged.
func (f *feed) readCommit(ctx context.Context, stream jetstream.Stream, m message) (ledger.Record, error) {
	r := ledger.Record{Position: m.at, Subject: m.Subject(), Body: m.Data(), Inert: true}
	commit, problem := events.DecodeCommit(r.Body)
	if problem == nil && commit.FirstSeq >= r.Seq {
		problem = errors.New("the commit comes before its events")
	}
	if r.Problem = problem; problem != nil {
		return r, nil
	}
	staged, err := openCursor(ctx, f.js, stream, commit.FirstSeq)
	if err != nil {
		return r, err
	}
	defer staged.close(ctx)
	found := 0
	err = staged.each(ctx, func(s message) (bool, error) {
		ours := s.Headers().Get(events.HeaderBatch) == commit.Batch
		// If the stream was trimmed past the first, none is posted.
		if s.at.Seq >= r.Seq || (found == 0 && (!ours || s.at.Seq != commit.FirstSeq)) {
			return false, nil
		}
		if !ours {
			return true, nil
		}
		found++
		posted := s.decode()
		posted.Staged, posted.Position = s.at, r.Position
		return found < commit.Events, f.deliver(ctx, delivery{Record: posted, more: true})
	})
	if found < commit.Events {
		r.Problem = fmt.Errorf("the stream has %d of the %d events that this commit posts", found, commit.Events)
	}
	return r, err
}

// close waits for the reader.
func (f *feed) close(ctx context.Context) {
	f.stop()
	for range f.ahead {
	}
	f.cursor.close(ctx)
}

// next appends one record to the batch, or reports that none came within wait.
func (f *feed) next(ctx context.Context, wait time.Duration) (bool, error) {
	var d delivery
	var open bool
	select {
	case d, open = <-f.ahead:
	default:
		var expired <-chan time.Time // never, amid a commit: the rest of it is coming, or an error
		if !f.midCommit {
			expired = time.After(wait)
		}
		select {
		case d, open = <-f.ahead:
		case <-expired:
			return false, nil
		case <-ctx.Done():
			return false, ctx.Err()
		}
	}
	if !open {
		return false, f.err
	}
	f.room.Release(d.weight())
	f.more, f.midCommit, f.batch = d.more, d.Staged.Seq != 0, append(f.batch, d.Record)
	if !f.midCommit {
		f.at = d.Position
		f.taken++
	}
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
	limit := int(min(firstBatch+f.taken, uint64(cap(f.ahead))))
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
	consumer, err := f.cursor.consumer.Info(ctx)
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
	for f.at.Seq < last || f.midCommit {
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
