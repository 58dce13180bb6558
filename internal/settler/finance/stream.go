package finance

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/ledger"
	"github.com/sandmeter/sandmeter/internal/wait"
)

// ErrIDTaken means that an adjustment's ID is that of one which says something else.
var ErrIDTaken = errors.New("the ID is taken")

const (
	// stillFor is a little longer than a busy settler goes between commits.
	stillFor = 5 * time.Second
	awaitFor = 20 * time.Second
)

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
func (s *Stream) settledTo(ctx context.Context, state ledger.State) (uint64, error) {
	if state.StreamSeq == 0 {
		return 0, nil
	}
	msg, err := s.message(ctx, state.StreamSeq)
	if msg == nil || msg.Time.UnixMicro() != state.StoredAt.UnixMicro() {
		return 0, err
	}
	return state.StreamSeq, nil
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
func (s *Stream) Backlog(ctx context.Context, state ledger.State) (Backlog, error) {
	settled, err := s.settledTo(ctx, state)
	if err != nil {
		return Backlog{}, err
	}
	b := Backlog{Events: s.countAfter(settled), Foreign: settled != state.StreamSeq}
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

// refresh notes where the stream ends now.
func (s *Stream) refresh(ctx context.Context) error {
	if _, err := s.usage.Info(ctx); err != nil {
		return fmt.Errorf("open stream %s: %w", events.StreamUsage, err)
	}
	return nil
}

// now is NATS's time when the stream's end was last noted. Entries are booked by that clock.
func (s *Stream) now() time.Time { return s.usage.CachedInfo().TimeStamp }

// Await waits for the ledger to settle what the stream holds now, and reports whether
// it has. It gives up once the ledger has stood still for stillFor, or after awaitFor.
func (s *Stream) Await(ctx context.Context, l *ledger.Ledger) (caughtUp bool, err error) {
	if err := s.refresh(ctx); err != nil {
		return false, err
	}
	var before uint64
	began, moved := time.Now(), time.Now()
	for poll := wait.Poll.Backoff(); ; {
		var settled uint64
		err := l.Read(ctx, func(snapshot *ledger.Snapshot) (err error) {
			settled, err = s.settledTo(ctx, snapshot.State)
			return err
		})
		if err != nil || s.countAfter(settled) == 0 {
			return err == nil, err
		}
		if settled != before {
			before, moved = settled, time.Now()
		}
		if time.Since(moved) > stillFor || time.Since(began) > awaitFor || !poll.Wait(ctx) {
			return false, ctx.Err()
		}
	}
}
