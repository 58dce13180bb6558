package bench_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"os/signal"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/test/testenv"
)

// peerRole makes this binary one of the consumer's peers instead of the benchmarks.
// In processes of their own they share no scheduler or heap with the client and
// the stand-ins, and their CPU time can be told apart.
const peerRole = "SANDMETER_BENCH_PEER"

func init() {
	run := map[string]func(context.Context, []string) error{"nats": serveNATS, "bare": serveBare}[os.Getenv(peerRole)]
	if run == nil {
		return
	}
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	err := run(ctx, os.Args[1:])
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	os.Exit(0)
}

// startPeer returns once the peer has printed that it is ready.
func startPeer(b *testing.B, role string, args ...string) *testenv.Process {
	self, err := os.Executable()
	must(b, err)
	peer := testenv.Start(b, self, []string{peerRole + "=" + role}, args...)
	testenv.Eventually(b, role+" to be ready", func() bool { return strings.Contains(peer.Stdout(), "ready") })
	return peer
}

func stopProcess(b *testing.B, p *testenv.Process) {
	if p.Signal(syscall.SIGTERM); p.Wait() != 0 {
		b.Fatalf("a process did not stop cleanly: %s", p.Output())
	}
}

// serveNATS takes an address, a store, and whether to sync every write.
func serveNATS(ctx context.Context, args []string) error {
	addr, err := net.ResolveTCPAddr("tcp", args[0])
	if err != nil {
		return err
	}
	always, err := strconv.ParseBool(args[2])
	if err != nil {
		return err
	}
	srv, err := server.NewServer(&server.Options{
		Host: addr.IP.String(), Port: addr.Port, JetStream: true, StoreDir: args[1], SyncAlways: always, NoSigs: true,
	})
	if err != nil {
		return err
	}
	srv.Start()
	defer srv.WaitForShutdown()
	defer srv.Shutdown()
	if !srv.ReadyForConnections(testenv.Patience) {
		return errors.New("NATS did not start")
	}
	fmt.Println("ready")
	<-ctx.Done()
	return nil
}

const (
	bareQueue         = "BARE_COMMANDS"
	bareCommandPrefix = "bare.cmd."
	bareResultPrefix  = "bare.result."
)

// serveBare is the least that a queue with stored results can do, on the NATS at
// the given URL: take a command from a work queue, create one key, store a result, ack.
func serveBare(ctx context.Context, args []string) error {
	nc, err := nats.Connect(args[0])
	if err != nil {
		return err
	}
	defer nc.Close()
	js, err := jetstream.New(nc)
	if err != nil {
		return err
	}
	_, queueErr := js.CreateStream(ctx, jetstream.StreamConfig{Name: bareQueue, Subjects: []string{bareCommandPrefix + "*"}, Retention: jetstream.WorkQueuePolicy})
	_, resultsErr := js.CreateStream(ctx, jetstream.StreamConfig{Name: "BARE_RESULTS", Subjects: []string{bareResultPrefix + "*"}})
	claims, claimsErr := js.CreateKeyValue(ctx, jetstream.KeyValueConfig{Bucket: "BARE_CLAIMS"})
	queue, err := js.CreateConsumer(ctx, bareQueue, jetstream.ConsumerConfig{Durable: "bare"})
	if err := errors.Join(queueErr, resultsErr, claimsErr, err); err != nil {
		return err
	}
	// The process ends with its handlers, so nothing waits for them.
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	if _, err := queue.Consume(func(msg jetstream.Msg) {
		go func() {
			if err := answerBare(ctx, js, claims, msg); err != nil {
				fail(err)
			}
		}()
	}); err != nil {
		return err
	}
	fmt.Println("ready")
	<-ctx.Done()
	return context.Cause(ctx)
}

func answerBare(ctx context.Context, js jetstream.JetStream, claims jetstream.KeyValue, msg jetstream.Msg) error {
	var command events.Header
	if err := json.Unmarshal(msg.Data(), &command); err != nil {
		return err
	}
	if _, err := claims.Create(ctx, command.ID, []byte("claimed")); err != nil {
		return err
	}
	result, err := json.Marshal(events.Result{ID: command.ID, UserID: command.UserID, OK: true})
	if err != nil {
		return err
	}
	if _, err := js.Publish(ctx, bareResultPrefix+command.ID, result); err != nil {
		return err
	}
	return msg.Ack()
}
