// Package commands takes commands from the queue, and gives each one result.
//
// A command's message stays in the queue until its result is stored, so any
// consumer may get it again at any point. Its entry in the journal makes that safe:
//   - Only the handler that moves the entry to [starting] sends the start. Cancel
//     and expiry compete for the same change. Every other handler only follows.
//   - A new attempt is made only after the last one is proven never to run.
//   - The result is fixed in the entry once, and only those bytes are published.
package commands

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/sync/semaphore"

	"github.com/sandmeter/sandmeter/internal/consumer/sessions"
	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/streams"
)

const (
	// grace is how long, at shutdown, a command that cannot be handed over gets to finish.
	grace = 3 * time.Second
	// spareSlots is how many commands beyond MAX_RUNNING can be in hand, being refused or answered.
	spareSlots = 512
	// urgentSlots is how many cancels, releases and terminates run at once.
	urgentSlots = 1024
	// fileMemory bounds the file contents in hand.
	fileMemory = 16 << 20
)

// Options is what a Runner is made of.
type Options struct {
	JetStream jetstream.JetStream
	Sessions  *sessions.Service
	// AckWait is how long a silent consumer keeps a command.
	AckWait time.Duration
	// AcquireTimeout is how long a command that may have started is sought before its outcome is called unknown.
	AcquireTimeout time.Duration
	MaxRunning     int
	Log            *slog.Logger
	Metrics        prometheus.Registerer
}

// Runner is one consumer's command loop.
type Runner struct {
	Options
	journal                      *streams.Bucket
	queue, results, output, dead *streams.Stream
	metrics                      *metrics

	lanes []*lane
	// running counts the commands that MAX_RUNNING limits.
	running atomic.Int64
	// uploads and downloads bound the file contents in hand. Downloads are kept apart by provider.
	uploads   *semaphore.Weighted
	downloads map[string]*semaphore.Weighted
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
		uploads:   semaphore.NewWeighted(fileMemory),
		downloads: map[string]*semaphore.Weighted{events.MIOSA: semaphore.NewWeighted(fileMemory), events.E2B: semaphore.NewWeighted(fileMemory)},
		inHand:    map[origin]*delivery{},
		lanes:     []*lane{newLane("work", false, o.MaxRunning+spareSlots), newLane("urgent", true, urgentSlots)},
	}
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
	loops.Go(func() { r.refuseUnknownOps(ctx) })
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
	return errors.Join(errs...)
}
