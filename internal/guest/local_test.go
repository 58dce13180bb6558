package guest_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/creack/pty"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/guest"
	"github.com/sandmeter/sandmeter/internal/guest/wire"
	"github.com/sandmeter/sandmeter/internal/providers"
)

// local is a provider whose sandbox is a folder. It is harsher than a real one:
// dropping a stream kills the script's whole process group.
type local struct {
	providers.Provider
	// home and spool are folders side by side.
	home, spool string
	env         []string
	// account, if set, runs every script.
	account *syscall.Credential
	// args replace those that the guest gives its programs.
	args map[string]string
	// before may refuse or change a command.
	before func(*providers.Command) error
}

func (l *local) Traits() providers.Traits { return providers.Traits{} }

// TestMain keeps from the commands whatever descriptors this program was left, since tests list a command's.
func TestMain(m *testing.M) {
	for fd := 3; fd < 256; fd++ {
		syscall.CloseOnExec(fd)
	}
	m.Run()
}

func (l *local) command(ctx context.Context, script string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, "bash", "-c", script)
	cmd.Dir = "/"
	cmd.Env = append([]string{"HOME=" + l.home, "PATH=/usr/bin:/bin", "LANG=C.UTF-8", "SANDMETER_SPOOL=" + l.spool}, l.env...)
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true, Credential: l.account}
	return cmd
}

func (l *local) Exec(ctx context.Context, _ string, c providers.Command) (int, error) {
	if l.before != nil {
		if err := l.before(&c); err != nil {
			return 0, err
		}
	}
	cmd := l.command(ctx, c.Script)
	for name, value := range c.Env {
		cmd.Env = append(cmd.Env, name+"="+value)
	}
	for name, value := range l.args {
		cmd.Env = append(cmd.Env, wire.Prefix+name+"="+value)
	}
	cmd.Stdout = c.Stdout
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) }
	return exitCode(cmd.Run())
}

func exitCode(err error) (int, error) {
	if exit, ok := errors.AsType[*exec.ExitError](err); ok && exit.Exited() {
		return exit.ExitCode(), nil
	}
	return 0, err
}

func (l *local) Upload(_ context.Context, _, path string, content []byte) error {
	return os.WriteFile(filepath.Join(l.home, path), content, 0o644)
}

func (l *local) OpenTerminal(ctx context.Context, _ string, spec providers.TerminalSpec) (providers.Terminal, error) {
	cmd := l.command(context.WithoutCancel(ctx), spec.Script)
	cmd.SysProcAttr.Setctty = true
	file, err := pty.StartWithAttrs(cmd, winsize(spec.Size), cmd.SysProcAttr)
	return localTerminal{cmd, file}, err
}

func winsize(size events.TerminalSize) *pty.Winsize {
	return &pty.Winsize{Cols: uint16(size.Cols), Rows: uint16(size.Rows)}
}

type localTerminal struct {
	cmd  *exec.Cmd
	file *os.File
}

func (t localTerminal) Stream(_ context.Context, output io.Writer) (int, error) {
	defer func() { _ = t.file.Close() }()
	_, _ = io.Copy(output, t.file) // A closed terminal reads as EIO.
	return exitCode(t.cmd.Wait())
}

func (t localTerminal) Input(_ context.Context, data []byte) error {
	_, err := t.file.Write(data)
	return err
}

func (t localTerminal) Resize(_ context.Context, size events.TerminalSize) error {
	return pty.Setsize(t.file, winsize(size))
}

func (t localTerminal) Close(context.Context) error {
	if err := t.cmd.Process.Kill(); !errors.Is(err, os.ErrProcessDone) {
		return err
	}
	return nil
}

// sandbox is a Box on a local provider.
type sandbox struct {
	guest.Box
	*local
	t     testing.TB
	ctx   context.Context
	epoch string
}

func bootID() string {
	id, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	return strings.TrimSpace(string(id))
}

// spooled and claims lead from the home to the spool.
const (
	spooled = "../spool/"
	claims  = spooled + ".v1/claims/"
)

