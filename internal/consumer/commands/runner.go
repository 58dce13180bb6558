// Package commands takes commands from the queue, and gives each one result.
//
// A command's message stays in the queue until its result is stored, so any
// consumer may get it again at any point. Its entry in the journal makes that safe:
//   - Only the handler that moves the entry to [starting] sends the start. Cancel
//     and expiry compete for the same change. Every other handler only follows.
//   - A new attempt is made only after a tombstone in the sandbox. After a provider's refusal the same
//     attempt is sent again, and the sandbox is asked before the command moves or is reported as not run.
//   - The result is fixed in the entry once, and only those bytes are published.
//
// Slots, memory and bytes in NATS are each divided between users by the rule of [fits].
package commands

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/sync/singleflight"

	"github.com/sandmeter/sandmeter/internal/clock"
	"github.com/sandmeter/sandmeter/internal/consumer/sessions"
	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/ops"
	"github.com/sandmeter/sandmeter/internal/streams"
	"github.com/sandmeter/sandmeter/internal/wait"
)

// grace is how long, at shutdown, a command that cannot be handed over gets to finish.
const grace = 3 * time.Second

// Options is what a Runner is made of.
type Options struct {
	// Providers are the names that a command may give.
	Providers []string
	JetStream jetstream.JetStream
	Sessions  *sessions.Service
	// AckWait is how long a silent consumer keeps a command.
	AckWait time.Duration
	// AcquireTimeout is how long a command that may have started is sought before its outcome is called unknown.
	AcquireTimeout time.Duration
	MaxRunning     int
	// CommandStore is COMMAND_STORE_BYTES, and Replicas is NATS_REPLICAS.
	CommandStore ops.Size
	Replicas     int
	Clock        *clock.Clock
	Log          *slog.Logger
	Metrics      prometheus.Registerer
}

// Runner is one consumer's command loop.
type Runner struct {
	Options
	journal                      *streams.Bucket
	queue, results, output, dead *streams.Stream
	metrics                      *metrics

	lanes []*lane
	// running is MAX_RUNNING, and the others are memory.
	running, excerpts, chunks *share
	reads                     *byProvider

	turns       *turns
	resultSpace *resultSpace
	outputSpace *outputSpace
	// space is the latest measurement of the streams, and exhausted says that it left no room for work.
	space      atomic.Pointer[streams.Space]
	exhausted  atomic.Bool
	measureNow chan struct{}

	index   *runningIndex
	cancels singleflight.Group
	// unpublished is why the last result could not be stored, or nil.
	unpublished atomic.Pointer[error]

	mu       sync.Mutex
	inHand   map[origin]*delivery
	handlers sync.WaitGroup
}

// New does no I/O.
func New(o Options) *Runner {
	r := &Runner{
		Options: o, journal: streams.OpenBucket(o.JetStream, streams.BucketJournal),
		queue: streams.Open(o.JetStream, events.StreamCommands), results: streams.Open(o.JetStream, events.StreamResults),
		output: streams.Open(o.JetStream, events.StreamOutput), dead: streams.Open(o.JetStream, events.StreamDead),
		lanes:   []*lane{newLane("work", streams.DurableWork, false, workMemory), newLane("urgent", streams.DurableUrgent, true, urgentMemory)},
		running: newShare(int64(o.MaxRunning)), excerpts: newShare(excerptMemory), chunks: newShare(chunkMemory),
		reads: &byProvider{shares: map[string]*share{}},
		turns: newTurns(), resultSpace: newResultSpace(), measureNow: make(chan struct{}, 1),
		index:  newRunningIndex(streams.OpenBucket(o.JetStream, streams.BucketSessions)),
		inHand: map[origin]*delivery{},
	}
	r.outputSpace = &outputSpace{purge: r.output.Purge, now: o.Clock.Now, users: map[string]*printed{}}
	r.metrics = newMetrics(o.Metrics, r)
	return r
}

// lifetimes are the contexts that handlers run under.
type lifetimes struct {
	// following ends once no more commands are taken: a running exec is then handed over.
	following context.Context
	// finishing ends a little later.
	finishing context.Context
}

// Run handles commands until ctx ends, then hands over what is unfinished.
func (r *Runner) Run(ctx context.Context) {
	if streams.RetryForeverErr(ctx, func() error { return r.measureSpace(ctx) }) != nil {
		return
	}
	finishing, stopFinishing := context.WithCancel(context.WithoutCancel(ctx))
	defer stopFinishing()
	following, stopFollowing := context.WithCancel(finishing)
	defer stopFollowing()
	life := lifetimes{following, finishing}

	var heartbeat, loops sync.WaitGroup
	heartbeat.Go(func() { r.keepInHand(finishing) })
	for _, l := range r.lanes {
		loops.Go(func() { r.pull(ctx, life, l) })
	}
	loops.Go(func() { r.answerUndelivered(ctx) })
	loops.Go(func() { r.watchSpace(ctx) })
	loops.Go(func() {
		for wait.For(ctx, listAfter/4) {
			wait.Loop.Backoff().Log(ctx, "note the running commands", r.index.write(ctx, r.Clock.Now().Add(-listAfter)))
		}
	})
	loops.Wait()

	// The server has to see our pulls end first, or it would hand the commands straight back to us.
	_ = r.JetStream.Conn().FlushTimeout(time.Second)
	stopFollowing()
	deadline := time.AfterFunc(grace, stopFinishing)
	r.handlers.Wait()
	deadline.Stop()
	stopFinishing()
	heartbeat.Wait()
}

// Ready says why commands are not being handled, or gives nil.
func (r *Runner) Ready() error {
	var errs []error
	for _, l := range r.lanes {
		if err := l.trouble.Load(); err != nil {
			errs = append(errs, fmt.Errorf("not taking commands from %s: %w", l.durable, *err))
		}
	}
	if err := r.unpublished.Load(); err != nil {
		errs = append(errs, fmt.Errorf("results cannot be stored: %w", *err))
	}
	return errors.Join(append(errs, r.Full())...)
}

// Full says what there is no room for in NATS, or gives nil.
func (r *Runner) Full() error {
	return cmp.Or(r.journal.Full(), r.results.Full(), r.output.Full(), r.dead.Full(), r.spaceTrouble())
}
