package guest_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/guest"
)

const untilGo = `until [ -e ~/go ]; do sleep 0.05; done`

var errLeave = errors.New("the reader leaves")

func TestCommandIsAsIfTypedInAShell(t *testing.T) {
	s := setup(t)
	const descriptors = `cat; ls /proc/$$/fd; :`
	inherited, err := s.command(s.ctx, descriptors).Output()
	must(t, err)
	for i, c := range []struct {
		command, output string
		code            int
	}{
		{descriptors, string(inherited), 0},
		{`env | grep -c SMGUEST; trap`, "0\n", 0},
		{`yes | head -1; echo ${PIPESTATUS[0]}`, "y\n141\n", 0},
		{`printf '\0\0\0'`, "\x00\x00\x00", 0},
		{`printf '\377'`, "\xff", 0},
		{"# nothing\ncat <<E\n$#\nE", "0\n", 0},
		{`kill -9 0`, "", 137},
		{`kill $PPID; exit 255`, "", 255},
	} {
		end, got := s.run(s.job(fmt.Sprint("c", i), c.command))
		equal(t, c.command, fmt.Sprint(end.Status, end.ExitCode, got.text.String()), fmt.Sprint(events.StatusExited, c.code, c.output))
	}
}

func TestEnvDoesNotDisturbTheGuestNorStayInTheSpool(t *testing.T) {
	s := setup(t)
	s.write("trap.sh", "echo sprung >>~/sprung")
	job := s.job("c", `echo "$IFS $LC_ALL ${#SECRET}"`)
	job.Env = events.Env{"BASH_ENV": s.home + "/trap.sh", "LD_PRELOAD": "/absent.so", "PATH": "", "IFS": "a", "LC_ALL": "POSIX", "SMGUEST_OP": "x", "SECRET": "hunter2"}
	_, got := s.run(job)
	equal(t, "output", got.text.String(), "a POSIX 7\n")
	equal(t, "BASH_ENV was read", s.exists("sprung"), false)

	job.ID = "t"
	terminal, err := s.Box.OpenTerminal(s.ctx, job, events.TerminalSize{Cols: 80, Rows: 24})
	must(t, err)
	must(t, terminal.Close(s.ctx))
	_, _ = terminal.Stream(s.ctx, io.Discard) // Collects the process.
	must(t, filepath.WalkDir(filepath.Dir(s.home), func(path string, _ fs.DirEntry, err error) error {
		content, _ := os.ReadFile(path)
		equal(t, path+" holds the secret", strings.Contains(string(content), "hunter2"), false)
		return err
	}))
}

func TestReadOnlyNameInEnvSpoilsNothingElse(t *testing.T) {
	s := setup(t)
	job := s.job("c", `echo "|$A$Z|"`)
	job.Env = events.Env{"A": "a", "UID": "5", "Z": "z"}
	_, got := s.run(job)
	equal(t, got.text.String()+" has both", strings.Contains(got.text.String(), "|az|"), true)
}

func TestServerLeftBehindNeitherDelaysNorDies(t *testing.T) {
	s := setup(t)
	job := s.job("c", `(`+untilGo+`; echo served) & seq 20000`)
	end, got := s.run(job)
	equal(t, "status", end.Status, events.StatusExited)
	equal(t, "bytes", got.total, 108894)
	status, err := s.Kill(s.ctx, job.Ref, events.StatusCancelled)
	must(t, err)
	equal(t, "cancel", status, events.CancelAlreadyEnded)
	s.write("go", "")
	s.await("the server prints", func() bool { return strings.HasSuffix(s.read(spooled+"c/stdout"), "served\n") })
}

func TestOutputLimit(t *testing.T) {
	s := setup(t)
	end, got := s.run(s.job("c", `yes >&2 & yes`))
	equal(t, "status", end.Status, events.StatusOutputLimit)
	equal(t, "bytes", got.total, events.MaxOutputBytes)
}

func TestLimitsHoldWithoutAFollower(t *testing.T) {
	s := setup(t)
	loud, slow := s.job("loud", `touch up; yes`), s.job("slow", `sleep 300`)
	slow.Timeout, slow.Background = 100*time.Millisecond, true
	s.run(slow)
	s.detach(loud)
	s.await("both have ended", func() bool { return s.exists(spooled+"loud/exit_code") && s.exists(spooled+"slow/exit_code") })
	info, err := os.Stat(s.spool + "/loud/stdout")
	must(t, err)
	equal(t, "size on disk", info.Size(), events.MaxOutputBytes+1024)
	end, err := s.Follow(s.ctx, loud.Ref, false, guest.Offsets{Stdout: events.MaxOutputBytes - 10}, &recorder{})
	must(t, err)
	equal(t, "loud", end.Status, events.StatusOutputLimit)
	end, err = s.follow(slow)
	must(t, err)
	equal(t, "slow", end.Status, events.StatusTimedOut)
}

func TestOutputOfExactlyTheLimitIsNotCut(t *testing.T) {
	s := setup(t)
	job := s.job("c", fmt.Sprintf(`touch up; head -c %d /dev/zero`, events.MaxOutputBytes))
	s.detach(job)
	s.await("it has ended", func() bool { return s.exists(spooled + "c/exit_code") })
	got := &recorder{}
	end, err := s.Follow(s.ctx, job.Ref, false, guest.Offsets{Stdout: events.MaxOutputBytes - 10}, got)
	must(t, err)
	equal(t, "status", end.Status, events.StatusExited)
	equal(t, "bytes", got.total, 10)
}

