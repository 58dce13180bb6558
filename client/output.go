package client

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strconv"
	"strings"
	"sync/atomic"
	"time"
	"unicode/utf8"

	"github.com/nats-io/nats.go"

	"github.com/sandmeter/sandmeter/internal/events"
)

const (
	// Output beyond these is not kept for a slow writer, but read from the stream in its turn.
	liveMessages = 1024
	liveBytes    = 4 << 20
	// straggle is how long output that the result has overtaken is waited for.
	straggle = 50 * time.Millisecond
)

// Output says where a command's output goes.
type Output struct {
	// Stdout and Stderr get the exact bytes, from one goroutine. Nil discards them.
	// If a write fails, that counts as the end of the context.
	Stdout, Stderr io.Writer
	// StdoutFrom and StderrFrom skip as many bytes as the caller already has.
	StdoutFrom, StderrFrom int64
}

// sink is one stream's writer, and how far it has come.
type sink struct {
	w    io.Writer // nil if nobody wants any more
	next int64
	lost OutputLostError
}

// output turns messages, which may be missed, repeated or overlapping, into exact streams.
type output struct {
	*call
	stdout, stderr sink
	// started is called for every message, and writeFailed for a writer's error.
	started, writeFailed func()
	writeErr             error
	// cursor is the sequence of the last message that was read from the stream.
	cursor uint64
	// behind is set until the first look, if the command may have written before we subscribed.
	behind bool

	live   chan *nats.Msg
	queued atomic.Int64
	// progress grows before and after each write, so it is odd during one.
	progress atomic.Uint64
}

func newOutput(k *call, to Output) *output {
	return &output{
		call: k, live: make(chan *nats.Msg, liveMessages), started: func() {}, behind: k.known,
		stdout: sink{w: to.Stdout, next: max(0, to.StdoutFrom), lost: OutputLostError{Stream: Stdout}},
		stderr: sink{w: to.Stderr, next: max(0, to.StderrFrom), lost: OutputLostError{Stream: Stderr}},
	}
}

// untilWriteFails gives a context that also ends when a writer fails, with that failure as its cause.
func (o *output) untilWriteFails(ctx context.Context) (_ context.Context, stop func()) {
	ctx, cancel := context.WithCancelCause(ctx)
	o.writeFailed = func() { cancel(o.writeErr) }
	return ctx, func() { cancel(nil) }
}

// offer runs on the subscription's goroutine.
func (o *output) offer(msg *nats.Msg) {
	size := int64(len(msg.Data))
	if o.queued.Add(size) <= liveBytes {
		select {
		case o.live <- msg:
			return
		default:
		}
	}
	o.queued.Add(-size)
}

// place gives the sink that wants a message, or nil, and where the message starts.
func (o *output) place(msg *nats.Msg) (*sink, int64) {
	offset, err := strconv.ParseInt(msg.Header.Get(events.HeaderOffset), 10, 64)
	s := &o.stdout
	switch OutputStream(msg.Header.Get(events.HeaderStream)) {
	case Stdout:
	case Stderr:
		s = &o.stderr
	default:
		return nil, 0
	}
	if err != nil || offset < 0 || s.w == nil || offset+int64(len(msg.Data)) <= s.next {
		return nil, 0
	}
	return s, offset
}

// takeLive may be given a publish that JetStream rejected. Its bytes are true all the same.
func (o *output) takeLive(ctx context.Context, msg *nats.Msg) error {
	o.queued.Add(-int64(len(msg.Data)))
	if s, offset := o.place(msg); s != nil && offset > s.next {
		if err := o.catchUp(ctx); err != nil {
			return err
		}
	}
	return o.take(ctx, msg)
}

