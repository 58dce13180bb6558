package testenv

import (
	"bytes"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/sandmeter/sandmeter/internal/stack/embedded/tether"
)

// Process is a program that a test started.
type Process struct {
	t     testing.TB
	cmd   *exec.Cmd
	child *tether.Child

	stdout, stderr capture
}

// Start runs a program with env (NAME=value) and nothing of the test's own
// environment but PATH, so a developer's keys never reach it. HOME and the working
// directory are a new empty folder, unless env sets HOME. The program is killed when
// the test ends, and its output is logged if the test failed.
func Start(t testing.TB, binary string, env []string, args ...string) *Process {
	t.Helper()
	p := &Process{t: t, cmd: exec.Command(binary, args...)}
	p.cmd.Dir = t.TempDir()
	p.cmd.Env = append([]string{"PATH=" + os.Getenv("PATH"), "HOME=" + p.cmd.Dir}, env...)
	if coverDir() != "" {
		p.cmd.Env = append(p.cmd.Env, "GOCOVERDIR="+coverDir())
	}
	p.cmd.Stdout, p.cmd.Stderr = &p.stdout, &p.stderr
	// A descendant that keeps the pipes open must not hide the program's exit.
	p.cmd.WaitDelay = 5 * time.Second
	var err error
	p.child, err = tether.Start(p.cmd, syscall.SIGKILL)
	must(t, err)
	t.Cleanup(func() {
		if coverDir() != "" {
			p.stopForCoverage()
		}
		p.child.Signal(syscall.SIGKILL)
		p.child.Close()
		if _, report, raced := strings.Cut(p.Stderr(), "WARNING: DATA RACE"); raced {
			t.Errorf("%s has a data race:%.8000s", filepath.Base(binary), report)
		}
		if t.Failed() {
			const most = 32 << 10
			output := p.Output()
			t.Logf("%s (pid %d, %s) last wrote:\n%s", filepath.Base(binary), p.PID(), p.cmd.ProcessState, output[max(len(output)-most, 0):])
		}
	})
	return p
}

// stopForCoverage lets the program exit by itself, which is when it writes its counters.
func (p *Process) stopForCoverage() {
	p.Signal(syscall.SIGTERM)
	select {
	case <-p.Done():
	case <-time.After(10 * time.Second):
	}
}

// PID is the process ID.
func (p *Process) PID() int { return p.cmd.Process.Pid }

// Signal signals the program, unless it has ended.
func (p *Process) Signal(sig os.Signal) { _ = p.cmd.Process.Signal(sig) }

// Interrupt is Ctrl-C: SIGINT to the program's whole process group.
func (p *Process) Interrupt() { p.child.SignalGroup(syscall.SIGINT) }

// Kill is kill -9 of the program alone, and waits for it to end.
func (p *Process) Kill() {
	p.t.Helper()
	p.Signal(syscall.SIGKILL)
	p.Wait()
}

// Done is closed when the program has ended.
func (p *Process) Done() <-chan struct{} { return p.child.Done() }

// Wait returns the exit code, or -1 if a signal ended the program. It fails the test after twice Patience.
func (p *Process) Wait() int {
	p.t.Helper()
	select {
	case <-p.Done():
	case <-time.After(2 * Patience):
		p.t.Fatalf("%s is still running after %s", filepath.Base(p.cmd.Path), 2*Patience)
	}
	return p.cmd.ProcessState.ExitCode()
}

// Output is Stdout and then Stderr. In the order of arrival, one could cut a phrase of the other in two.
func (p *Process) Output() string { return p.Stdout() + p.Stderr() }

// Stdout is what the program has written so far to standard output.
func (p *Process) Stdout() string { return p.stdout.String() }

// Stderr is what the program has written so far to standard error.
func (p *Process) Stderr() string { return p.stderr.String() }

// capture is a buffer that can be read while it is written.
type capture struct {
	mu  sync.Mutex
	buf bytes.Buffer
}

func (c *capture) Write(b []byte) (int, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.buf.Write(b)
}

func (c *capture) String() string {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.buf.String()
}
