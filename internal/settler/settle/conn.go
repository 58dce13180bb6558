// Package settle moves the usage stream into the ledger, and back.
//
// Invariants:
//   - The stream is read in order from the ledger's own position. NATS keeps no
//     state for a settler, so a ledger that is empty or restored catches up alone.
//   - A position counts only once the stream has shown the very message that it
//     names. Otherwise the stream is read from its start, and repeats are dropped.
//   - After any fault, reading starts afresh from what Postgres has committed.
//   - settled_through never passes a message that is yet to be settled.
package settle

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/ledger"
	"github.com/sandmeter/sandmeter/internal/streams"
)

// requestTimeout bounds one request to NATS.
const requestTimeout = 5 * time.Second

// Config is what the settler and its verbs need.
type Config struct {
	NATS        streams.Config `embed:""`
	DatabaseURL string         `name:"database-url" env:"DATABASE_URL" placeholder:"URL" help:"Postgres database that holds the ledger."`
	// HTTPAddr is used by Run alone, which serves nothing if it is empty.
	HTTPAddr string `name:"http-addr" env:"HTTP_ADDR" default:"127.0.0.1:9465" help:"Where to serve /healthz, /readyz and /metrics while settling."`
}

// Conn is the usage stream and the ledger together.
type Conn struct {
	Ledger *ledger.Ledger

	js       jetstream.JetStream
	replicas int
	log      *slog.Logger
	counts   *counters
}

// Connect fails at once if NATS cannot be reached. Postgres is first reached when it is needed.
func Connect(ctx context.Context, cfg Config, role streams.Role, log *slog.Logger, opts ...nats.Option) (*Conn, error) {
	l, err := ledger.Open(ctx, cfg.DatabaseURL)
	if err != nil {
		return nil, err
	}
	js, err := dial(cfg.NATS, role, log, opts...)
	if err != nil {
		l.Close()
		return nil, err
	}
	return &Conn{Ledger: l, js: js, replicas: cfg.NATS.Replicas, log: log, counts: newCounters()}, nil
}

func dial(cfg streams.Config, role streams.Role, log *slog.Logger, opts ...nats.Option) (jetstream.JetStream, error) {
	nc, err := streams.Connect(cfg, role, log, opts...)
	if err != nil {
		return nil, err
	}
	js, err := jetstream.New(nc, jetstream.WithPublishAsyncTimeout(time.Minute))
	if err != nil {
		nc.Close()
		return nil, fmt.Errorf("use JetStream: %w", err)
	}
	return js, nil
}

// Close closes both connections.
func (c *Conn) Close() {
	c.js.Conn().Close()
	c.Ledger.Close()
}

// prepare migrates the ledger and creates the usage stream, where that is needed.
func (c *Conn) prepare(ctx context.Context, usage *streams.Keeper) error {
	// Both are tried, so that one being down does not keep the other from being set up.
	return errors.Join(c.migrate(ctx), ensureUsage(ctx, c.js, usage))
}

// migrate has no deadline once Postgres has answered, since a migration reads the whole ledger.
func (c *Conn) migrate(ctx context.Context) error {
	request, cancel := context.WithTimeout(ctx, txTimeout)
	defer cancel()
	if err := c.Ledger.Ready(request); !errors.Is(err, ledger.ErrNotMigrated) {
		return err
	}
	slow := time.AfterFunc(requestTimeout, func() { c.log.Info("migrating the ledger, which takes longer the more it holds") })
	defer slow.Stop()
	return c.Ledger.Migrate(ctx)
}

func (c *Conn) newKeeper() *streams.Keeper {
	return streams.NewKeeper(c.js, c.replicas, streams.Usage())
}

func ensureUsage(ctx context.Context, js jetstream.JetStream, usage *streams.Keeper) error {
	if err := streams.Connected(js.Conn()); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	return usage.Ensure(ctx)
}

// usageStream finds the stream. Its CachedInfo is as of now.
func usageStream(ctx context.Context, js jetstream.JetStream) (jetstream.Stream, error) {
	if err := streams.Connected(js.Conn()); err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	stream, err := js.Stream(ctx, events.StreamUsage)
	if err != nil {
		return nil, fmt.Errorf("look up stream %s: %w", events.StreamUsage, err)
	}
	return stream, nil
}

func streamState(ctx context.Context, js jetstream.JetStream) (jetstream.StreamState, error) {
	stream, err := usageStream(ctx, js)
	if err != nil {
		return jetstream.StreamState{}, err
	}
	return stream.CachedInfo().State, nil
}
