package commands

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/streams"
	"github.com/sandmeter/sandmeter/internal/wait"
)

// headerRoom is the part of a message's size limit that is kept for headers.
const headerRoom = 8 << 10

// shown is the op as it can stand in a subject or a result.
func shown(op events.Op) events.Op {
	if events.ValidID(string(op)) {
		return op
	}
	return "unknown"
}

// deadLetter keeps a refused command in the dead-letter stream.
func (r *Runner) deadLetter(ctx context.Context, d *delivery, code events.DeadCode, reason error) error {
	const maxReason = 1024
	msg := nats.NewMsg(events.DeadPrefix + string(shown(d.op)))
	msg.Header.Set(events.HeaderReason, strings.Map(func(c rune) rune {
		if unicode.IsControl(c) {
			return ' '
		}
		return c
	}, firstBytes(reason.Error(), maxReason)))
	msg.Header.Set(events.HeaderCode, string(code))
	msg.Data = d.body
	if room := r.deadLetterRoom(); int64(len(d.body)) > room {
		msg.Data = d.body[:room]
		msg.Header.Set(events.HeaderTruncated, strconv.Itoa(len(d.body)))
	}
	r.metrics.deadLetters.Inc()
	r.Log.Warn("refused a command", "op", shown(d.op), "stream_seq", d.Seq, "code", code, "reason", msg.Header.Get(events.HeaderReason))
	return streams.RetryForeverErr(ctx, func() error {
		_, err := r.dead.Publish(ctx, msg, jetstream.WithMsgID(fmt.Sprint(d.Seq, "-", d.Stored)))
		return err
	})
}

// deadLetterRoom is the most of a body that a dead letter keeps. The stream makes room by dropping
// its oldest, unless an earlier release made it without a limit: then letters get short once it is over its part.
func (r *Runner) deadLetterRoom() int64 {
	const short = 256
	space := r.space.Load()
	if slices.Contains(space.Uncapped, events.StreamDead) && space.Dead.Bytes > space.Dead.Limit {
		return short
	}
	return max(short, min(r.JetStream.Conn().MaxPayload()-headerRoom, space.Dead.Limit/2))
}

// answerUndelivered answers commands that no lane will deliver: those of an unknown op, and those that a lane
// has skipped. A work queue allows no catch-all beside the lanes' filters, so these are looked for.
func (r *Runner) answerUndelivered(ctx context.Context) {
	for wait.For(ctx, 500*time.Millisecond) {
		stream, err := r.JetStream.Stream(ctx, events.StreamCommands)
		if err != nil || stream.CachedInfo().State.Msgs == 0 {
			continue
		}
		info, err := stream.Info(ctx, jetstream.WithSubjectFilter(events.CommandPrefix+">"))
		if err != nil {
			continue
		}
		for subject := range info.State.Subjects {
			if r.undelivered(subject, 0) {
				r.answerAll(ctx, subject)
			}
		}
	}
}

// undelivered reports whether no lane will deliver the message with this subject and sequence.
func (r *Runner) undelivered(subject string, seq uint64) bool {
	for _, l := range r.lanes {
		if s := l.skipped.Load(); s != nil && seq <= s.upTo && slices.Contains(s.subjects, subject) {
			return true
		}
	}
	return !opOf(subject).Known()
}

func (r *Runner) answerAll(ctx context.Context, subject string) {
	for after := uint64(0); ; {
		msg, _ := r.queue.Next(ctx, subject, after)
		if msg == nil || !r.undelivered(subject, msg.Sequence) {
			return
		}
		after = msg.Sequence
		d := &delivery{origin: origin{msg.Sequence, msg.Time.UnixNano()}, op: opOf(msg.Subject), body: msg.Data, count: 1}
		// A subject can hold a literal *, which then matches real commands too.
		if r.undelivered(msg.Subject, msg.Sequence) && r.pickUp(d) {
			h, invalid := r.newHandler(lifetimes{following: ctx, finishing: ctx}, d)
			r.ackOrNak(ctx, d, h.handle(invalid))
		}
	}
}

func (r *Runner) remove(ctx context.Context, seq uint64) error {
	stream, err := r.JetStream.Stream(ctx, events.StreamCommands)
	if err == nil {
		err = stream.DeleteMsg(ctx, seq)
	}
	if errors.Is(err, jetstream.ErrMsgDeleteUnsuccessful) {
		return nil // another consumer was quicker
	}
	return err
}
