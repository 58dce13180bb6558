package client_test

import (
	"bytes"
	"context"
	"errors"
	"strconv"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/sandmeter/sandmeter/client"
	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/streams"
	"github.com/sandmeter/sandmeter/internal/test/testenv"
)

// stage is NATS with its streams, on which the test plays the consumer of command "x".
type stage struct {
	t      *testing.T
	server *testenv.NATSServer
	js     jetstream.JetStream
}

func newStage(t *testing.T) stage {
	t.Parallel()
	server := testenv.NATS(t)
	s := stage{t, server, server.JetStream(t)}
	check(t, streams.Ensure(within(t), s.js, 1, streams.All()...))
	return s
}

func (s stage) session(opts ...client.Option) *client.Session {
	return client.New(s.server.Conn(s.t), opts...).Session("u", "s")
}

var x = client.Command{ID: "x", Line: "true"}

// exec starts x, and returns once the client is listening.
func (s stage) exec(to client.Output) func() (*client.Result, error) {
	wait := start(within(s.t), s.session(), x, to)
	s.queued(events.OpExec)
	return wait
}

func (s stage) queued(op events.Op) (msg *jetstream.RawStreamMsg) {
	testenv.Eventually(s.t, "a queued "+string(op), func() bool {
		msg, _ = streams.Open(s.js, events.StreamCommands).Last(within(s.t), events.CommandSubject(op))
		return msg != nil
	})
	return msg
}

func (s stage) print(offset int, text string, opts ...jetstream.PublishOpt) error {
	_, err := s.js.PublishMsg(within(s.t), &nats.Msg{
		Subject: events.OutputSubject("x"), Data: []byte(text),
		Header: nats.Header{events.HeaderStream: {"stdout"}, events.HeaderOffset: {strconv.Itoa(offset)}},
	}, opts...)
	return err
}

func (s stage) end(exec events.ExecResult) {
	body, err := events.Marshal(events.Result{ID: "x", Op: events.OpExec, UserID: "u", OK: true, Exec: &exec})
	check(s.t, err)
	_, err = s.js.Publish(within(s.t), events.ResultSubject("x"), body)
	check(s.t, err)
}

func TestRepeatedAndOverlappingOutputIsWrittenOnce(t *testing.T) {
	s := newStage(t)
	var live, stored bytes.Buffer
	wait := s.exec(client.Output{Stdout: &live})
	check(t, errors.Join(s.print(0, "012"), s.print(0, "012"), s.print(1, "1234")))
	if s.print(5, "56", jetstream.WithExpectLastSequencePerSubject(99)) == nil {
		t.Fatal("JetStream took a publish that it should have rejected")
	}
	check(t, errors.Join(s.print(5, "567"), s.print(0, "0123456789")))
	s.end(events.ExecResult{StdoutBytes: 10, Truncated: true})
	_, err := wait()
	check(t, err)
	_, err = s.session().Resume(within(t), "x", client.Output{Stdout: &stored})
	check(t, err)
	equal(t, "the output", live.String()+" "+stored.String(), "0123456789 0123456789")
}

func TestDroppedOutputIsReported(t *testing.T) {
	s := newStage(t)
	check(t, s.print(4, "456"))
	s.end(events.ExecResult{StdoutBytes: 10, Truncated: true})
	var out bytes.Buffer
	result, err := s.session().Resume(within(t), "x", client.Output{Stdout: &out, StdoutFrom: 1})
	lost, ok := errors.AsType[*client.OutputLostError](err)
	if !ok || result == nil {
		t.Fatalf("got %v, %v", result, err)
	}
	equal(t, "the loss", *lost, client.OutputLostError{Stream: client.Stdout, Offset: 1, Bytes: 6})
	equal(t, "the output", out.String(), "456")
}

func TestDroppedOutputComesFromTheResultOnlyIfExact(t *testing.T) {
	s := newStage(t)
	// Three invalid bytes become one replacement character, which has three bytes too.
	s.end(events.ExecResult{Stdout: "héllo", StdoutBytes: 6, Stderr: "\ufffd", StderrBytes: 3})
	var stdout, stderr bytes.Buffer
	_, err := s.session().Resume(within(t), "x", client.Output{Stdout: &stdout, Stderr: &stderr, StdoutFrom: 1})
	if lost, ok := errors.AsType[*client.OutputLostError](err); !ok || lost.Stream != client.Stderr {
		t.Fatalf("got %v", err)
	}
	equal(t, "the output", stdout.String()+stderr.String(), "éllo")
}

