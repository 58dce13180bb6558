package commands

import (
	"context"
	"errors"
	"strconv"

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
	turns   *turns
	space   *outputSpace
	user    string
	subject string
	digest  string
	// last is the stream sequence of the subject's last message, as far as we know.
	last           uint64
	stdout, stderr excerpt
	// contacts counts the times that the command was found started.
	contacts int
	// untracked is what has been stored and not yet put down to the user.
	untracked int64

	// excerpts holds the memory of stdout and stderr, and chunk that of a large piece on its way to NATS.
	excerpts, chunk *grant
	// starved means that a piece was turned down for want of memory.
	starved bool
	// live marks a terminal's output, which cannot be asked for again. Its memory is set aside when it opens.
	live bool
}

// errChunkMemory ends a stream, so that the output waits in the sandbox and not in our buffers.
var errChunkMemory = errors.New("no memory for more output")

// newOutput keeps excerpts of up to limit bytes.
func (h *handler) newOutput(ctx context.Context, limit int) *output {
	r, user := h.runner, h.from.UserID
	return &output{
		ctx: ctx, stream: r.output, turns: r.turns, space: r.outputSpace, user: user, subject: events.OutputSubject(h.from.ID), digest: h.hash,
		stdout: excerpt{limit: limit}, stderr: excerpt{limit: limit}, excerpts: h.excerpts, chunk: r.chunks.grant(user),
	}
}

func (o *output) close() { o.chunk.release() }

// awaitMemory comes before following again. After errChunkMemory it waits for this user's turn.
func (o *output) awaitMemory() error {
	if !o.starved {
		return nil
	}
	o.starved = false
	return o.chunk.await(o.ctx, chunkWeight)
}

// keep adds to an excerpt. A user who has used up their share of memory for those gets short ones.
func (o *output) keep(e *excerpt, data []byte) {
	e.add(data)
	if size := o.stdout.memory() + o.stderr.memory(); size > 4*shortExcerpt && !o.live && !o.excerpts.try(size) {
		o.stdout.narrow(shortExcerpt)
		o.stderr.narrow(shortExcerpt)
		o.excerpts.release()
	}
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
	if len(data) > smallChunk && !o.live && !o.chunk.try(chunkWeight) {
		o.starved = true
		return errChunkMemory
	}
	defer o.chunk.release()
	o.space.makeRoom(o.ctx, o.user)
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
		endTurn := o.turns.take(o.ctx, turnKey{user: o.user})
		seq, err := o.stream.Append(o.ctx, msg, o.last)
		endTurn()
		if err != nil {
			// The message may have been stored all the same, by us or by another follower.
			return errors.Join(err, o.catchUp())
		}
		o.last = seq
		o.keep(have, fresh)
		o.count(int64(msg.Size()))
		return nil
	})
}

// count tells the output stream's accounts of the message just stored.
func (o *output) count(size int64) {
	run := outputRun{subject: o.subject, last: o.last}
	if o.untracked += size; o.untracked >= leastTracked {
		run.bytes, o.untracked = o.untracked, 0
	}
	o.space.stored(o.user, size, run)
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
				o.keep(have, have.unseen(offset, msg.Data))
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
