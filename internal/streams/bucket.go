package streams

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/sandmeter/sandmeter/internal/wait"
)

// CallTimeout bounds one request to JetStream. A request that a restart swallowed gets no answer at all.
const CallTimeout = 5 * time.Second

// ErrConflict means that somebody else wrote first.
var ErrConflict = errors.New("written by somebody else meanwhile")

// ErrTooLarge means that NATS takes no message of this size, so trying again is no use.
var ErrTooLarge = errors.New("too large for NATS")

// Stream reads and writes single messages. It can be made before its stream exists.
type Stream struct {
	js     jetstream.JetStream
	name   string
	handle atomic.Pointer[jetstream.Stream]
	// refused is the latest write that NATS had no room for.
	refused atomic.Pointer[refusal]
}

type refusal struct {
	at  time.Time
	err error
}

// Open does no I/O.
func Open(js jetstream.JetStream, name string) *Stream { return &Stream{js: js, name: name} }

func (s *Stream) get(ctx context.Context, read func(context.Context, jetstream.Stream) (*jetstream.RawStreamMsg, error)) (*jetstream.RawStreamMsg, error) {
	ctx, cancel := context.WithTimeout(ctx, CallTimeout)
	defer cancel()
	handle := s.handle.Load()
	if handle == nil {
		stream, err := s.js.Stream(ctx, s.name)
		if err != nil {
			return nil, fmt.Errorf("open %s: %w", s.name, err)
		}
		handle = &stream
		s.handle.Store(handle)
	}
	msg, err := read(ctx, *handle)
	if errors.Is(err, jetstream.ErrMsgNotFound) {
		return nil, nil
	}
	if err != nil {
		// The stream may have been made again, with another way to read it.
		s.handle.Store(nil)
		return nil, fmt.Errorf("read %s: %w", s.name, err)
	}
	return msg, nil
}

// Last gives a subject's last message, or nil.
func (s *Stream) Last(ctx context.Context, subject string) (*jetstream.RawStreamMsg, error) {
	return s.get(ctx, func(ctx context.Context, stream jetstream.Stream) (*jetstream.RawStreamMsg, error) {
		return stream.GetLastMsgForSubject(ctx, subject)
	})
}

// Next gives a subject's first message after seq, or nil.
func (s *Stream) Next(ctx context.Context, subject string, after uint64) (*jetstream.RawStreamMsg, error) {
	return s.get(ctx, func(ctx context.Context, stream jetstream.Stream) (*jetstream.RawStreamMsg, error) {
		return stream.GetMsg(ctx, after+1, jetstream.WithGetMsgSubject(subject))
	})
}

// Publish stores a message and gives its sequence.
func (s *Stream) Publish(ctx context.Context, msg *nats.Msg, opts ...jetstream.PublishOpt) (uint64, error) {
	ctx, cancel := context.WithTimeout(ctx, CallTimeout)
	defer cancel()
	ack, err := s.js.PublishMsg(ctx, msg, opts...)
	if IsConflict(err) {
		return 0, ErrConflict
	}
	if isTooLarge(err) {
		return 0, fmt.Errorf("write to %s: %d bytes are %w: %w", s.name, len(msg.Data), ErrTooLarge, err)
	}
	if hasCode(err, codeAccountFull, codeServerFull) {
		err = fmt.Errorf("write to %s: the NATS store %w; give the server or the account more room: %w", s.name, ErrFull, err)
		s.refused.Store(&refusal{at: time.Now(), err: err})
		return 0, err
	}
	if err != nil {
		return 0, fmt.Errorf("write to %s: %w", s.name, err)
	}
	return ack.Sequence, nil
}

// Full gives the [ErrFull] of a write that is still being retried, or nil. A large write can fail where a small one does not.
func (s *Stream) Full() error {
	if r := s.refused.Load(); r != nil && time.Since(r.at) < 4*wait.Request.Max {
		return r.err
	}
	return nil
}

