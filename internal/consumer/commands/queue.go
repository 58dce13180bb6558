package commands

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"golang.org/x/sync/semaphore"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/streams"
	"github.com/sandmeter/sandmeter/internal/wait"
)

const (
	// pullBatch is small because a message's ack timer runs while it waits in our buffer.
	pullBatch = 64
	// decoders is how many of a lane's messages are decoded at once. Until then a message is nobody's.
	decoders = 8
	// longestWait is the longest that a command is sent back to the queue for, unless its user has a backlog there.
	longestWait = 4 * time.Second
)

// lane is one durable consumer of the queue, with its own memory.
type lane struct {
	name, durable string
	urgent        bool
	decoding      *semaphore.Weighted
	memory        *share
	comebacks     *comebacks
	trouble       atomic.Pointer[error]
	skipped       atomic.Pointer[skipped]
}

// skipped is what a lane passed over while it had an older release's filters. The queue never goes back for it.
type skipped struct {
	subjects []string
	upTo     uint64
}

func newLane(name, durable string, urgent bool, memory int64) *lane {
	l := &lane{name: name, durable: durable, urgent: urgent, decoding: semaphore.NewWeighted(decoders), memory: newShare(memory), comebacks: newComebacks()}
	l.trouble.Store(new(errors.New("still starting")))
	return l
}

// origin tells one message in the queue from another, even if the stream is made again and reuses its sequences.
type origin struct {
	Seq    uint64 `json:"seq"`
	Stored int64  `json:"stored"` // Unix nanoseconds
}

// delivery is a command as the queue gave it.
type delivery struct {
	origin
	op   events.Op
	body []byte
	// count is 1 for the first delivery.
	count uint64
	// retryAfter is how long it stays in the queue if it cannot be handled now.
	retryAfter time.Duration
	// msg is the latest delivery of it to this consumer, or nil if it was read rather than delivered.
	msg jetstream.Msg
}

// pull takes one lane's commands, starting afresh after any trouble.
func (r *Runner) pull(ctx context.Context, life lifetimes, l *lane) {
	for backoff := wait.Loop.Backoff(); ; {
		err := r.pullOnce(ctx, life, l)
		if was := l.trouble.Swap(&err); was == nil || (*was).Error() != err.Error() {
			backoff.Reset()
		}
		if !backoff.Failed(ctx, "take commands from "+l.durable, err) {
			return
		}
	}
}

func (r *Runner) pullOnce(ctx context.Context, life lifetimes, l *lane) error {
	// No limit on deliveries or on unacknowledged messages: past either, a command would sit there with no result.
	cfg := jetstream.ConsumerConfig{Durable: l.durable, AckPolicy: jetstream.AckExplicitPolicy, AckWait: r.AckWait, MaxDeliver: -1, MaxAckPending: -1}
	for _, c := range events.Commands() {
		if opTable[c.Op()].urgent == l.urgent {
			cfg.FilterSubjects = append(cfg.FilterSubjects, events.CommandSubject(c.Op()))
		}
	}
	reconnects := r.JetStream.Conn().Stats().Reconnects
	consumer, err := r.attach(ctx, l, cfg)
	if err != nil {
		return streams.ExplainAttach(ctx, r.JetStream, err)
	}
	messages, err := consumer.Messages(streams.PullMessages(consumer, pullBatch), jetstream.PullExpiry(4*time.Second))
	if err != nil {
		return err
	}
	l.trouble.Store(nil)

	pulling, stop := context.WithCancelCause(ctx)
	var watcher sync.WaitGroup
	defer watcher.Wait()
	defer stop(nil)
	watcher.Go(func() { stop(r.watchLane(pulling, l, consumer, reconnects)) })
	defer giveBack(messages)
	for {
		msg, err := messages.Next(jetstream.NextContext(pulling))
		if err == nil {
			err = r.take(pulling, life, l, msg)
		}
		if err != nil {
			return errors.Join(context.Cause(pulling), err)
		}
	}
}

// attach makes a lane's durable consumer, or gives it our filters and notes what it has skipped for want of them.
func (r *Runner) attach(ctx context.Context, l *lane, cfg jetstream.ConsumerConfig) (jetstream.Consumer, error) {
	before, err := r.JetStream.Consumer(ctx, events.StreamCommands, l.durable)
	if err != nil && !errors.Is(err, jetstream.ErrConsumerNotFound) {
		return nil, err
	}
	consumer, err := r.JetStream.CreateOrUpdateConsumer(ctx, events.StreamCommands, cfg)
	if err != nil || before == nil {
		return consumer, err
	}
	if subjects := filteredOut(cfg.FilterSubjects, before.CachedInfo()); len(subjects) > 0 {
		l.skipped.Store(&skipped{subjects: subjects, upTo: consumer.CachedInfo().Delivered.Stream})
	}
	return consumer, nil
}

// filteredOut gives those of the subjects that a durable consumer does not take.
func filteredOut(subjects []string, durable *jetstream.ConsumerInfo) []string {
	return slices.DeleteFunc(slices.Clone(subjects), func(s string) bool { return slices.Contains(durable.Config.FilterSubjects, s) })
}

// giveBack ends a pull, and returns what it had fetched so that nobody waits out ACK_WAIT for it.
func giveBack(messages jetstream.MessagesContext) {
	messages.Drain()
	defer messages.Stop()
	for {
		msg, err := messages.Next(jetstream.NextMaxWait(100 * time.Millisecond))
		if err != nil || msg.Nak() != nil {
			return
		}
	}
}

