package reconcile

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"log/slog"
	"slices"
	"sync/atomic"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/sandmeter/sandmeter/internal/consumer/state"
	"github.com/sandmeter/sandmeter/internal/consumer/store"
	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/meter"
	"github.com/sandmeter/sandmeter/internal/streams"
)

// outbox moves readings from the records to the usage stream.
type outbox struct {
	records *store.Records
	labels  *store.Labels
	usage   *streams.Stream
	log     *slog.Logger
	// stalled is why the usage stream takes no readings, or nil.
	stalled atomic.Pointer[stall]
}

// sent is how far one sandbox's readings got.
type sent struct {
	ref       state.Ref
	seq       int64
	streamSeq uint64
	// missed is set if the stream is ahead of the record.
	missed *state.Missed
	// from is the sandbox's StreamSeq when this began.
	from uint64
	// resynced means that the subject did not end where the record said.
	resynced bool
}

// storedRoutine finds the routine readings that the stream already has, as it nearly always does.
func (o *outbox) storedRoutine(ctx context.Context, record *state.Record) (stored []sent) {
	for _, u := range record.Outbox {
		if !u.Routine {
			continue
		}
		// If either fails, flush finds out the long way.
		body, _ := o.encode(ctx, record, u)
		if msg, _ := o.usage.Last(ctx, events.UsageSubject(u.Sandbox.Provider, u.Sandbox.ID)); msg != nil && bytes.Equal(msg.Data, body) {
			stored = append(stored, sent{ref: u.Sandbox, seq: u.Reading.Seq, streamSeq: msg.Sequence})
		}
	}
	return stored
}

// flush sends a record's outbox to the usage stream, and drops what the stream has.
func (o *outbox) flush(ctx context.Context, record *state.Record) error {
	var done []sent
	var errs []error
	for _, box := range record.Sandboxes {
		readings := slices.DeleteFunc(slices.Clone(record.Outbox), func(u state.Unsent) bool { return u.Sandbox != box.Ref })
		if len(readings) > 0 {
			progress, err := o.send(ctx, record, box, readings)
			done, errs = append(done, progress), append(errs, err)
		}
	}
	if done == nil || ctx.Err() != nil {
		return ctx.Err()
	}
	sendErr := errors.Join(errs...)
	o.noteStall(sendErr)
	// One routine reading for each sandbox, sent as expected, stays in the outbox until the next. That saves a write.
	routine := record.UrgentReadings() == 0 && len(record.Outbox) == len(done)
	if sendErr == nil && routine && !slices.ContainsFunc(done, func(d sent) bool { return d.resynced }) {
		return nil
	}
	_, err := o.records.Change(ctx, record.UserID, func(rec state.Change) error {
		for _, d := range done {
			box := rec.Sandbox(d.ref)
			// What looks missed may be readings that another consumer sent while this one was slow.
			if d.missed != nil && rec.Awaits(d.ref, d.missed.Last) {
				d.seq, d.missed = d.missed.Last.Seq, nil
			}
			behind := d.missed != nil && box != nil && box.StreamSeq == d.from
			rec.Sent(d.ref, d.seq, d.streamSeq)
			if behind {
				o.log.Warn("the usage stream is ahead of this sandbox's record; catching up", "provider", d.ref.Provider, "sandbox_id", d.ref.ID, "seq", d.missed.Last.Seq)
				rec.CatchUp(box, *d.missed)
			}
		}
		if sendErr != nil {
			rec.SendFailed()
		}
		return nil
	})
	return errors.Join(sendErr, err)
}

// send appends one sandbox's readings in order. Each append expects the subject
// to end with our last reading, so a reading is stored once, and a stream that
// knows more than the record is noticed before a number is used twice.
func (o *outbox) send(ctx context.Context, record *state.Record, box *state.Sandbox, readings []state.Unsent) (sent, error) {
	progress := sent{ref: box.Ref, streamSeq: box.StreamSeq, from: box.StreamSeq}
	subject := events.UsageSubject(box.Provider, box.ID)
	bodies := make(map[int64][]byte, len(readings))
	for _, u := range readings {
		body, err := o.encode(ctx, record, u)
		if err != nil {
			return progress, err
		}
		bodies[u.Reading.Seq] = body
	}
	progress.seq = readings[0].Reading.Seq - 1
	for conflicts := 0; bodies[progress.seq+1] != nil; {
		streamSeq, err := o.usage.Append(ctx, &nats.Msg{Subject: subject, Data: bodies[progress.seq+1]}, progress.streamSeq)
		if err == nil {
			progress.seq, progress.streamSeq = progress.seq+1, streamSeq
			continue
		}
		conflicts++
		if !errors.Is(err, streams.ErrConflict) || conflicts > len(readings)+2 {
			return progress, err
		}
		if err := o.resync(ctx, subject, bodies, &progress); err != nil || progress.missed != nil {
			return progress, err
		}
	}
	return progress, nil
}

// resync reads what the subject holds beyond what progress knows.
func (o *outbox) resync(ctx context.Context, subject string, bodies map[int64][]byte, progress *sent) error {
	after := progress.streamSeq
	progress.resynced = true
	if after > 0 {
		// If our last reading is not where we left it, this is another stream, and all of it is news.
		msg, err := o.usage.Next(ctx, subject, after-1)
		if err != nil {
			return err
		}
		if reading, ok := readingIn(msg); !ok || msg.Sequence != after || reading.Seq != progress.seq {
			after = 0
		}
	}
	var missed state.Missed
	for {
		msg, err := o.usage.Next(ctx, subject, after)
		if err != nil {
			return err
		}
		if msg == nil {
			break
		}
		after = msg.Sequence
		switch reading, ok := readingIn(msg); {
		case !ok || reading.Seq <= progress.seq:
		case missed.Until == 0 && reading.Seq == progress.seq+1 && bytes.Equal(msg.Data, bodies[reading.Seq]):
			progress.seq++
		default:
			missed.Add(reading, meter.At(msg.Time))
		}
	}
	progress.streamSeq = after
	if missed.Until != 0 {
		missed.StreamSeq, progress.missed = after, &missed
	}
	return nil
}

func (o *outbox) encode(ctx context.Context, record *state.Record, u state.Unsent) ([]byte, error) {
	labels := map[string]events.Labels{}
	for _, e := range u.Entries {
		set, err := o.labels.Load(ctx, record, e.Labels)
		if err != nil {
			return nil, err
		}
		labels[e.Labels] = set
	}
	return events.Marshal(u.Event(record.UserID, labels))
}

// readingIn gives the reading in a message. What is no reading is the settler's to reject.
func readingIn(msg *jetstream.RawStreamMsg) (events.Reading, bool) {
	var event events.UsageEvent
	ok := msg != nil && json.Unmarshal(msg.Data, &event) == nil && event.Type == events.TypeUsage && !event.Data.To.IsZero()
	return event.Data, ok
}
