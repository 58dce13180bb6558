// Package consumer puts the consumer together from its settings, for its own binary and for `sandmeter up`.
package consumer

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"net/http"
	"sync"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/sandmeter/sandmeter/internal/clock"
	"github.com/sandmeter/sandmeter/internal/consumer/commands"
	"github.com/sandmeter/sandmeter/internal/consumer/reconcile"
	"github.com/sandmeter/sandmeter/internal/consumer/rollout"
	"github.com/sandmeter/sandmeter/internal/consumer/sandboxes"
	"github.com/sandmeter/sandmeter/internal/consumer/sessions"
	"github.com/sandmeter/sandmeter/internal/consumer/state"
	"github.com/sandmeter/sandmeter/internal/consumer/store"
	"github.com/sandmeter/sandmeter/internal/consumer/workspace"
	"github.com/sandmeter/sandmeter/internal/meter"
	"github.com/sandmeter/sandmeter/internal/ops"
	"github.com/sandmeter/sandmeter/internal/providers"
	"github.com/sandmeter/sandmeter/internal/streams"
	"github.com/sandmeter/sandmeter/internal/wait"
)

// Run handles commands and meters sandboxes until ctx ends, and then returns
// nil. It waits out any outage of NATS or a provider, and fails only on a bad setting.
func Run(ctx context.Context, cfg Config, log *slog.Logger) error {
	ctx = wait.WithLog(ctx, log)
	transport := NewTransport()
	defer transport.CloseIdleConnections()
	policy, policyErr := cfg.Policy()
	now := clock.New(cfg.MachineTime)
	backends, backendErr := cfg.Backends(clock.Transport{Next: transport, Clock: now})
	rules, rulesErr := cfg.Placement()
	flags, rolloutErr := rollout.New(cfg.Rollout, log)
	if rolloutErr == nil {
		defer flags.Close()
	}
	if err := errors.Join(policyErr, backendErr, rulesErr, rolloutErr); err != nil {
		return err
	}
	if warning := rules.Warning(); warning != "" {
		log.Warn(warning)
	}
	policy.Traits = map[string]providers.Traits{}
	for _, b := range backends {
		policy.Traits[b.Name()] = b.Traits()
	}
	nc, err := streams.Connect(cfg.NATS, streams.RoleConsumer, log, nats.RetryOnFailedConnect(true))
	if err != nil {
		return err
	}
	defer nc.Close()
	js, err := jetstream.New(nc)
	if err != nil {
		return err
	}

	reg := ops.NewRegistry()
	stored := store.New(js, &policy, func() state.Time { return meter.At(now.Now()) })
	pools := sandboxes.New(sandboxes.Options{
		Backends: backends, Records: stored.Records, Policy: &policy, Deployment: cfg.Deployment, Log: log, Metrics: reg,
	})
	checkpoints, err := cfg.Workspaces.Open(js, cfg.NATS.Replicas)
	if err != nil {
		return err
	}
	workspaces := workspace.New(workspace.Options{
		Store: checkpoints, MaxBytes: int64(cfg.Workspaces.MaxBytes), Records: stored.Records, Pools: pools, Log: log, Metrics: reg,
	})
	defer workspaces.Close()
	var upkeep *streamKeeper
	var runner *commands.Runner
	serving := func() error { return errors.Join(streams.Connected(nc), upkeep.ready(), runner.Ready()) }
	reconciler := reconcile.New(reconcile.Options{
		JetStream: js, Store: stored, Pools: pools, Workspaces: workspaces, Policy: &policy, Serving: serving, Log: log, Metrics: reg,
	})
	service := sessions.New(sessions.Options{
		Store: stored, Pools: pools, Workspaces: workspaces, Rules: rules, Rollout: flags, Policy: &policy, UsageBackedUp: reconciler.UsageBackedUp, Log: log, Metrics: reg,
	})
	runner = commands.New(commands.Options{
		JetStream: js, Sessions: service, Providers: cfg.Known(), AckWait: cfg.AckWait, AcquireTimeout: cfg.AcquireTimeout, MaxRunning: cfg.MaxRunning,
		CommandStore: cfg.CommandStore, Replicas: cfg.NATS.Replicas, Clock: now, Log: log, Metrics: reg,
	})
	timekeeper := newTimekeeper(now, streams.ServerTime(js), pools, log, reg)
	upkeep = newStreamKeeper(js, cfg, runner.Full, log, reg)

	standby := newStandby(stored.Presence, log, reg)

	// Metering and the endpoints outlast the command loop, which still needs them while it hands over.
	background, stop := context.WithCancel(context.WithoutCancel(ctx))
	var wg sync.WaitGroup
	defer wg.Wait()
	defer stop()
	if cfg.HTTPAddr != "" {
		ln, err := ops.Listen(ctx, cfg.HTTPAddr)
		if err != nil {
			return err
		}
		handler := ops.Handler(reg, func(context.Context) error {
			if err := streams.Connected(nc); err != nil {
				return err
			}
			return standby.ready(errors.Join(upkeep.ready(), reconciler.Ready(), runner.Ready()))
		})
		wg.Go(func() {
			if err := ops.Serve(background, ln, handler); err != nil {
				log.Error("the health endpoints stopped", "error", err)
			}
		})
	}
	log.Info("consumer starting", "nats", cfg.NATS.Hosts(), "providers", cfg.Providers(), "http_addr", cfg.HTTPAddr)
	if !standby.await(ctx) {
		return nil
	}
	wg.Go(func() { standby.watch(background) })
	wg.Go(func() { upkeep.run(background) })
	select {
	case <-upkeep.exist:
	case <-ctx.Done():
		return nil
	}
	if !timekeeper.start(ctx) {
		return nil
	}
	wg.Go(func() { timekeeper.run(background) })
	wg.Go(func() { reconciler.Run(background) })
	runner.Run(ctx)
	_ = nc.FlushTimeout(time.Second) // what is not handed over now is taken over after ACK_WAIT
	log.Info("consumer stopped")
	return nil
}

// NewTransport gives the transport for calls to providers. It has no overall timeout, since a stream may stay open for a day.
func NewTransport() *http.Transport {
	return &http.Transport{
		Proxy:               http.ProxyFromEnvironment,
		DialContext:         (&net.Dialer{Timeout: 10 * time.Second, KeepAlive: 30 * time.Second}).DialContext,
		TLSHandshakeTimeout: 10 * time.Second,
		ForceAttemptHTTP2:   true,
		HTTP2:               &http.HTTP2Config{SendPingTimeout: 15 * time.Second},
		MaxIdleConnsPerHost: 128,
		// Shorter than servers' usual limits: an exec sent on a connection that is being closed has an unclear fate.
		IdleConnTimeout: 20 * time.Second,
	}
}