func TestWhatIsPublishedWhileDisconnectedIsFound(t *testing.T) {
	s := newStage(t)
	back := make(chan struct{})
	nc := s.server.Conn(t, nats.CustomReconnectDelay(func(int) time.Duration {
		<-back
		return time.Millisecond
	}))
	var out screen
	wait := start(within(t), client.New(nc).Session("u", "s"), x, client.Output{Stdout: &out})
	s.queued(events.OpExec)
	s.server.Restart()
	s.queued(events.OpExec)
	err := s.print(0, "missed")
	close(back)
	check(t, err)
	out.await(t, "missed")
	s.end(events.ExecResult{StdoutBytes: 6, Truncated: true})
	_, err = wait()
	check(t, err)
}

func TestLostAckSendsTheSameBytesAgain(t *testing.T) {
	s := newStage(t)
	check(t, s.js.DeleteStream(within(t), events.StreamCommands))
	sub, err := s.js.Conn().SubscribeSync(events.CommandPrefix + ">")
	check(t, errors.Join(err, s.js.Conn().Flush()))
	wait := start(within(t), s.session(), x, client.Output{})
	first, err := sub.NextMsgWithContext(within(t))
	check(t, err)
	second, err := sub.NextMsgWithContext(within(t))
	check(t, err)
	equal(t, "the second try", string(second.Data), string(first.Data))
	check(t, second.Respond([]byte(`{"stream":"SANDBOX_COMMANDS","seq":2}`)))
	s.end(events.ExecResult{})
	_, err = wait()
	check(t, err)
}

func TestDeadLetterEndsTheWait(t *testing.T) {
	s := newStage(t)
	wait := s.exec(client.Output{})
	check(t, s.js.Conn().PublishMsg(&nats.Msg{
		Subject: events.DeadPrefix + "exec", Data: s.queued(events.OpExec).Data,
		Header: nats.Header{events.HeaderReason: {"id x: a different command has already used this id"}},
	}))
	_, err := wait()
	wantErr(t, err, client.ErrIDInUse)
}

func noResult(t *testing.T, err, cause error, sent bool) {
	t.Helper()
	if none, ok := errors.AsType[*client.NoResultError](err); !ok || none.Sent != sent || !errors.Is(err, cause) {
		t.Fatalf("got %v, want no result for %v, with Sent %t", err, cause, sent)
	}
}

func TestEveryWaitEnds(t *testing.T) {
	hasty := []client.Option{client.WithPatience(4 * time.Second), client.WithStartWithin(time.Millisecond)}
	t.Parallel()
	t.Run("no consumer", func(t *testing.T) {
		_, err := newStage(t).session(hasty...).Usage(within(t))
		noResult(t, err, client.ErrNoAnswer, true)
	})
	t.Run("no consumer to cancel", func(t *testing.T) {
		s := newStage(t)
		ctx, cancel := context.WithCancel(within(t))
		wait := start(ctx, s.session(hasty...), x, client.Output{})
		s.queued(events.OpExec)
		cancel()
		_, err := wait()
		noResult(t, err, context.Canceled, true)
		s.queued(events.OpCancel)
	})
	t.Run("no streams", func(t *testing.T) {
		t.Parallel()
		_, err := client.New(testenv.NATS(t).Conn(t), hasty...).Session("u", "s").Usage(within(t))
		noResult(t, err, nats.ErrNoResponders, false)
	})
	t.Run("NATS stays down", func(t *testing.T) {
		s := newStage(t)
		nc := s.server.Conn(t)
		s.server.Stop()
		testenv.Eventually(t, "the connection to break", nc.IsReconnecting)
		_, err := client.New(nc, hasty...).Session("u", "s").Resume(within(t), "x", client.Output{})
		noResult(t, err, nats.ErrDisconnected, true)
	})
	t.Run("connection closed", func(t *testing.T) {
		s := newStage(t)
		nc := s.server.Conn(t)
		wait := start(within(t), client.New(nc).Session("u", "s"), x, client.Output{})
		s.queued(events.OpExec)
		nc.Close()
		_, err := wait()
		noResult(t, err, nats.ErrConnectionClosed, true)
	})
}
