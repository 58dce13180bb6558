//go:build slow

package faulttest

import (
	"fmt"
	"log/slog"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/stack/embedded/natsd"
	"github.com/sandmeter/sandmeter/internal/stack/standin"
	"github.com/sandmeter/sandmeter/internal/test/testenv"
	"github.com/sandmeter/sandmeter/internal/test/testenv/rig"
)

// The names of what a fault can take down.
const natsServer, postgres = "nats", "postgres"

var (
	consumers = []string{"consumer-1", "consumer-2", "consumer-3"}
	settlers  = []string{"settler-1", "settler-2"}
)

// world is the deployment, and all that the test has seen of it.
type world struct {
	*rig.Rig
	t        *testing.T
	began    time.Time
	size     size
	postgres *testenv.PostgresServer
	clouds   []*cloud
	programs map[string]*program
	// turns keeps two faults from taking down the same thing at once.
	turns map[string]*sync.Mutex
	// marks is the folder, outside every sandbox, in which commands leave their marks.
	marks   string
	agent   agent
	history history
	// findings counts the failures, of which only the first are explained.
	findings int
}

// withoutLogs keeps testenv from printing the log of each of dozens of
// processes. A failure quotes the lines that concern it instead.
type withoutLogs struct{ testing.TB }

func (withoutLogs) Failed() bool { return false }

// newWorld gives env to the consumers, over the usual settings.
func newWorld(t *testing.T, size size, env ...string) *world {
	if size.workspaces {
		env = append(env, "WORKSPACE_STORE=nats", "CHECKPOINT_INTERVAL="+checkpointInterval.String())
	}
	w := &world{
		t: t, size: size, agent: agent{acquiring: make(chan struct{}, size.acquiresAtOnce())},
		marks: t.TempDir(), postgres: testenv.Postgres(t, testenv.NoFsync()),
		programs: map[string]*program{}, turns: map[string]*sync.Mutex{postgres: {}},
	}
	url, js := w.startNATS()
	standIns := standin.Options{Profile: w.bareProfile()}
	w.Rig = rig.New(withoutLogs{t}, rig.Options{StandIns: standIns, NATSURL: url, JetStream: js, DatabaseURL: w.postgres.URL(), Env: append([]string{
		"METER_INTERVAL=" + meterInterval.String(), "IDLE_PAUSE_AFTER=" + idlePauseAfter.String(), "ACK_WAIT=" + ackWait.String(),
		"SESSION_LEASE=" + sessionLease.String(), "ACQUIRE_TIMEOUT=" + acquireTimeout.String(),
	}, env...)})
	w.PostHog.SetPercentage(rig.Flag, 60)
	w.clouds = []*cloud{newCloud(events.MIOSA, w.MIOSA), newCloud(events.E2B, w.E2B)}
	for _, name := range consumers {
		w.add(name, func() *testenv.Process { return w.Consumer().Process })
	}
	for _, name := range settlers {
		w.add(name, func() *testenv.Process { return w.Settler().Process })
	}
	// From now on a program may have to start while what it needs is down.
	for _, name := range consumers {
		w.programs[name].launch = func() *testenv.Process { return w.StartConsumer().Process }
	}
	for _, name := range settlers {
		w.programs[name].launch = func() *testenv.Process { return w.StartSettler().Process }
	}
	w.listen()
	t.ArtifactDir() // made now, so that it is removed after saveLogs and not before
	t.Cleanup(w.saveLogs)
	w.began = time.Now()
	return w
}

// bareProfile leaves a login shell only the programs that the workload runs. A new sandbox is
// asked for the version of each toolchain on its PATH, and this machine's would be most of a run's work.
func (w *world) bareProfile() string {
	bin := w.t.TempDir()
	for _, name := range []string{"cat", "head", "seq", "sleep", "tee", "yes"} {
		path, err := exec.LookPath(name)
		w.must(err)
		w.must(os.Symlink(path, filepath.Join(bin, name)))
	}
	return fmt.Sprintf("PATH='%s'\n", bin)
}

// With these set, the test binary is a NATS server, which can then be killed like any process.
const natsStoreVar, natsAddrVar = "FAULTTEST_NATS_STORE", "FAULTTEST_NATS_ADDR"

func serveNATS(store string) {
	port := netip.MustParseAddrPort(os.Getenv(natsAddrVar)).Port()
	if _, err := natsd.Start(natsd.Config{StoreDir: store, Port: int(port), Log: slog.Default()}); err != nil {
		fmt.Println(err)
		os.Exit(1)
	}
	fmt.Println("serving")
	select {}
}

func (w *world) startNATS() (string, jetstream.JetStream) {
	self, err := os.Executable()
	w.must(err)
	addr, store := testenv.FreeAddr(w.t), w.t.TempDir()
	w.add(natsServer, func() *testenv.Process {
		p := testenv.Start(withoutLogs{w.t}, self, []string{natsStoreVar + "=" + store, natsAddrVar + "=" + addr})
		testenv.Eventually(w.t, "NATS to start", func() bool { return strings.Contains(p.Stdout(), "serving") })
		return p
	})
	url := "nats://" + addr
	conn, err := nats.Connect(url, nats.MaxReconnects(-1), nats.ReconnectWait(20*time.Millisecond), nats.ReconnectJitter(0, 0), nats.Timeout(testenv.Patience))
	w.must(err)
	w.t.Cleanup(conn.Close)
	js, err := jetstream.New(conn)
	w.must(err)
	return url, js
}

func (w *world) must(err error) {
	w.t.Helper()
	if err != nil {
		w.t.Fatal(err)
	}
}

// reserve waits until no other fault has any of the targets.
func (w *world) reserve(targets []string) (free func()) {
	for _, name := range targets {
		w.turns[name].Lock()
	}
	return func() {
		for _, name := range targets {
			w.turns[name].Unlock()
		}
	}
}

// program is one place in the deployment, and the processes that have filled it.
type program struct {
	t      *testing.T
	name   string
	launch func() *testenv.Process
	lives  []*testenv.Process
}

func (w *world) add(name string, launch func() *testenv.Process) {
	p := &program{t: w.t, name: name, launch: launch}
	w.programs[name], w.turns[name] = p, &sync.Mutex{}
	p.start()
}

func (p *program) start() { p.lives = append(p.lives, p.launch()) }

// signal fails the test if the process has ended by itself, which no fault is a reason to do.
func (p *program) signal(sig syscall.Signal) *testenv.Process {
	process := p.lives[len(p.lives)-1]
	select {
	case <-process.Done():
		p.t.Errorf("%s ended by itself:\n%s", p.name, tail(process.Output()))
	default:
		process.Signal(sig)
	}
	return process
}

// stop accepts an end by the signal itself, since a process may get it before it can handle any.
func (p *program) stop(sig syscall.Signal) {
	if process := p.signal(sig); process.Wait() > 0 {
		p.t.Errorf("%s exited with %d after the signal %q:\n%s", p.name, process.Wait(), sig, tail(process.Output()))
	}
}

func tail(log string) string { return log[max(0, len(log)-4096):] }

// saveLogs keeps every process's log, if the test was run with -artifacts.
func (w *world) saveLogs() {
	for name, p := range w.programs {
		var log strings.Builder
		for _, process := range p.lives {
			fmt.Fprintf(&log, "--- pid %d\n%s", process.PID(), process.Output())
		}
		if err := os.WriteFile(filepath.Join(w.t.ArtifactDir(), name+".log"), []byte(log.String()), 0o644); err != nil {
			w.t.Error(err)
		}
	}
}
