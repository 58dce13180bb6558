package finance

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/ledger"
	"github.com/sandmeter/sandmeter/internal/streams"
)

// ErrIDTaken means that an adjustment's ID is that of one which says something else.
var ErrIDTaken = errors.New("the ID is taken")

// backlogSample is how many unsettled messages are looked at for signs of an import.
const backlogSample = 32

// Stream is the usage stream as finance uses it. It reads single messages and
// creates no consumer, so it needs few permissions.
type Stream struct {
	js    jetstream.JetStream
	usage jetstream.Stream
}

// OpenStream finds the usage stream, and notes where it ends at this moment.
func OpenStream(ctx context.Context, js jetstream.JetStream) (*Stream, error) {
	usage, err := js.Stream(ctx, events.StreamUsage)
	if err != nil {
		return nil, fmt.Errorf("open stream %s: %w", events.StreamUsage, err)
	}
	return &Stream{js, usage}, nil
}

// message gives nil if the stream has none at seq.
func (s *Stream) message(ctx context.Context, seq uint64) (*jetstream.RawStreamMsg, error) {
	msg, err := s.usage.GetMsg(ctx, seq)
	if err != nil && !errors.Is(err, jetstream.ErrMsgNotFound) {
		return nil, fmt.Errorf("read stream %s: %w", events.StreamUsage, err)
	}
	return msg, nil
}

// settledTo is how much of this stream the ledger has read. If the ledger's
// position is in another stream, as after this one was recreated, that is none.
func (s *Stream) settledTo(ctx context.Context, standing ledger.Standing) (uint64, error) {
	if standing.StreamSeq == 0 {
		return 0, nil
	}
	msg, err := s.message(ctx, standing.StreamSeq)
	if msg == nil || msg.Time.UnixMicro() != standing.StoredAt.UnixMicro() {
		return 0, err
	}
	return standing.StreamSeq, nil
}

// Backlog is what a stream held when it was opened, and the ledger has not read.
type Backlog struct {
	Events int64
	// Imported means that some of them come from an archive, and so may be booked in any month.
	Imported bool
	// Foreign means that the stream is not the one which the ledger last read.
	Foreign bool
}

// Backlog holds the stream against the ledger.
func (s *Stream) Backlog(ctx context.Context, standing ledger.Standing) (Backlog, error) {
	settled, err := s.settledTo(ctx, standing)
	if err != nil {
		return Backlog{}, err
	}
	b := Backlog{Events: s.countAfter(settled), Foreign: settled != standing.StreamSeq}
	last := s.usage.CachedInfo().State.LastSeq
	samples := min(b.Events, backlogSample)
	for i := int64(0); i < samples && !b.Imported; i++ {
		// Evenly spread, from the newest to the oldest.
		msg, err := s.message(ctx, last-uint64(i*(b.Events-1)/max(samples-1, 1)))
		if err != nil {
			return Backlog{}, err
		}
		b.Imported = msg != nil && msg.Header.Get(events.HeaderBookedAt) != ""
	}
	return b, nil
}

func (s *Stream) countAfter(seq uint64) int64 {
	state := s.usage.CachedInfo().State
	return max(min(int64(state.LastSeq)-int64(seq), int64(state.Msgs)), 0)
}

// adjustments passes each the valid adjustments on a subject after a sequence,
// and returns the sequence of the last message there, valid or not.
func (s *Stream) adjustments(ctx context.Context, subject string, after uint64, each func(events.Adjustment)) (uint64, error) {
	for {
		msg, err := s.usage.GetMsg(ctx, after+1, jetstream.WithGetMsgSubject(subject))
		if errors.Is(err, jetstream.ErrMsgNotFound) {
			return after, nil
		}
		if err != nil {
			return after, fmt.Errorf("read adjustments from stream %s: %w", events.StreamUsage, err)
		}
		if event, err := events.DecodeUsage(msg.Data); err == nil && event.Adjustment != nil {
			each(*event.Adjustment)
		}
		after = msg.Sequence
	}
}

// post stores an adjustment unless the stream has one under its ID, and then
// returns that one. The guard is that its subject is empty, which unlike publish
// deduplication holds for as long as the stream does.
func (s *Stream) post(ctx context.Context, a events.Adjustment) (held *events.Adjustment, err error) {
	body, err := events.Marshal(events.NewAdjustmentEvent(a, time.Now()))
	if err != nil {
		return nil, err
	}
	subject := events.AdjustmentSubject(a.ID)
	for last := uint64(0); held == nil; {
		_, err := s.js.Publish(ctx, subject, body, jetstream.WithExpectLastSequencePerSubject(last))
		if err == nil {
			return nil, nil
		}
		if !streams.IsConflict(err) {
			return nil, fmt.Errorf("NATS did not confirm adjustment %s, and it is safe to run this again: %w", a.ID, err)
		}
		// The ledger takes the first under an ID. A message that it would reject does not use the ID up.
		before := last
		last, err = s.adjustments(ctx, subject, last, func(found events.Adjustment) {
			if held == nil && found.ID == a.ID {
				held = &found
			}
		})
		if err != nil {
			return nil, err
		}
		if last == before {
			return nil, fmt.Errorf("adjustment %s is being posted by someone else; run this again to see the outcome", a.ID)
		}
	}
	return held, nil
}