// take is for a message before which the stream has nothing more to give.
func (o *output) take(ctx context.Context, msg *nats.Msg) error {
	if o.foreign(msg) {
		return ErrIDInUse
	}
	// Output does not name its user, so none is passed on until a consumer has said whose the command is.
	if s, _ := o.place(msg); s != nil && o.digest == "" {
		if _, err := o.begun(ctx); err != nil {
			return err
		}
	}
	o.started()
	if s, offset := o.place(msg); s != nil {
		s.skipTo(offset)
		o.write(s, msg.Data[s.next-offset:])
	}
	return nil
}

func (s *sink) skipTo(offset int64) {
	if offset <= s.next {
		return
	}
	if s.lost.Bytes == 0 {
		s.lost.Offset = s.next
	}
	s.lost.Bytes += offset - s.next
	s.next = offset
}

func (o *output) write(s *sink, data []byte) {
	o.progress.Add(1)
	defer o.progress.Add(1)
	n, err := s.w.Write(data)
	if err == nil && n < len(data) {
		err = io.ErrShortWrite
	}
	s.next += int64(n)
	if err != nil {
		s.w, o.writeErr = nil, errors.Join(o.writeErr, fmt.Errorf("write %s: %w", s.lost.Stream, err))
		o.writeFailed()
	}
}

// look catches up if we began late, or the newest stored message is one that we have not had.
func (o *output) look(ctx context.Context) error {
	if o.behind {
		o.behind = false
		if err := o.catchUp(ctx); err != nil {
			return err
		}
	}
	msg, _, err := o.read(ctx, events.StreamOutput, query{Last: events.OutputSubject(o.id)})
	if msg == nil {
		return err
	}
	if s, _ := o.place(msg); s != nil {
		return o.catchUp(ctx)
	}
	return o.take(ctx, msg)
}

// catchUp reads all that is stored now.
func (o *output) catchUp(ctx context.Context) error {
	subject := events.OutputSubject(o.id)
	_, newest, err := o.read(ctx, events.StreamOutput, query{Last: subject})
	if err != nil {
		return err
	}
	if newest < o.cursor {
		o.cursor = 0 // the stream was made again
	}
	for o.cursor < newest && (o.stdout.w != nil || o.stderr.w != nil) {
		msg, seq, err := o.read(ctx, events.StreamOutput, query{Next: subject, From: o.cursor + 1})
		if msg == nil {
			return err
		}
		o.cursor = seq
		o.progress.Add(2)
		if err := o.take(ctx, msg); err != nil {
			return err
		}
	}
	return nil
}

// finish writes the rest, all of which was stored before the result. A failed
// command has no exec, and so no count of what it wrote.
func (o *output) finish(ctx context.Context, exec *ExecResult) error {
	short := func() bool {
		return o.stdout.w != nil && (exec == nil || o.stdout.next < exec.StdoutBytes) ||
			o.stderr.w != nil && (exec == nil || o.stderr.next < exec.StderrBytes)
	}
	var err error
	for waiting := true; waiting && err == nil && short(); {
		select {
		case msg := <-o.live:
			err = o.takeLive(ctx, msg)
		case <-time.After(straggle):
			waiting, err = false, o.catchUp(ctx)
		}
	}
	if err != nil {
		err = fmt.Errorf("the output is incomplete: %w", err)
	} else if exec != nil {
		o.complete(&o.stdout, exec.Stdout, exec.StdoutBytes, exec.Truncated)
		o.complete(&o.stderr, exec.Stderr, exec.StderrBytes, exec.Truncated)
	}
	for _, s := range []*sink{&o.stdout, &o.stderr} {
		if s.lost.Bytes > 0 {
			err = errors.Join(err, new(s.lost))
		}
	}
	return errors.Join(o.writeErr, err)
}

// complete takes what the stream has dropped from the result's text, if that is exact.
func (o *output) complete(s *sink, text string, size int64, truncated bool) {
	switch {
	case s.w == nil || s.next >= size:
	case !truncated && int64(len(text)) == size && !strings.ContainsRune(text, utf8.RuneError):
		o.write(s, []byte(text[s.next:]))
	default:
		s.skipTo(size)
	}
}