// Purge removes a subject's messages up to and including seq.
func (s *Stream) Purge(ctx context.Context, subject string, seq uint64) error {
	ctx, cancel := context.WithTimeout(ctx, CallTimeout)
	defer cancel()
	stream, err := s.js.Stream(ctx, s.name)
	if err == nil {
		err = stream.Purge(ctx, jetstream.WithPurgeSubject(subject), jetstream.WithPurgeSequence(seq+1))
	}
	if err != nil {
		return fmt.Errorf("purge part of %s: %w", s.name, err)
	}
	return nil
}

func isTooLarge(err error) bool {
	return errors.Is(err, nats.ErrMaxPayload) || hasCode(err, codeMessageTooLarge)
}

// Append stores a message only if its subject's last one has sequence last, or 0 for none.
func (s *Stream) Append(ctx context.Context, msg *nats.Msg, last uint64) (uint64, error) {
	return s.Publish(ctx, msg, jetstream.WithExpectLastSequencePerSubject(last))
}

// Bucket is a KV bucket.
type Bucket struct {
	stream *Stream
	prefix string
}

// OpenBucket does no I/O.
func OpenBucket(js jetstream.JetStream, name string) *Bucket {
	return &Bucket{Open(js, BucketStream(name)), BucketPrefix(name)}
}

// Full is [Stream.Full].
func (b *Bucket) Full() error { return b.stream.Full() }

// Values gives the value of every key that matches a pattern, such as "a.*".
func (b *Bucket) Values(ctx context.Context, pattern string) (values [][]byte, err error) {
	for after := uint64(0); ; {
		msg, err := b.stream.Next(ctx, b.prefix+pattern, after)
		if msg == nil {
			return values, err
		}
		values, after = append(values, msg.Data), msg.Sequence
	}
}

// Get gives a key's value and revision. A key that is absent has an empty value.
func (b *Bucket) Get(ctx context.Context, key string) (value []byte, revision uint64, err error) {
	msg, err := b.stream.Last(ctx, b.prefix+key)
	if msg == nil {
		return nil, 0, err
	}
	return msg.Data, msg.Sequence, nil
}

// Swap writes a key that is still at the given revision, or fails with ErrConflict.
func (b *Bucket) Swap(ctx context.Context, key string, value []byte, revision uint64) (uint64, error) {
	revision, err := b.stream.Append(ctx, &nats.Msg{Subject: b.prefix + key, Data: value}, revision)
	if errors.Is(err, ErrTooLarge) {
		err = Fatal(err)
	}
	return revision, err
}

// Put writes a key whatever it holds.
func (b *Bucket) Put(ctx context.Context, key string, value []byte) error {
	_, err := b.stream.Publish(ctx, &nats.Msg{Subject: b.prefix + key, Data: value})
	return err
}

// RetryForever repeats a step against NATS, on the schedule [wait.Request], until
// it succeeds, fails with an error marked by [Fatal], or ctx ends.
func RetryForever[T any](ctx context.Context, step func() (T, error)) (T, error) {
	for backoff := wait.Request.Backoff(); ; {
		value, err := step()
		if err == nil {
			return value, nil
		}
		if fatal, ok := errors.AsType[fatalError](err); ok {
			return value, fatal.error
		}
		if !errors.Is(err, ErrConflict) {
			backoff.Log(ctx, "a request to NATS", err)
		}
		if !backoff.Wait(ctx) {
			return value, context.Cause(ctx)
		}
	}
}

// RetryForeverErr is [RetryForever] for a step without a value.
func RetryForeverErr(ctx context.Context, step func() error) error {
	_, err := RetryForever(ctx, func() (struct{}, error) { return struct{}{}, step() })
	return err
}

// Fatal marks an error that trying again cannot mend. It leaves nil alone.
func Fatal(err error) error {
	if err == nil {
		return nil
	}
	return fatalError{err}
}

type fatalError struct{ error }

func (e fatalError) Unwrap() error { return e.error }
