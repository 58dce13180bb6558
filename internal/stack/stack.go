// Package stack runs all of Sandmeter in one process, on loopback: NATS,
// Postgres, the consumer, the settler, the finance page and, where no provider
// has a key, the stand-ins.
//
// Invariants:
//   - A stack has stand-ins or real providers, never both, and each kind has data of its own.
//   - Whether a stack runs is told by file locks, so a crash leaves nothing stale.
//   - A stack pauses its idle sandboxes before it stops, and names those left running.
package stack

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/sandmeter/sandmeter/internal/consumer"
	"github.com/sandmeter/sandmeter/internal/consumer/workspace"
	"github.com/sandmeter/sandmeter/internal/ops"
	"github.com/sandmeter/sandmeter/internal/stack/embedded/natsd"
	"github.com/sandmeter/sandmeter/internal/stack/embedded/reserve"
	"github.com/sandmeter/sandmeter/internal/stack/standin/miosa"
	"github.com/sandmeter/sandmeter/internal/streams"
)

// Config describes a stack.
type Config struct {
	Home Home
	// Consumer's NATS settings are ignored. An empty Deployment or HTTPAddr is
	// generated, and an empty WORKSPACE_STORE is nats. Without a provider's key, the stack runs on stand-ins.
	Consumer consumer.Config
	Ports    Ports
	WebToken string
	Log      ops.LogConfig
	// Echo, if set, gets the log as well as the stack's own file does.
	Echo io.Writer `json:"-"`
}

func (c Config) onStandIns() bool { return len(c.Consumer.Providers()) == 0 }

// AlreadyRunningError means that the data is in use.
type AlreadyRunningError struct{ *Running }

func (e AlreadyRunningError) Error() string {
	if e.DatabaseURL == "" {
		return fmt.Sprintf("a `sandmeter run` or `shell` is using %s; try again when it has ended, or set SANDMETER_HOME to another folder", e.Dir)
	}
	return fmt.Sprintf("`sandmeter up` is already running as process %d, with its finance page at %s; use that one, or set SANDMETER_HOME to another folder",
		e.PID, e.FinanceURL)
}

// Stack is a started stack. Its owner must call Stop.
type Stack struct {
	Running
	// MIOSA is nil on real providers.
	MIOSA *miosa.Server
	Log   *slog.Logger

	cfg      Config
	consumer consumer.Config
	identity *identity
	js       jetstream.JetStream
	failed   chan error
	// closers run last first.
	closers                []func() error
	stopConsumer, withdraw func()
}

// Start starts a whole stack, and returns once it takes commands. ctx bounds only the start.
func Start(ctx context.Context, cfg Config) (*Stack, error) {
	leave, err := cfg.Home.enter(ctx)
	if err != nil {
		return nil, err
	}
	defer leave()
	other, err := cfg.Home.Up()
	if other == nil && err == nil {
		other, err = runningIn(cfg.Home.folder(cfg.onStandIns()))
	}
	if err != nil {
		return nil, err
	}
	if other != nil {
		return nil, AlreadyRunningError{other}
	}
	return start(ctx, cfg, true)
}

func start(ctx context.Context, cfg Config, withLedger bool) (*Stack, error) {
	s := &Stack{cfg: cfg, consumer: cfg.Consumer, failed: make(chan error, 1)}
	s.PID, s.Dir = os.Getpid(), cfg.Home.folder(cfg.onStandIns())
	steps := []func(context.Context) error{s.openData, s.configure, s.startNATS}
	if withLedger {
		steps = append(steps, s.startPostgres, s.startSettler, s.startFinancePage, s.placeEndpoints)
	}
	for _, step := range append(steps, s.launch) {
		if err := step(ctx); err != nil {
			return nil, errors.Join(err, s.close())
		}
	}
	return s, nil
}

// LogFile is where the stack logs.
func (r *Running) LogFile() string { return filepath.Join(r.Dir, "sandmeter.log") }

// Failed delivers the error of a part that has stopped by itself.
func (s *Stack) Failed() <-chan error { return s.failed }

func (s *Stack) openData(context.Context) error {
	claimed, err := reserve.Dir(s.Dir)
	if err != nil {
		return err
	}
	s.onClose(claimed.Close)
	const longLog = 8 << 20
	if info, err := os.Stat(s.LogFile()); err == nil && info.Size() > longLog {
		_ = os.Rename(s.LogFile(), s.LogFile()+".1") // a long log is no reason not to start
	}
	file, err := os.OpenFile(s.LogFile(), os.O_CREATE|os.O_WRONLY|os.O_APPEND, 0o600)
	if err != nil {
		return err
	}
	s.onClose(file.Close)
	s.Log = s.cfg.Log.Logger(io.MultiWriter(file, cmp.Or(s.cfg.Echo, io.Discard)))
	s.identity, err = loadIdentity(s.Dir)
	return err
}

