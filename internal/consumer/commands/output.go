package commands

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/nats-io/nats.go"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/guest"
	"github.com/sandmeter/sandmeter/internal/streams"
)

// output stores a command's output, and keeps its head and tail for the result.
//
// Each append expects the subject to end with the last message that we know of.
// So when two consumers follow one command, or one takes over from another, each
// learns what the other stored, and no byte is stored twice.
type output struct {
	ctx     context.Context // the guest's sink takes none
	stream  *streams.Stream
	subject string
	digest  string
	// last is the stream sequence of the subject's last message, as far as we know.
	last           uint64
	stdout, stderr excerpt
	// contacts counts the times that the command was found started.
	contacts int
}

func (h *handler) newOutput(ctx context.Context) *output {
	return &output{ctx: ctx, stream: h.runner.output, subject: events.OutputSubject(h.from.ID), digest: h.hash}
}

// Started implements guest.Sink.
func (o *output) Started(int, string) { o.contacts++ }

// begun reports whether the command is known to have started.
func (o *output) begun() bool { return o.contacts > 0 || o.stdout.size+o.stderr.size > 0 }

func (o *output) offsets() guest.Offsets {
	return guest.Offsets{Stdout: o.stdout.size, Stderr: o.stderr.size}
}

func (o *output) of(stream events.OutputStream) *excerpt {
	if stream == events.Stderr {
		return &o.stderr
	}
	return &o.stdout
}

// Output implements guest.Sink. It returns once the bytes are stored.
func (o *output) Output(stream events.OutputStream, offset int64, data []byte) error {
	have := o.of(stream)
	return streams.RetryForeverErr(o.ctx, func() error {
		fresh := have.unseen(offset, data)
		if len(fresh) == 0 && stream != events.Ready {
			return nil
		}
		msg := nats.NewMsg(o.subject)
		msg.Header.Set(events.HeaderStream, string(stream))
		msg.Header.Set(events.HeaderOffset, strconv.FormatInt(have.size, 10))
		msg.Header.Set(events.HeaderDigest, o.digest)
		msg.Data = fresh
		seq, err := o.stream.Append(o.ctx, msg, o.last)
		if err != nil {
			// The message may have been stored all the same, by us or by another follower.
			return errors.Join(err, o.catchUp())
		}
		o.last = seq
		have.add(fresh)
		return nil
	})
}

// Write takes a terminal's output.
func (o *output) Write(data []byte) (int, error) {
	if o.stdout.size+int64(len(data)) > events.MaxOutputBytes {
		return 0, errOutputLimit
	}
	return len(data), o.Output(events.Stdout, o.stdout.size, data)
}

var errOutputLimit = errors.New("too much output")

// catchUp reads what others have stored. What the stream has already dropped is asked of the sandbox again.
func (o *output) catchUp() error {
	return streams.RetryForeverErr(o.ctx, func() error {
		newest, err := o.stream.Last(o.ctx, o.subject)
		if err != nil {
			return err
		}
		if newest == nil || newest.Sequence < o.last {
			o.last = 0
		}
		for newest != nil && o.last < newest.Sequence {
			msg, err := o.stream.Next(o.ctx, o.subject, o.last)
			if msg == nil {
				return err
			}
			o.last = msg.Sequence
			if offset, err := strconv.ParseInt(msg.Header.Get(events.HeaderOffset), 10, 64); err == nil {
				have := o.of(events.OutputStream(msg.Header.Get(events.HeaderStream)))
				have.add(have.unseen(offset, msg.Data))
			}
		}
		return nil
	})
}

func (o *output) describe(end guest.End) *events.ExecResult {
	r := &events.ExecResult{
		Status: end.Status, StdoutBytes: o.stdout.size, StderrBytes: o.stderr.size,
		DurationMS: end.Duration.Milliseconds(), OutputDir: end.Dir,
	}
	var cutOut, cutErr bool
	r.Stdout, cutOut = o.stdout.text()
	r.Stderr, cutErr = o.stderr.text()
	r.Truncated = cutOut || cutErr
	if end.Status == events.StatusExited {
		r.ExitCode = &end.ExitCode
	}
	if end.Status == events.StatusRunning {
		r.PID = end.PID
	}
	return r
}

const half = events.MaxInlineOutput / 2

// excerpt is the head and the tail of one stream.
type excerpt struct {
	head, tail []byte
	size       int64
}

// unseen gives the part of data that continues the stream, if any does.
func (e *excerpt) unseen(offset int64, data []byte) []byte {
	if offset > e.size || offset < 0 || offset+int64(len(data)) <= e.size {
		return nil
	}
	return data[e.size-offset:]
}

func (e *excerpt) add(data []byte) {
	e.size += int64(len(data))
	n := min(len(data), half-len(e.head))
	e.head, data = append(e.head, data[:n]...), data[max(n, len(data)-half):]
	if over := len(e.tail) + len(data) - half; over > 0 {
		e.tail = e.tail[:copy(e.tail, e.tail[over:])]
	}
	e.tail = append(e.tail, data...)
}

// text gives valid UTF-8 of at most MaxInlineOutput bytes, and whether a middle part is left out.
func (e *excerpt) text() (string, bool) {
	valid := func(b []byte) string { return strings.ToValidUTF8(string(b), string(utf8.RuneError)) }
	if e.size <= events.MaxInlineOutput {
		if whole := valid(slices.Concat(e.head, e.tail)); len(whole) <= events.MaxInlineOutput {
			return whole, false
		}
	}
	gap := fmt.Sprintf("\n[... the middle of %d bytes is left out ...]\n", e.size)
	tail := e.tail
	if len(tail) < half {
		tail = slices.Concat(e.head[len(tail):], tail)
	}
	return firstBytes(valid(e.head), half-len(gap)) + gap + lastBytes(valid(tail), half-utf8.UTFMax), true
}

// firstBytes and lastBytes cut text to at most n bytes, between characters.
func firstBytes(s string, n int) string {
	for n < len(s) && n > 0 && !utf8.RuneStart(s[n]) {
		n--
	}
	return s[:min(n, len(s))]
}

func lastBytes(s string, n int) string {
	from := max(0, len(s)-n)
	for from < len(s) && !utf8.RuneStart(s[from]) {
		from++
	}
	return s[from:]
}