// setup plants the epoch itself, since a probe asks every tool for its version.
func setup(t testing.TB) *sandbox {
	t.Helper()
	if t, ok := t.(*testing.T); ok {
		t.Parallel()
	}
	disk, err := os.MkdirTemp("", "guest ж")
	must(t, err)
	must(t, errors.Join(os.Chmod(disk, 0o755), os.Mkdir(disk+"/home", 0o755)))
	ctx, cancel := context.WithTimeout(context.Background(), 2*time.Minute)
	s := &sandbox{local: &local{home: disk + "/home", spool: disk + "/spool"}, t: t, ctx: ctx}
	// A busy machine must not pass for a profile or a tool that hangs.
	s.args = map[string]string{"ANSWER_WITHIN": "60"}
	s.Box = guest.Box{Provider: s.local, ID: "local"}
	s.write(claims+"epoch", "e1\n")
	info, err := os.Stat(s.spool + "/.v1/claims/epoch")
	must(t, err)
	s.epoch = fmt.Sprintf("set-e1-%d-%s", info.Sys().(*syscall.Stat_t).Ctim.Nano(), bootID())
	t.Cleanup(func() {
		defer cancel()
		s.before = nil
		if err := errors.Join(s.KillSession(ctx, "s", events.StatusCancelled), os.RemoveAll(disk)); err != nil {
			t.Error(err)
		}
	})
	return s
}

// unprivileged makes permissions count even when the test runs as root.
func (s *sandbox) unprivileged() {
	if os.Geteuid() == 0 {
		s.account = &syscall.Credential{Uid: 65534, Gid: 65534}
		must(s.t, exec.Command("chown", "-R", "65534:65534", s.home).Run())
		must(s.t, exec.Command("chown", "65534:65534", s.spool, s.spool+"/.v1", s.spool+"/.v1/claims").Run())
	}
}

// noRoom lets a command write no byte, as on a full disk.
func noRoom(c *providers.Command) error {
	c.Script = "trap '' XFSZ; ulimit -f 0; " + c.Script
	return nil
}

// replaceTool puts a script in a program's place, whatever the machine has.
func (s *sandbox) replaceTool(name, script string) {
	s.write("bin/"+name, "#!/bin/sh\n"+script+"\n")
	s.env = append(s.env, "PATH="+s.home+"/bin:/usr/bin:/bin")
}

func (s *sandbox) write(path, content string) {
	s.t.Helper()
	path = filepath.Join(s.home, path)
	must(s.t, os.MkdirAll(filepath.Dir(path), 0o755))
	// A fork elsewhere in the test would keep the file open, and so unfit to run.
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	must(s.t, os.WriteFile(path, []byte(content), 0o755))
}

func (s *sandbox) read(path string) string {
	content, _ := os.ReadFile(filepath.Join(s.home, path))
	return string(content)
}

func (s *sandbox) exists(path string) bool {
	_, err := os.Lstat(filepath.Join(s.home, path))
	return err == nil
}

func (s *sandbox) await(what string, done func() bool) {
	s.t.Helper()
	for !done() {
		if s.ctx.Err() != nil {
			s.t.Fatalf("gave up waiting until %s", what)
		}
		time.Sleep(10 * time.Millisecond)
	}
}

func (s *sandbox) run(job guest.Job) (guest.End, *recorder) {
	s.t.Helper()
	r := &recorder{}
	end, err := s.Start(s.ctx, job, r)
	must(s.t, err)
	return end, r
}

// detach starts a job, leaves it without a follower, and waits for it to make the file "up".
func (s *sandbox) detach(job guest.Job) int {
	s.t.Helper()
	job.Background = true
	end, _ := s.run(job)
	s.await("the command is up", func() bool { return s.exists("up") })
	must(s.t, os.Remove(filepath.Join(s.home, "up")))
	return end.PID
}

func (s *sandbox) follow(job guest.Job) (guest.End, error) {
	return s.Follow(s.ctx, job.Ref, false, guest.Offsets{}, &recorder{})
}

func (s *sandbox) job(id, command string) guest.Job {
	return guest.Job{Ref: guest.Ref{ID: id, Attempt: "a", Epoch: s.epoch}, Session: "s", Command: command, Timeout: 2 * time.Minute}
}

// recorder keeps the start of the output, and counts all of it.
type recorder struct {
	text  strings.Builder
	total int64
	then  func() error
}

func (r *recorder) Started(int, string) {}

func (r *recorder) Output(_ events.OutputStream, _ int64, data []byte) error {
	if r.total += int64(len(data)); r.text.Len() < 1<<20 {
		r.text.Write(data)
	}
	if r.then != nil {
		return r.then()
	}
	return nil
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func equal[T comparable](t testing.TB, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s is %#v, want %#v", what, got, want)
	}
}

func is(t testing.TB, got, want error) {
	t.Helper()
	if !errors.Is(got, want) {
		t.Errorf("got error %v, want %v", got, want)
	}
}

// undecided checks for an error that means "follow again".
func undecided(t testing.TB, err error) {
	t.Helper()
	if _, refused := errors.AsType[*events.Error](err); err == nil || refused || errors.Is(err, guest.ErrNotStarted) || errors.Is(err, guest.ErrLost) {
		t.Errorf("got error %v, want one that decides nothing", err)
	}
}
