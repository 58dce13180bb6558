package commands_test

import (
	"context"
	"errors"
	"io"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/sandmeter/sandmeter/client"
	"github.com/sandmeter/sandmeter/internal/clock"
	"github.com/sandmeter/sandmeter/internal/consumer/commands"
	"github.com/sandmeter/sandmeter/internal/consumer/state"
	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/guest/wire"
	"github.com/sandmeter/sandmeter/internal/providers"
	"github.com/sandmeter/sandmeter/internal/test/testenv"
	"github.com/sandmeter/sandmeter/internal/test/testenv/inprocess"
)

// contactTimeout is the runner's ACQUIRE_TIMEOUT.
const contactTimeout = 300 * time.Millisecond

// proxy stands between a consumer and its sandboxes. exec gets each guest program, and the way to deliver it.
type proxy struct {
	providers.Provider
	exec func(op string, command providers.Command, deliver func(providers.Command) error) error
}

func (p proxy) Exec(ctx context.Context, id string, command providers.Command) (int, error) {
	return 0, p.exec(command.Env[wire.Prefix+"OP"], command, func(command providers.Command) error {
		_, err := p.Provider.Exec(ctx, id, command)
		return err
	})
}

func unheard(command providers.Command) providers.Command {
	command.Stdout = io.Discard
	return command
}

// newCore gives a core whose clock is behind NATS's by so much.
func newCore(t *testing.T, behind time.Duration) *inprocess.Core {
	t.Parallel()
	c := inprocess.New(t, "none")
	c.Pass(time.Since(c.Now().UTC()) - behind)
	return c
}

func takeCommands(t *testing.T, c *inprocess.Core) (stop func()) {
	runner := commands.New(commands.Options{
		Providers: []string{events.E2B}, JetStream: c.JS, Sessions: c.Sessions, AckWait: c.Policy.AckWait, AcquireTimeout: contactTimeout,
		MaxRunning: 10, CommandStore: 4 << 30, Replicas: 1, Clock: clock.New(func() time.Time { return c.Now().UTC() }),
		Log: testenv.Logger(t), Metrics: prometheus.NewRegistry(),
	})
	ctx, cancel := context.WithCancel(t.Context())
	var running sync.WaitGroup
	running.Go(func() { runner.Run(ctx) })
	stop = func() { cancel(); running.Wait() }
	t.Cleanup(stop)
	return stop
}

func openSession(t *testing.T, c *inprocess.Core) (*client.Session, *events.Sandbox) {
	box := c.Open("ada", "s", events.E2B)
	return client.New(c.NATS.Conn(t)).Session("ada", "s"), box
}

func TestRefusedStartIsNotRetryableOnceTheSandboxHasSpokenOfIt(t *testing.T) {
	t.Parallel()
	for name, answer := range map[string]struct {
		kind   wire.Kind
		fields []string
		want   error
	}{
		"it started, and the stream broke": {kind: wire.Started, fields: []string{"2", "2f"}},
		"its record is gone":               {kind: wire.Lost, fields: []string{"claim"}, want: client.ErrOutcomeUnknown},
	} {
		t.Run(name, func(t *testing.T) {
			c := newCore(t, 0)
			var follows atomic.Int32
			c.Pools[events.E2B].Provider = proxy{Provider: c.E2B, exec: func(op string, command providers.Command, deliver func(providers.Command) error) error {
				switch op {
				case wire.OpStart: // the delay is too long to wait out, so there is no second start
					return errors.Join(deliver(unheard(command)), &providers.Error{Kind: providers.ErrRateLimited, NoEffect: true, RetryAfter: time.Hour})
				case wire.OpFollow:
					if follows.Add(1) > 1 && answer.kind != wire.Lost {
						break
					}
					_, err := io.WriteString(command.Stdout, wire.Frame(command.Env[wire.Prefix+"NONCE"], answer.kind, answer.fields...))
					return errors.Join(err, io.ErrUnexpectedEOF)
				}
				return deliver(command)
			}}
			session, _ := openSession(t, c)
			takeCommands(t, c)
			result, err := session.Exec(t.Context(), client.Command{Line: "true"}, client.Output{})
			if !errors.Is(err, answer.want) {
				t.Fatalf("got %+v and %v, want the error %v", result, err, answer.want)
			}
		})
	}
}

