// Package e2e tests the built consumer and settler from outside, as agents and finance use them.
package e2e

import (
	"context"
	"flag"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/stack/standin"
	"github.com/sandmeter/sandmeter/internal/test/testenv"
	"github.com/sandmeter/sandmeter/internal/test/testenv/rig"
)

func TestMain(m *testing.M) {
	// These tests mostly wait for leases and intervals, so more can run than there are cores.
	if err := flag.Set("test.parallel", "8"); err != nil {
		panic(err)
	}
	testenv.Main(m)
}

var (
	s1 = rig.Session{UserID: "auth0|42", ID: "s1"}
	s2 = rig.Session{UserID: "auth0|42", ID: "s2"}
	// other is another user's session, under the same session ID.
	other = rig.Session{UserID: "zoë@example.com", ID: "s1"}
)

// briefAcquireTimeout is for a test that waits ACQUIRE_TIMEOUT out. Its healthy acquires get no longer,
// and one of those can take several seconds while other tests share the CPUs.
const briefAcquireTimeout = 15 * time.Second

var briefAcquire = "ACQUIRE_TIMEOUT=" + briefAcquireTimeout.String()

// world is a rig with one consumer.
type world struct {
	*rig.Rig
	t        *testing.T
	consumer *rig.Service
}

func setup(t *testing.T, env ...string) *world {
	t.Helper()
	t.Parallel()
	return setupAlone(t, env...)
}

// setupAlone is for a test that keeps the CPUs busy, and so would starve the others and be starved by them.
func setupAlone(t *testing.T, env ...string) *world {
	t.Helper()
	r := rig.New(t, rig.Options{Env: env})
	return &world{r, t, r.Consumer()}
}

// provider is what both stand-ins offer.
type provider interface {
	Sandbox(id string) (standin.Sandbox, bool)
	Sandboxes() []standin.Sandbox
	Seed(standin.Seed) (string, error)
	Processes(id string) []standin.Process
	Home(id string) string
	Pause(id string) error
	Wake(id string) error
	Kill(id string) error
	BreakAgent(id string) error
	SetFault(func(standin.Request) standin.Fault)
	Count(...standin.Call) int
	SilenceStreams()
	CutStreams()
}

func (w *world) provider(name string) provider {
	if name == events.MIOSA {
		return w.MIOSA
	}
	return w.E2B
}

// onBoth runs a test once for each provider.
func onBoth(t *testing.T, test func(t *testing.T, name string)) {
	t.Parallel()
	for _, name := range []string{events.MIOSA, events.E2B} {
		t.Run(name, func(t *testing.T) { test(t, name) })
	}
}

func (w *world) must(err error) {
	w.t.Helper()
	if err != nil {
		w.t.Fatal(err)
	}
}

func equal[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Fatalf("%s is %v, want %v", what, got, want)
	}
}

// refused checks that a result is the given error.
func (w *world) refused(result events.Result, code events.Code) {
	w.t.Helper()
	if result.OK || result.Error == nil || result.Error.Code != code {
		w.t.Fatalf("%s gave ok=%t, error %v; want %s", result.Op, result.OK, result.Error, code)
	}
}

// ended checks an exec's or terminal's status.
func (w *world) ended(result events.Result, status events.Status) *events.ExecResult {
	w.t.Helper()
	if !result.OK || result.Exec == nil || result.Exec.Status != status {
		w.t.Fatalf("%s gave %+v, error %v; want %s", result.Op, result.Exec, result.Error, status)
	}
	return result.Exec
}

// failing makes the given calls, or all, fail with a status.
func failing(status int, calls ...standin.Call) func(standin.Request) standin.Fault {
	return faulty(standin.Fault{Status: status}, calls...)
}

func faulty(fault standin.Fault, calls ...standin.Call) func(standin.Request) standin.Fault {
	return func(r standin.Request) standin.Fault {
		if calls == nil || slices.Contains(calls, r.Call) {
			return fault
		}
		return standin.Fault{}
	}
}

func (w *world) truth(box *events.Sandbox) standin.Sandbox {
	w.t.Helper()
	truth, ok := w.provider(box.Provider).Sandbox(box.ID)
	if !ok {
		w.t.Fatalf("%s has no sandbox %s", box.Provider, box.ID)
	}
	return truth
}

