package client_test

import (
	"bytes"
	"context"
	"errors"
	"os"
	"strings"
	"sync"
	"testing"

	"github.com/nats-io/nats.go"

	"github.com/sandmeter/sandmeter/client"
	"github.com/sandmeter/sandmeter/internal/test/testenv"
	"github.com/sandmeter/sandmeter/internal/test/testenv/rig"
)

func password(user string) string { return user + "-password" }

func TestMain(m *testing.M) {
	for _, user := range []string{"agent", "consumer", "settler", "finance", "importer"} {
		if err := os.Setenv("NATS_"+strings.ToUpper(user)+"_PASSWORD", password(user)); err != nil {
			panic(err)
		}
	}
	testenv.Main(m, testenv.CheckLeaks())
}

// deployment has one consumer, and a client whose connection fails the test on any asynchronous error.
func deployment(t *testing.T) (*rig.Rig, *client.Client) {
	t.Helper()
	r := rig.New(t, rig.Options{})
	r.Consumer("CLOUD_SANDBOX_PROVIDER=miosa") // the flag decides only if it is read within 500 ms
	return r, client.New(r.NATS.Conn(t, strict(t)))
}

func strict(t *testing.T) nats.Option {
	return nats.ErrorHandler(func(_ *nats.Conn, _ *nats.Subscription, err error) { t.Errorf("on the client's connection: %v", err) })
}

func within(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), 2*testenv.Patience)
	t.Cleanup(cancel)
	return ctx
}

func acquire(t *testing.T, c *client.Client, o client.SessionOptions) *client.Session {
	t.Helper()
	s, err := c.Acquire(within(t), "auth0|"+client.NewID(), o)
	check(t, err)
	return s
}

// shell gives the output of a command that must succeed.
func shell(t *testing.T, s *client.Session, line string) string {
	t.Helper()
	result, err := s.Exec(within(t), client.Command{Line: line}, client.Output{})
	check(t, err)
	if result.Exec.ExitCode == nil || *result.Exec.ExitCode != 0 {
		t.Fatalf("%s: %+v", line, result.Exec)
	}
	return result.Exec.Stdout
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantErr(t *testing.T, got, want error) {
	t.Helper()
	if !errors.Is(got, want) {
		t.Fatalf("got error %v, want %v", got, want)
	}
}

func equal[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Fatalf("%s is %.300v, want %.300v", what, got, want)
	}
}

// screen is a buffer that can be looked at while it is written.
type screen struct {
	mu  sync.Mutex
	buf bytes.Buffer
}

func (s *screen) Write(p []byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.buf.Write(p)
}

func (s *screen) String() string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.buf.String()
}

func (s *screen) await(t *testing.T, text string) {
	t.Helper()
	testenv.Eventually(t, text+" to be printed", func() bool { return strings.Contains(s.String(), text) })
}

type writerFunc func([]byte) (int, error)

func (f writerFunc) Write(p []byte) (int, error) { return f(p) }

type readerFunc func([]byte) (int, error)

func (f readerFunc) Read(p []byte) (int, error) { return f(p) }

// start runs an exec beside the test, and gives the function that waits for it.
func start(ctx context.Context, s *client.Session, cmd client.Command, to client.Output) func() (*client.Result, error) {
	wait := sync.OnceValues(func() (*client.Result, error) { return s.Exec(ctx, cmd, to) })
	go wait() //nolint:errcheck // the test's own call gets the same values
	return wait
}
