package finance

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/ledger"
	"github.com/sandmeter/sandmeter/internal/streams"
	"github.com/sandmeter/sandmeter/internal/wait"
)

// ErrOvertaken means that somebody else posted something which bears on what was
// about to be posted. Nothing was posted, and it has to be worked out again.
var ErrOvertaken = errors.New("somebody else posted first")

const (
	// stagingWindow is how many staged events may await their acknowledgement.
	stagingWindow = 256
	// maxBlindConflicts bounds the refusals for which the stream shows no cause.
	maxBlindConflicts = 20
)

// posting is events that are posted all or none.
//
// One event is simply published. Several are staged, each on its own subject, and then
// committed by one more message; a crash before that leaves them counting for nothing.
// NATS takes the deciding message only if finance's subjects end where we last read
// them, so no two postings are each decided in ignorance of the other.
type posting struct {
	// after is how far the stream had been read when the events were worked out.
	after uint64
	count int
	// each passes on the events' messages, until that fails.
	each func(func(*nats.Msg) error) error
	// overtakenBy reports whether an event posted since then makes them wrong.
	overtakenBy func(events.Billable) bool
}

// sendEvent passes an event's message to send.
func sendEvent[T any](send func(*nats.Msg) error, subject string, event T) error {
	body, err := events.Marshal(event)
	if err != nil {
		return err
	}
	return send(&nats.Msg{Subject: subject, Data: body, Header: nats.Header{}})
}

// post fails with [ErrOvertaken] rather than post on top of an event that the posting did not know of.
func (s *Stream) post(ctx context.Context, p posting) error {
	if p.count == 0 {
		return nil
	}
	reader := &financeReader{stream: s, after: p.after}
	check := func() error {
		return reader.read(ctx, func(e events.Billable) error {
			if p.overtakenBy(e) {
				return ErrOvertaken
			}
			return nil
		})
	}
	decide := func(msg *nats.Msg) error { return s.decide(ctx, msg, reader, check) }
	if p.count == 1 {
		return p.each(decide)
	}
	if err := check(); err != nil {
		return err
	}
	batch := rand.Text()
	var err error
	if reader.own, err = s.stage(ctx, batch, p); err != nil {
		return fmt.Errorf("nothing was posted, and it is safe to run this again: %w", err)
	}
	commit := events.Commit{Batch: batch, FirstSeq: reader.own[0], Events: len(reader.own)}
	return sendEvent(decide, events.CommitSubject, events.NewCommitEvent(commit, time.Now()))
}

// decide publishes msg at the end of finance's subjects, once check has read up to there.
func (s *Stream) decide(ctx context.Context, msg *nats.Msg, reader *financeReader, check func() error) error {
	retry := wait.Request.Backoff()
	for {
		before := reader.last
		if err := check(); err != nil {
			return err
		}
		if reader.last != before {
			retry.Reset()
		}
		_, err := s.js.PublishMsg(ctx, msg, jetstream.WithExpectLastSequenceForSubject(reader.last, events.FinanceSubjects))
		if err == nil {
			return nil
		}
		if !streams.IsConflict(err) || retry.Failures() >= maxBlindConflicts || !retry.Wait(ctx) {
			return fmt.Errorf("NATS did not confirm it, so either all or none is posted, and it is safe to run this again: %w", err)
		}
	}
}

// stage publishes a posting's events under a batch's name, and gives their sequences in order.
func (s *Stream) stage(ctx context.Context, batch string, p posting) (seqs []uint64, err error) {
	window := streams.NewWindow(s.js, stagingWindow, func(ack *jetstream.PubAck) { seqs = append(seqs, ack.Sequence) })
	err = p.each(func(msg *nats.Msg) error {
		msg.Header.Set(events.HeaderBatch, batch)
		return window.Publish(ctx, msg)
	})
	if err == nil {
		err = window.Drain(ctx)
	}
	slices.Sort(seqs)
	return seqs, err
}

// financeReader reads what finance has posted, from where it left off.
type financeReader struct {
	stream *Stream
	// after is how far it has read, and last the last message on finance's subjects at that time.
	after, last uint64
	// messages counts those that it has read, whether or not they count for anything.
	messages int64
	// own are sequences, in order, that need not be read.
	own []uint64
}

// read passes each the valid events that have been posted since. Staged ones come with their commit.
func (r *financeReader) read(ctx context.Context, each func(events.Billable) error) error {
	switch msg, err := r.stream.usage.GetLastMsgForSubject(ctx, events.FinanceSubjects); {
	case errors.Is(err, jetstream.ErrMsgNotFound):
		r.last = 0
	case err != nil:
		return fmt.Errorf("read stream %s: %w", events.StreamUsage, err)
	default:
		r.last = msg.Sequence
	}
	err := r.between(ctx, r.after, r.last, func(msg *jetstream.RawStreamMsg) error {
		r.messages++
		if msg.Subject != events.CommitSubject {
			return passOn(msg, "", each)
		}
		commit, err := events.DecodeCommit(msg.Data)
		if err != nil {
			return nil //nolint:nilerr // the ledger rejects it, so it posts nothing
		}
		return r.between(ctx, commit.FirstSeq-1, msg.Sequence-1, func(staged *jetstream.RawStreamMsg) error { return passOn(staged, commit.Batch, each) })
	})
	r.after = max(r.after, r.last)
	return err
}

// passOn passes on a message's event if it is valid and of the batch, which is empty for one that was not staged.
func passOn(msg *jetstream.RawStreamMsg, batch string, each func(events.Billable) error) error {
	if msg.Header.Get(events.HeaderBatch) == batch {
		if event, err := events.DecodeUsage(msg.Data); err == nil {
			return each(event)
		}
	}
	return nil
}

// between passes each the messages on finance's subjects after one sequence, up to and including another.
func (r *financeReader) between(ctx context.Context, after, last uint64, each func(*jetstream.RawStreamMsg) error) error {
	for ; after < last; after++ {
		if _, own := slices.BinarySearch(r.own, after+1); own {
			continue
		}
		msg, err := r.stream.usage.GetMsg(ctx, after+1, jetstream.WithGetMsgSubject(events.FinanceSubjects))
		switch {
		case errors.Is(err, jetstream.ErrMsgNotFound), err == nil && msg.Sequence > last:
			return nil
		case err != nil:
			return fmt.Errorf("read adjustments from stream %s: %w", events.StreamUsage, err)
		}
		if err := each(msg); err != nil {
			return err
		}
		after = msg.Sequence - 1
	}
	return nil
}

// unsettled gives a reader that starts where the ledger ends.
func (s *Stream) unsettled(ctx context.Context, state ledger.State) (*financeReader, error) {
	settled, err := s.settledTo(ctx, state)
	return &financeReader{stream: s, after: settled}, err
}
