package settle

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"
	"golang.org/x/sync/errgroup"

	"github.com/sandmeter/sandmeter/internal/ledger"
	"github.com/sandmeter/sandmeter/internal/ops"
	"github.com/sandmeter/sandmeter/internal/streams"
	"github.com/sandmeter/sandmeter/internal/wait"
)

// takeOverAfter is how long a settler that stands by lets the ledger stay still.
// A working settler moves it every idleEvery. One that is clearing a backlog may
// take longer, and the other then waits for the lock, loses, and stands by again.
const takeOverAfter = 3 * time.Second

// Run settles until ctx ends, and then returns nil. It waits out any outage of
// NATS or Postgres, and fails only on a bad setting or on [ledger.ErrUnusable].
func Run(ctx context.Context, cfg Config, log *slog.Logger) error {
	conn, err := Connect(ctx, cfg, streams.RoleSettler, log, nats.RetryOnFailedConnect(true))
	if err != nil {
		return err
	}
	defer conn.Close()
	s := &settler{Conn: conn, usage: conn.newKeeper(), retry: wait.Loop.Backoff()}

	group, ctx := errgroup.WithContext(wait.WithLog(ctx, log))
	if cfg.HTTPAddr != "" {
		ln, err := ops.Listen(ctx, cfg.HTTPAddr)
		if err != nil {
			return err
		}
		reg := ops.NewRegistry()
		reg.MustRegister(conn.counts.events, conn.counts.rewinds, conn.counts.failures, &gauges{conn: conn, started: time.Now()})
		log.Info("serving health and metrics", "addr", ln.Addr().String())
		group.Go(func() error { return ops.Serve(ctx, ln, ops.Handler(reg, s.ready)) })
	}
	group.Go(func() error { return s.run(ctx) })
	return group.Wait()
}

// settler starts pass after pass.
type settler struct {
	*Conn
	usage *streams.Keeper
	// fault is why the last pass failed, until one works.
	fault atomic.Pointer[string]
	retry *wait.Backoff
}

func (s *settler) run(ctx context.Context) error {
	for {
		began := time.Now()
		err := s.settle(ctx)
		if errors.Is(err, ledger.ErrMoved) {
			s.working()
			// Losing once may be to a replay or a restore. Losing again at once is to a rival.
			if time.Since(began) > takeOverAfter {
				continue
			}
			err = s.standBy(ctx)
		}
		switch {
		case ctx.Err() != nil:
			return nil //nolint:nilerr // whatever failed, it was told to stop
		case errors.Is(err, ledger.ErrUnusable):
			return err
		case err != nil:
			s.failing(err)
			s.retry.Wait(ctx) // the next round sees that ctx has ended
		}
	}
}

// settle runs one pass, and returns why it ended.
func (s *settler) settle(ctx context.Context) error {
	if err := s.prepare(ctx, s.usage); err != nil {
		return err
	}
	setup, cancel := context.WithTimeout(ctx, txTimeout)
	defer cancel()
	pass, err := s.openPass(setup)
	if err != nil {
		return err
	}
	defer pass.feed.close(ctx)
	s.log.Debug("reading the usage stream", "after_seq", pass.committed.Seq)
	for {
		if err := pass.step(ctx); err != nil {
			return err
		}
		s.working()
	}
}

// standBy waits while another settler keeps the ledger moving, since racing it would only double the reading.
func (s *settler) standBy(ctx context.Context) error {
	s.log.Info("another settler is at work; standing by")
	var last ledger.Status
	for moved := time.Now(); time.Since(moved) < takeOverAfter; {
		request, cancel := context.WithTimeout(ctx, txTimeout)
		status, err := s.Ledger.Status(request)
		cancel()
		if err != nil {
			return err
		}
		if status.Position != last.Position || !status.SettledThrough.Equal(last.SettledThrough) {
			last, moved = status, time.Now()
		}
		if !wait.For(ctx, 250*time.Millisecond) {
			return ctx.Err()
		}
	}
	s.log.Info("no other settler is at work; taking over")
	return nil
}

func (s *settler) failing(err error) {
	s.counts.failures.Inc()
	reason := ledger.WithRemedy(err).Error()
	if before := s.fault.Swap(&reason); before == nil || *before != reason {
		s.log.Warn("cannot settle; trying again", "error", reason)
	}
}

func (s *settler) working() {
	if s.fault.Swap(nil) != nil {
		s.retry.Reset()
		s.log.Info("settling")
	}
}

// ready gives every reason why the settler cannot work.
func (s *settler) ready(ctx context.Context) error {
	var group errgroup.Group
	group.Go(func() error { return s.Ledger.Ready(ctx) })
	_, stream := usageStream(ctx, s.js)
	database := group.Wait()
	// That the schema is missing says nothing of why the settler has not made it.
	if fault := s.fault.Load(); fault != nil && (errors.Is(database, ledger.ErrNotMigrated) || (database == nil && stream == nil)) {
		return errors.Join(stream, fmt.Errorf("cannot settle: %s", *fault))
	}
	return errors.Join(stream, ledger.WithRemedy(database))
}