// configure completes the consumer's settings, and refuses bad ones before anything slow is started.
func (s *Stack) configure(context.Context) error {
	if s.cfg.onStandIns() {
		if err := s.startStandIns(); err != nil {
			return fmt.Errorf("start the stand-ins: %w", err)
		}
	}
	s.consumer.Deployment = cmp.Or(s.consumer.Deployment, s.identity.Deployment)
	s.consumer.Workspaces.Store = cmp.Or(s.consumer.Workspaces.Store, workspace.StoreNATS)
	s.WorkspaceStore = s.consumer.Workspaces.Store
	s.Providers, s.Deployment = s.consumer.Providers(), s.consumer.Deployment
	return Check(s.consumer)
}

// port gives the port that was asked for, or else one that it remembers in last.
func (s *Stack) port(asked int, last *int) (int, error) {
	if asked != 0 {
		port, _, err := reserve.Port(asked)
		return port, err
	}
	port, release, err := reserve.PortAgain(*last)
	if err == nil {
		*last = port
		s.onClose(func() error { release(); return nil })
	}
	return port, err
}

func (s *Stack) startNATS(ctx context.Context) error {
	port, err := s.port(s.cfg.Ports.NATS, &s.identity.Ports.NATS)
	if err != nil {
		return err
	}
	server, err := natsd.Start(natsd.Config{StoreDir: filepath.Join(s.Dir, "nats"), Port: port, Token: s.identity.Token, Log: s.Log})
	if err != nil {
		return err
	}
	s.onClose(func() error { server.Close(); return nil })
	s.NATSURL = server.URL()
	s.consumer.NATS = s.NATS()
	nc, err := streams.Connect(s.NATS(), streams.RoleConsumer, s.Log)
	if err != nil {
		return err
	}
	s.onClose(func() error { nc.Close(); return nil })
	if s.js, err = jetstream.New(nc); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	return streams.Ensure(ctx, s.js, 1, streams.All()...)
}

// placeEndpoints finds the consumer's /readyz and /metrics an address.
func (s *Stack) placeEndpoints(ctx context.Context) error {
	if s.consumer.HTTPAddr == "" {
		port, err := s.port(0, &s.identity.Ports.Metrics)
		if err != nil {
			return err
		}
		s.consumer.HTTPAddr = reserve.Addr(port)
	} else {
		// Tried now, so that a bad address stops the start rather than a stack that has said it is up.
		ln, err := ops.Listen(ctx, s.consumer.HTTPAddr)
		if err != nil {
			return err
		}
		addr, err := netip.ParseAddrPort(ln.Addr().String())
		if err = errors.Join(err, ln.Close()); err != nil {
			return err
		}
		if !addr.Addr().IsLoopback() {
			return fmt.Errorf("`sandmeter up` listens on loopback only, and HTTP_ADDR is %s; use 127.0.0.1:%d", s.consumer.HTTPAddr, addr.Port())
		}
		s.consumer.HTTPAddr = addr.String()
	}
	s.MetricsURL = "http://" + s.consumer.HTTPAddr + "/metrics"
	return nil
}

func (s *Stack) launch(context.Context) (err error) {
	// Saved before the first sandbox can be made under its deployment's name.
	if err := s.identity.save(s.Dir); err != nil {
		return err
	}
	s.startConsumer()
	s.withdraw, err = announce(&s.Running)
	return err
}

func (s *Stack) startConsumer() {
	cfg := s.consumer
	s.stopConsumer = s.serve("consumer", func(ctx context.Context) error { return consumer.Run(ctx, cfg, s.Log) })
}

// serve runs a part until stop is called or the stack closes.
func (s *Stack) serve(name string, run func(context.Context) error) (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan struct{})
	go func() {
		defer close(done)
		if err := run(ctx); err != nil {
			select {
			case s.failed <- fmt.Errorf("the %s stopped: %w", name, err):
			default:
			}
		}
	}()
	stop = func() { cancel(); <-done }
	s.onClose(func() error { stop(); return nil })
	return stop
}

func (s *Stack) onClose(closer func() error) { s.closers = append(s.closers, closer) }

func (s *Stack) close() (err error) {
	for _, closer := range slices.Backward(s.closers) {
		err = errors.Join(err, closer())
	}
	s.closers = nil
	return err
}

// Stop pauses the idle sandboxes, ends every part, and gives the real sandboxes that still run.
func (s *Stack) Stop(ctx context.Context) ([]LeftRunning, error) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 2*windDownLimit)
	defer cancel()
	// Without its turn it stops all the same; one that starts meanwhile is told that the data is in use.
	if leave, err := s.cfg.Home.enter(ctx); err == nil {
		defer leave()
	}
	s.withdraw()
	left, err := s.windDown(ctx)
	return left, errors.Join(err, s.close())
}