func (w *world) waitState(box *events.Sandbox, state standin.State) {
	w.t.Helper()
	testenv.Eventually(w.t, box.Identity+" to be "+string(state), func() bool { return w.truth(box).State == state })
}

// file reads a file in a sandbox's home behind the product's back; a missing one is "".
func (w *world) file(box *events.Sandbox, name string) string {
	content, _ := os.ReadFile(filepath.Join(w.provider(box.Provider).Home(box.ID), name))
	return string(content)
}

// putFile writes a file in a sandbox's home, behind the consumer's back.
func (w *world) putFile(box *events.Sandbox, name, content string) {
	w.t.Helper()
	w.must(os.WriteFile(filepath.Join(w.provider(box.Provider).Home(box.ID), name), []byte(content), 0o644))
}

// letGo ends the wait of untilGo.
func (w *world) letGo(box *events.Sandbox) {
	w.t.Helper()
	w.putFile(box, "go", "")
}

// untilGo is a piece of shell that waits for letGo.
const untilGo = `until [ -e ~/go ]; do sleep 0.05; done`

// started sends an exec and waits for its first output.
func (w *world) started(c *events.Exec) string {
	w.t.Helper()
	id := w.Send(c)
	w.waitOutput(id, "")
	return id
}

func (w *world) waitOutput(id, part string) {
	w.t.Helper()
	testenv.Eventually(w.t, "output "+part, func() bool {
		stdout, _ := w.Output(id)
		return stdout != "" && strings.Contains(stdout, part)
	})
}

func (w *world) waitNoProcess(box *events.Sandbox) {
	w.t.Helper()
	testenv.Eventually(w.t, "every process to end", func() bool { return len(w.provider(box.Provider).Processes(box.ID)) == 0 })
}

// last gives the sandbox's latest reading, or the zero one.
func (w *world) last(box *events.Sandbox) (last events.Reading) {
	for _, r := range w.Readings(box.Provider, box.ID) {
		if r.Seq >= last.Seq {
			last = r
		}
	}
	return last
}

// waitMetered waits until the readings show a sandbox that has stopped with its true running time, give or take slack.
func (w *world) waitMetered(box *events.Sandbox, state events.State, slack time.Duration) {
	w.t.Helper()
	var got events.Reading
	var truth time.Duration
	defer func() {
		if w.t.Failed() {
			w.t.Logf("metered %d ms and %s; truly ran %s", got.TotalRunningMS, got.State, truth)
		}
	}()
	testenv.Eventually(w.t, "the readings to match the true running time", func() bool {
		got, truth = w.last(box), w.truth(box).RunningTime()
		return got.State == state && (time.Duration(got.TotalRunningMS)*time.Millisecond-truth).Abs() <= slack
	})
}

// waitRan waits until a sandbox has truly run for d more.
func (w *world) waitRan(box *events.Sandbox, d time.Duration) {
	w.t.Helper()
	want := w.truth(box).RunningTime() + d
	testenv.Eventually(w.t, "the sandbox to run on", func() bool { return w.truth(box).RunningTime() >= want })
}

// number runs a query for one integer; no row or null gives 0.
func (w *world) number(query string, args ...any) (n int64) {
	w.t.Helper()
	w.must(w.DB().QueryRow(context.Background(), "SELECT coalesce(("+query+"), 0)::bigint", args...).Scan(&n))
	return n
}

func (w *world) ledgerTotal(box *events.Sandbox) events.Micros {
	w.t.Helper()
	return events.Micros(w.number("SELECT amount_micros FROM ledger.sandbox_totals WHERE provider = $1 AND sandbox_id = $2", box.Provider, box.ID))
}

// costOf gives a result's line for a sandbox.
func costOf(result events.Result, box *events.Sandbox) events.SandboxCost {
	for _, c := range result.Cost.BySandbox {
		if c.Provider == box.Provider && c.SandboxID == box.ID {
			return c
		}
	}
	return events.SandboxCost{}
}

func sandboxAt(provider, id string) *events.Sandbox {
	return &events.Sandbox{Provider: provider, ID: id, Identity: events.Identity(provider, id)}
}