func TestCancelAfterARollbackSaysThatTheCommandHasEnded(t *testing.T) {
	t.Parallel()
	for name, answer := range map[string]struct {
		kind  wire.Kind
		field string
	}{
		"the snapshot has the same epoch": {wire.Killed, string(events.CancelNotStarted)},
		"the snapshot has another":        {wire.Lost, "claim"},
	} {
		t.Run(name, func(t *testing.T) {
			c := newCore(t, 0)
			c.Pools[events.E2B].Provider = proxy{Provider: c.E2B, exec: func(op string, command providers.Command, deliver func(providers.Command) error) error {
				switch op {
				case wire.OpKill:
					_, err := io.WriteString(command.Stdout, wire.Frame(command.Env[wire.Prefix+"NONCE"], answer.kind, answer.field))
					return err
				case wire.OpFollow: // so that its end is not seen
					return io.ErrUnexpectedEOF
				}
				return deliver(command)
			}}
			session, box := openSession(t, c)
			takeCommands(t, c)
			begun, err := session.Background(t.Context(), client.Command{Line: "true"})
			if err != nil {
				t.Fatal(err)
			}
			rollBack := func(_ state.Change, box *state.Sandbox) { box.Rollbacks.Count++ }
			if _, err := c.Store.Records.ChangeSandbox(t.Context(), "ada", state.Ref{Provider: box.Provider, ID: box.ID}, rollBack); err != nil {
				t.Fatal(err)
			}
			if status, err := session.Cancel(t.Context(), begun.ID); status != events.CancelAlreadyEnded {
				t.Fatalf("got %q and %v", status, err)
			}
		})
	}
}

func TestCommandWhoseSandboxWasPausedWhileNATSWasAwayHasItsOutcome(t *testing.T) {
	c := newCore(t, 0)
	started, streamBreaks := make(chan struct{}), make(chan struct{})
	c.Pools[events.E2B].Provider = proxy{Provider: c.E2B, exec: func(op string, command providers.Command, deliver func(providers.Command) error) error {
		if op != wire.OpStart {
			return deliver(command)
		}
		err := deliver(unheard(command))
		close(started)
		<-streamBreaks
		return errors.Join(err, io.ErrUnexpectedEOF)
	}}
	session, box := openSession(t, c)
	takeCommands(t, c)
	var result *client.Result
	var err error
	var caller sync.WaitGroup
	caller.Go(func() { result, err = session.Exec(t.Context(), client.Command{Line: "true"}, client.Output{}) })

	<-started
	c.NATS.Stop()
	c.E2B.SetState(box.ID, providers.Paused) // nobody could renew its deadline
	close(streamBreaks)
	time.Sleep(2 * contactTimeout) // the length of the outage
	c.NATS.Start()

	caller.Wait()
	if err != nil || result.Exec.Status != events.StatusExited {
		t.Fatalf("got %+v and %v, want it to have exited", result, err)
	}
}

func TestBackgroundCommandThatEndedWhileNoConsumerWorkedHasItsOutcome(t *testing.T) {
	const outage = time.Hour
	c := newCore(t, outage)
	var over atomic.Bool
	c.Pools[events.E2B].Provider = proxy{Provider: c.E2B, exec: func(op string, command providers.Command, deliver func(providers.Command) error) error {
		if op == wire.OpFollow && !over.Load() {
			return io.ErrUnexpectedEOF // so that the first consumer does not see the end
		}
		return deliver(command)
	}}
	session, box := openSession(t, c)
	stop := takeCommands(t, c)
	begun, err := session.Background(t.Context(), client.Command{Line: "true"})
	if err != nil {
		t.Fatal(err)
	}
	stop()
	c.Pass(outage)
	c.E2B.SetState(box.ID, providers.Paused)
	over.Store(true)

	takeCommands(t, c)
	status, err := session.Status(t.Context(), begun.ID, 500*time.Millisecond)
	if err != nil || status.Status.State != events.CommandRunning {
		t.Fatalf("before its sandbox is woken, got %+v and %v", status.Status, err)
	}
	c.Open("ada", "s", events.E2B)
	status, err = session.Status(t.Context(), begun.ID, time.Minute)
	if err != nil || status.Exec == nil || status.Exec.Status != events.StatusExited {
		t.Fatalf("got %+v and %v, want it to have exited", status.Status, err)
	}
}
