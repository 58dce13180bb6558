// Package testenv gives tests real servers and real processes.
//
// Whatever a test starts here is on loopback, is removed by the test's cleanup,
// and cannot outlive the test binary. A missing service fails the test.
package testenv

import (
	"errors"
	"fmt"
	"log/slog"
	"os"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/sandmeter/sandmeter/internal/stack/embedded/reserve"
)

// Patience bounds every wait. Only a failing test spends it, so it allows for a loaded machine.
const Patience = time.Minute

// sharedDir holds what the tests of one binary share. Main owns it.
var sharedDir string

// MainOption changes what Main does.
type MainOption func(*mainConfig)

type mainConfig struct {
	checkLeaks bool
	ignore     []goleak.Option
}

// CheckLeaks fails a passing run that leaves goroutines behind.
func CheckLeaks(ignore ...goleak.Option) MainOption {
	return func(c *mainConfig) { c.checkLeaks, c.ignore = true, ignore }
}

// Main runs the tests, removes what they shared, and exits. A package that uses
// Database or Build calls it from TestMain.
func Main(m *testing.M, opts ...MainOption) {
	serveIfAsked()
	var cfg mainConfig
	for _, opt := range opts {
		opt(&cfg)
	}
	var err error
	if sharedDir, err = os.MkdirTemp("", "sandmeter-test-"); err != nil {
		fmt.Fprintln(os.Stderr, "testenv:", err)
		os.Exit(1)
	}
	code := m.Run()
	err = errors.Join(closeSharedPostgres(), os.RemoveAll(sharedDir))
	if err == nil && code == 0 && cfg.checkLeaks {
		err = findLeaks(cfg.ignore)
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "testenv:", err)
		code = 1
	}
	os.Exit(code)
}

// findLeaks outwaits goroutines that are on their way out; goleak alone gives them under a second.
func findLeaks(ignore []goleak.Option) error {
	for deadline := time.Now().Add(15 * time.Second); ; {
		if err := goleak.Find(ignore...); err == nil || time.Now().After(deadline) {
			return err
		}
	}
}

func requireMain(t testing.TB) {
	t.Helper()
	if sharedDir == "" {
		t.Fatal("this package needs: func TestMain(m *testing.M) { testenv.Main(m) }")
	}
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// FreeAddr is a loopback host:port that no other test on this machine is given while this one runs.
func FreeAddr(t testing.TB) string {
	t.Helper()
	return reserve.Addr(freePort(t))
}

func freePort(t testing.TB) int {
	t.Helper()
	port, release, err := reserve.Port(0)
	must(t, err)
	t.Cleanup(release)
	return port
}

// Eventually waits until done returns true, and fails the test after Patience.
func Eventually(t testing.TB, what string, done func() bool) {
	t.Helper()
	deadline := time.Now().Add(Patience)
	for pause := time.Millisecond; !done(); pause = min(2*pause, 50*time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up after %s waiting for: %s", Patience, what)
		}
		time.Sleep(pause)
	}
}

// Logger logs to the test, at every level. What comes after the test has ended is dropped.
func Logger(t testing.TB) *slog.Logger {
	w := &testLog{t: t}
	t.Cleanup(func() {
		w.mu.Lock()
		defer w.mu.Unlock()
		w.t = nil
	})
	return slog.New(slog.NewTextHandler(w, &slog.HandlerOptions{Level: slog.LevelDebug}))
}

type testLog struct {
	mu sync.Mutex
	t  testing.TB
}

func (w *testLog) Write(line []byte) (int, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.t == nil {
		return len(line), nil
	}
	return w.t.Output().Write(line)
}
