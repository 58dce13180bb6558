package consumer

import (
	"context"
	"errors"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/sandmeter/sandmeter/internal/streams"
	"github.com/sandmeter/sandmeter/internal/wait"
)

// storeCheckInterval is how often a consumer writes to NATS just to see whether it can.
const storeCheckInterval = 5 * time.Second

// streamKeeper creates the streams, and again if one is deleted. It also notices when NATS is full.
type streamKeeper struct {
	js       jetstream.JetStream
	keeper   *streams.Keeper
	replicas int
	log      *slog.Logger
	// exist is closed once they have all existed.
	exist   chan struct{}
	trouble atomic.Pointer[error]
	// storeWorked is when the store last took a write.
	storeWorked time.Time
}

// newStreamKeeper takes, as full, what else has found no room in NATS.
func newStreamKeeper(js jetstream.JetStream, cfg Config, full func() error, log *slog.Logger, reg prometheus.Registerer) *streamKeeper {
	k := &streamKeeper{
		js: js, keeper: streams.NewKeeper(js, cfg.NATS.Replicas, streams.All()...).Within(cfg.CommandStore),
		replicas: cfg.NATS.Replicas, log: log, exist: make(chan struct{}),
	}
	promauto.With(reg).NewGaugeFunc(prometheus.GaugeOpts{
		Name: "sandmeter_store_full", Help: "1 while NATS, one of our streams or COMMAND_STORE_BYTES has no room.",
	}, func() float64 {
		if errors.Is(k.ready(), streams.ErrFull) || full() != nil {
			return 1
		}
		return 0
	})
	return k
}

func (k *streamKeeper) ready() error {
	if err := k.trouble.Load(); err != nil {
		return *err
	}
	return errors.New("the streams are not set up yet")
}

func (k *streamKeeper) run(ctx context.Context) {
	exist := sync.OnceFunc(func() { close(k.exist) })
	backoff := wait.Loop.Backoff()
	for delay := time.Duration(0); wait.For(ctx, delay); {
		err := k.check(ctx)
		if delay = backoff.Next(); err == nil || errors.Is(err, streams.ErrFull) {
			exist()
			backoff.Reset()
			delay = time.Second
		}
		was := k.trouble.Swap(&err)
		if err != nil && ctx.Err() == nil && (was == nil || *was == nil || (*was).Error() != err.Error()) {
			k.log.Warn("NATS is not ready for work", "error", err)
		}
	}
}

func (k *streamKeeper) check(ctx context.Context) error {
	if err := streams.Connected(k.js.Conn()); err != nil {
		return err
	}
	if err := k.keeper.Check(ctx); err != nil || time.Since(k.storeWorked) < storeCheckInterval {
		return err
	}
	if err := streams.CheckStore(ctx, k.js, k.replicas); err != nil {
		return err
	}
	k.storeWorked = time.Now()
	return nil
}