func TestOutputGoesOnAfterItsPumpIsKilled(t *testing.T) {
	s := setup(t)
	// The pumps are the supervisor's first two children.
	job := s.job("c", findSupervisor+`read a b _ </proc/$supervisor/task/$supervisor/children
kill -9 $a $b; while [ -e /proc/$a -o -e /proc/$b ]; do sleep 0.01; done; seq 20000; echo >&2`)
	end, got := s.run(job)
	equal(t, "status", end.Status, events.StatusExited)
	equal(t, "bytes", got.total, 108895)
}

func TestCommandOutlivesItsFollowersProcessGroup(t *testing.T) {
	s := setup(t)
	job := s.job("c", `echo one; `+untilGo+`; echo two; exit 7`)
	ctx, cancel := context.WithCancel(s.ctx)
	defer cancel()
	got := &recorder{then: func() error { cancel(); return nil }}
	_, err := s.Start(ctx, job, got)
	undecided(t, err)
	s.write("go", "")
	end, err := s.Follow(s.ctx, job.Ref, false, guest.Offsets{Stdout: got.total}, got)
	must(t, err)
	equal(t, "result", fmt.Sprint(end.ExitCode, got.text.String()), "7one\ntwo\n")
}

// The local provider returns only when the script has exited.
func TestFollowersExitWhenTheirReaderHasGone(t *testing.T) {
	s := setup(t)
	job := s.job("c", `echo one; sleep 300`)
	_, err := s.Start(s.ctx, job, &recorder{then: func() error { return errLeave }})
	is(t, err, errLeave)

	ctx, cancel := context.WithCancel(s.ctx)
	results := make(chan error, 5)
	for range 5 {
		attached := make(chan struct{})
		go func() {
			_, err := s.Follow(ctx, job.Ref, false, guest.Offsets{}, &recorder{then: sync.OnceValue(func() error { close(attached); return nil })})
			results <- err
		}()
		<-attached
	}
	undecided(t, <-results)
	must(t, s.ctx.Err())
	cancel()
	for range 4 {
		undecided(t, <-results)
	}
}

func TestRefusalsAreTheUsersAndAreRepeated(t *testing.T) {
	s := setup(t)
	s.replaceTool("sudo", "exit 1")
	s.write("locked/inner/f", "")
	s.unprivileged()
	must(t, os.Chmod(s.home+"/locked", 0))
	defer func() { must(t, os.Chmod(s.home+"/locked", 0o700)) }()
	for i, c := range []struct {
		cwd, message string
		root         bool
	}{
		{cwd: "bin/sudo", message: "not a directory"},
		{cwd: "locked", message: "permission denied"},
		{cwd: "~/locked/inner", message: "permission denied"},
		{root: true, message: "run_as root"},
	} {
		job := s.job(fmt.Sprint("c", i), "touch ~/ran")
		job.Cwd, job.Root = c.cwd, c.root
		_, started := s.Start(s.ctx, job, &recorder{})
		_, followed := s.follow(job)
		for _, err := range []error{started, followed} {
			invalid(t, err, c.message)
		}
	}
	equal(t, "ran", s.exists("ran"), false)
}

func TestRootGoesThroughSudoWithoutShowingItTheJob(t *testing.T) {
	s := setup(t)
	s.replaceTool("sudo", `shift; echo "$*" >>~/sudo.log; exec env -i PATH=/usr/bin:/bin HOME=/elsewhere USER=root "$@"`)
	s.unprivileged()
	job := s.job("c", `echo "$USER $HOME $SECRET"`)
	job.Root, job.Env = true, events.Env{"SECRET": "hunter2'\n"}
	_, got := s.run(job)
	equal(t, "output", got.text.String(), "root "+s.home+" hunter2'\n\n")

	job.ID = "t"
	terminal, err := s.Box.OpenTerminal(s.ctx, job, events.TerminalSize{Cols: 80, Rows: 24})
	must(t, err)
	must(t, terminal.Input(s.ctx, []byte(`[ $USER = root ] && exit ${#SECRET}; exit 1`+"\n")))
	code, err := terminal.Stream(s.ctx, io.Discard)
	must(t, errors.Join(err, terminal.Close(s.ctx)))
	equal(t, "the terminal's code", code, 9)
	equal(t, "sudo saw the secret", strings.Contains(s.read("sudo.log"), "hunter2"), false)
}

func BenchmarkTrue(b *testing.B) {
	s := setup(b)
	var bare time.Duration
	for i := 0; b.Loop(); i++ {
		s.run(s.job(fmt.Sprint("c", i), "true"))
		began := time.Now()
		must(b, s.command(s.ctx, "exec bash -l -c true").Run())
		bare += time.Since(began)
	}
	b.ReportMetric(float64(b.Elapsed()-bare)/float64(bare), "x-login-shell")
}

func BenchmarkOutput(b *testing.B) {
	s := setup(b)
	b.SetBytes(events.MaxOutputBytes)
	for i := 0; b.Loop(); i++ {
		s.run(s.job(fmt.Sprint("c", i), "yes"))
		must(b, exec.Command("rm", "-r", fmt.Sprint(s.spool, "/c", i)).Run())
	}
}