// watchLane measures the lane's backlog, and returns once its pull can no longer be trusted.
func (r *Runner) watchLane(ctx context.Context, l *lane, consumer jetstream.Consumer, reconnects uint64) error {
	var created time.Time
	ours := consumer.CachedInfo().Config.FilterSubjects
	for wait.For(ctx, time.Second) {
		if err := streams.Connected(r.JetStream.Conn()); err != nil {
			return err
		}
		info, err := consumer.Info(ctx)
		switch {
		case err != nil:
			return err
		case r.JetStream.Conn().Stats().Reconnects != reconnects:
			return errors.New("the connection to NATS broke")
		case !created.IsZero() && !info.Created.Equal(created):
			return errors.New("the durable consumer was made again")
		case len(filteredOut(ours, info)) > 0:
			return errors.New("its filters were narrowed, as a consumer of an older release does")
		}
		created = info.Created
		r.metrics.queued.WithLabelValues(l.name).Set(float64(info.NumPending))
		r.metrics.queueAge.WithLabelValues(l.name).Set(r.oldestWaiting(ctx, info).Seconds())
	}
	return nil
}

func (r *Runner) oldestWaiting(ctx context.Context, info *jetstream.ConsumerInfo) (age time.Duration) {
	if info.NumPending == 0 {
		return 0
	}
	for _, subject := range info.Config.FilterSubjects {
		if msg, _ := r.queue.Next(ctx, subject, info.Delivered.Stream); msg != nil {
			age = max(age, r.Clock.Since(msg.Time))
		}
	}
	return age
}

// take starts a handler for a message. One whose user has no memory left goes back to the queue, where it holds up nobody.
func (r *Runner) take(ctx context.Context, life lifetimes, l *lane, msg jetstream.Msg) error {
	meta, err := msg.Metadata()
	if err != nil {
		return err
	}
	d := &delivery{
		origin: origin{meta.Sequence.Stream, meta.Timestamp.UnixNano()}, op: opOf(msg.Subject()),
		body: msg.Data(), count: meta.NumDelivered, msg: msg,
		retryAfter: wait.Task.UpTo(longestWait).Delay(int(meta.NumDelivered) - 1),
	}
	if !r.pickUp(d) {
		return nil
	}
	if err := l.decoding.Acquire(ctx, 1); err != nil {
		r.ackOrNak(life.finishing, d, err)
		return err
	}
	r.handlers.Go(func() {
		h, invalid := r.newHandler(life, d)
		memory := l.memory.grant(h.from.UserID)
		defer memory.release()
		admitted := memory.try(commandWeight + bodyCopies*int64(len(d.body)) + h.row.memory)
		l.decoding.Release(1)
		err := errNoRoom
		if admitted {
			err = h.handle(invalid)
		} else {
			r.metrics.limited.WithLabelValues(limitMemory).Inc()
		}
		if errors.Is(err, errNoRoom) {
			d.retryAfter = l.comebacks.delay(h.from.UserID, len(d.body), d.retryAfter, time.Now())
		}
		r.ackOrNak(life.finishing, d, err)
	})
	return nil
}

func opOf(subject string) events.Op {
	return events.Op(strings.TrimPrefix(subject, events.CommandPrefix))
}

// pickUp reports false if the message is already in hand, as after a stall that outlasted ACK_WAIT.
func (r *Runner) pickUp(d *delivery) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	if held := r.inHand[d.origin]; held != nil {
		held.msg = cmp.Or(d.msg, held.msg)
		return false
	}
	r.inHand[d.origin] = d
	return true
}

// What a handler can return besides nil, which means that the command needs nothing more.
var (
	// errSuperseded: a later delivery has the command, and answering it is that one's business.
	errSuperseded = errors.New("taken over by another consumer")
	// errNoRoom: this consumer cannot hold the command now, and it cannot be refused or need not be.
	errNoRoom = errors.New("no room")
)

// ackOrNak decides a message's fate from its handler's error.
func (r *Runner) ackOrNak(ctx context.Context, d *delivery, handleErr error) {
	r.mu.Lock()
	delete(r.inHand, d.origin)
	msg := d.msg
	r.mu.Unlock()

	var err error
	switch {
	case msg == nil && handleErr == nil:
		err = r.remove(ctx, d.Seq)
	case msg == nil, errors.Is(handleErr, errSuperseded):
	case handleErr == nil:
		err = msg.Ack()
	case errors.Is(handleErr, context.Canceled):
		err = msg.Nak()
	default:
		if !errors.Is(handleErr, errNoRoom) {
			r.Log.Error("could not handle a command; it stays in the queue", "op", d.op, "stream_seq", d.Seq, "error", handleErr)
		}
		err = msg.NakWithDelay(d.retryAfter)
	}
	if err != nil {
		r.Log.Debug("could not answer the queue; the command will be delivered again", "stream_seq", d.Seq, "error", err)
	}
}

// keepInHand tells the queue that we are still working on every message in hand.
func (r *Runner) keepInHand(ctx context.Context) {
	var held []jetstream.Msg
	for wait.For(ctx, r.AckWait/4) {
		r.mu.Lock()
		for _, d := range r.inHand {
			if d.msg != nil {
				held = append(held, d.msg)
			}
		}
		r.mu.Unlock()
		for _, msg := range held {
			_ = msg.InProgress() // if it is lost, the command is taken over, which is safe
		}
		clear(held)
		held = held[:0]
	}
}
