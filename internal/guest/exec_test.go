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
	"testing/synctest"
	"time"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/guest"
	"github.com/sandmeter/sandmeter/internal/guest/wire"
	"github.com/sandmeter/sandmeter/internal/providers"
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
		end, got := s.run(newJob(fmt.Sprint("c", i), c.command))
		equal(t, c.command, fmt.Sprint(end.Status, end.ExitCode, got.text.String()), fmt.Sprint(events.StatusExited, c.code, c.output))
	}
}

func TestEnvDoesNotDisturbTheGuestNorStayInTheSpool(t *testing.T) {
	s := setup(t)
	s.write("trap.sh", "echo sprung >>~/sprung")
	job := newJob("c", `echo "$IFS $LC_ALL ${#SECRET}"`)
	job.Env = events.Env{"BASH_ENV": s.home + "/trap.sh", "LD_PRELOAD": "/absent.so", "PATH": "", "IFS": "a", "LC_ALL": "POSIX", "SMGUEST_OP": "x", "SECRET": "hunter2"}
	_, got := s.run(job)
	equal(t, "output", got.text.String(), "a POSIX 7\n")
	equal(t, "BASH_ENV was read", s.exists("sprung"), false)

	job.ID = "t"
	terminal, err := s.Box.OpenTerminal(s.ctx, job, events.TerminalSize{Cols: 80, Rows: 24})
	must(t, err)
	must(t, terminal.Close(s.ctx))
	_, _ = terminal.Stream(s.ctx, io.Discard) // Collects the process.
	must(t, filepath.WalkDir(s.home, func(path string, _ fs.DirEntry, err error) error {
		content, _ := os.ReadFile(path)
		equal(t, path+" holds the secret", strings.Contains(string(content), "hunter2"), false)
		return err
	}))
}

func TestReadOnlyNameInEnvSpoilsNothingElse(t *testing.T) {
	s := setup(t)
	job := newJob("c", `echo "|$A$Z|"`)
	job.Env = events.Env{"A": "a", "UID": "5", "Z": "z"}
	_, got := s.run(job)
	equal(t, got.text.String()+" has both", strings.Contains(got.text.String(), "|az|"), true)
}

func TestServerLeftBehindNeitherDelaysNorDies(t *testing.T) {
	s := setup(t)
	job := newJob("c", `(`+untilGo+`; echo served) & seq 20000`)
	end, got := s.run(job)
	equal(t, "status", end.Status, events.StatusExited)
	equal(t, "bytes", got.total, 108894)
	status, err := s.Kill(s.ctx, job.Ref, events.StatusCancelled)
	must(t, err)
	equal(t, "cancel", status, events.CancelAlreadyEnded)
	s.write("go", "")
	s.await("the server prints", func() bool { return strings.HasSuffix(s.read(".sandmeter/c/stdout"), "served\n") })
}

func TestOutputLimit(t *testing.T) {
	s := setup(t)
	end, got := s.run(newJob("c", `yes >&2 & yes`))
	equal(t, "status", end.Status, events.StatusOutputLimit)
	equal(t, "bytes", got.total, events.MaxOutputBytes)
}

func TestLimitsHoldWithoutAFollower(t *testing.T) {
	s := setup(t)
	loud, slow := newJob("loud", `touch up; yes`), newJob("slow", `sleep 300`)
	slow.Timeout, slow.Background = 100*time.Millisecond, true
	s.run(slow)
	s.detach(loud)
	s.await("both have ended", func() bool { return s.exists(".sandmeter/loud/exit_code") && s.exists(".sandmeter/slow/exit_code") })
	info, err := os.Stat(s.home + "/.sandmeter/loud/stdout")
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
	job := newJob("c", fmt.Sprintf(`touch up; head -c %d /dev/zero`, events.MaxOutputBytes))
	s.detach(job)
	s.await("it has ended", func() bool { return s.exists(".sandmeter/c/exit_code") })
	got := &recorder{}
	end, err := s.Follow(s.ctx, job.Ref, false, guest.Offsets{Stdout: events.MaxOutputBytes - 10}, got)
	must(t, err)
	equal(t, "status", end.Status, events.StatusExited)
	equal(t, "bytes", got.total, 10)
}

func TestOutputGoesOnAfterItsPumpIsKilled(t *testing.T) {
	s := setup(t)
	// The pumps are the supervisor's first two children.
	job := newJob("c", findSupervisor+`read a b _ </proc/$supervisor/task/$supervisor/children
kill -9 $a $b; while [ -e /proc/$a -o -e /proc/$b ]; do sleep 0.01; done; seq 20000; echo >&2`)
	end, got := s.run(job)
	equal(t, "status", end.Status, events.StatusExited)
	equal(t, "bytes", got.total, 108895)
}

func TestCommandOutlivesItsFollowersProcessGroup(t *testing.T) {
	s := setup(t)
	job := newJob("c", `echo one; `+untilGo+`; echo two; exit 7`)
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
	job := newJob("c", `echo one; sleep 300`)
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
		<-results
	}
}

func TestStartFollowAndKillAgreeOnWhetherItRan(t *testing.T) {
	s := setup(t)
	var races sync.WaitGroup
	for i := range 12 {
		races.Go(func() {
			job := newJob(fmt.Sprint("c", i), fmt.Sprint("echo >>ran", i))
			verdict := make(chan bool, 1)
			races.Go(func() {
				if i%2 == 0 {
					_, err := s.follow(job)
					verdict <- errors.Is(err, guest.ErrNotStarted)
					return
				}
				status, _ := s.Kill(s.ctx, job.Ref, events.StatusCancelled)
				verdict <- status == events.CancelNotStarted
			})
			time.Sleep(time.Duration(i) * 50 * time.Millisecond) // Spreads the starts around the tombstones.
			end, err := s.Start(s.ctx, job, &recorder{})
			calledOff, runs := <-verdict, len(s.read(fmt.Sprint("ran", i)))
			if calledOff != errors.Is(err, guest.ErrNotStarted) || calledOff && runs != 0 || end.Status == events.StatusExited && runs != 1 {
				t.Errorf("race %d: called off %v, ran %d times, start gave %v, %v", i, calledOff, runs, end.Status, err)
			}
		})
	}
	races.Wait()
}

func TestReusedIDRunsAfresh(t *testing.T) {
	s := setup(t)
	s.run(newJob("c", `echo old; exit 1`))
	job := newJob("c", `ls .sandmeter/c`)
	job.Attempt = "b"
	_, got := s.run(job)
	equal(t, "output", got.text.String(), "stderr\nstdout\n")
}

func TestRemovedSpoolNeverMeansNotStarted(t *testing.T) {
	s := setup(t)
	job := newJob("c", `rm -rf ~/.sandmeter; echo done; exit 5`)
	end, got := s.run(job)
	equal(t, "result", fmt.Sprint(end.ExitCode, got.text.String()), "5done\n")
	s.await("its supervisor has left", func() bool { _, err := s.follow(job); return errors.Is(err, guest.ErrLost) })
	_, err := s.Kill(s.ctx, job.Ref, events.StatusCancelled)
	is(t, err, guest.ErrLost)
	_, err = s.Start(s.ctx, job, &recorder{})
	is(t, err, guest.ErrLost)
	end, _ = s.run(newJob("next", "exit 3"))
	equal(t, "a later command's code", end.ExitCode, 3)
}

func TestCommandThatRemovedTheSpoolCanStillBeFollowedAndKilled(t *testing.T) {
	s := setup(t)
	const command = `echo kept; rm -rf ~/.sandmeter; touch up; sleep 300`
	job := newJob("c", command)
	s.detach(job)
	got := &recorder{then: func() error { _, err := s.Kill(s.ctx, job.Ref, events.StatusCancelled); return err }}
	end, err := s.Follow(s.ctx, job.Ref, false, guest.Offsets{}, got)
	must(t, err)
	equal(t, "result", fmt.Sprint(end.Status, got.text.String()), "cancelledkept\n")

	pid := s.detach(newJob("d", command))
	must(t, s.KillSession(s.ctx, "s", events.StatusCancelled))
	equal(t, "alive after its session", alive(pid), false)
}

func TestMissingClaimProvesNothingAfterAReboot(t *testing.T) {
	s := setup(t)
	job := newJob("c", "true")
	job.Epoch = "e1-another-boot"
	_, err := s.follow(job)
	is(t, err, guest.ErrLost)
}

func TestTamperedSpoolIsLost(t *testing.T) {
	s := setup(t)
	for id, claim := range map[string]string{
		"garbage":  "a[$(touch ~/sprung)]\n",
		"rebooted": "claim t s old-boot 2 2\nrun 2 2\npid 3 3 3 term\n",
		"init":     "claim t s b 2 2\nrun 2 2\npid 1 0 1 term\nexit 0\nend exited 0 1\n",
		"status":   "claim t s b 2 2\nrun 2 2\npid 3 3 3 term\nexit 0\nend running 0 1\n",
		"code":     "claim t s b 2 2\nrun 2 2\npid 3 3 3 term\nexit 0\nend exited 999 1\n",
	} {
		s.write(".sandmeter/.v1/claims/"+id+".a", claim)
		s.write(".sandmeter/"+id+"/stdout", "")
		s.write(".sandmeter/"+id+"/stderr", "")
		_, err := s.follow(newJob(id, ""))
		is(t, err, guest.ErrLost)
	}
	equal(t, "a record was run", s.exists("sprung"), false)

	job := newJob("cut", "echo output")
	s.run(job)
	s.write(".sandmeter/cut/stdout", "")
	_, err := s.Follow(s.ctx, job.Ref, false, guest.Offsets{Stdout: 3}, &recorder{})
	is(t, err, guest.ErrLost)
}

func TestClaimWhoseMakerDiedIsCalledOff(t *testing.T) {
	s := setup(t)
	s.write(".sandmeter/.v1/claims/c.a", "claim t s "+bootID()+" 4194304 1\n")
	_, err := s.follow(newJob("c", ""))
	is(t, err, guest.ErrNotStarted)
}

func TestRefusalsAreTheUsersAndAreRepeated(t *testing.T) {
	s := setup(t)
	s.sudo("exit 1")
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
		job := newJob(fmt.Sprint("c", i), "touch ~/ran")
		job.Cwd, job.Root = c.cwd, c.root
		_, started := s.Start(s.ctx, job, &recorder{})
		_, followed := s.follow(job)
		for _, err := range []error{started, followed} {
			refused(t, err, events.CodeInvalidCommand, c.message)
		}
	}
	equal(t, "ran", s.exists("ran"), false)
}

func TestRootGoesThroughSudoWithoutShowingItTheJob(t *testing.T) {
	s := setup(t)
	s.sudo(`shift; echo "$*" >>~/sudo.log; exec env -i PATH=/usr/bin:/bin HOME=/elsewhere USER=root "$@"`)
	s.unprivileged()
	job := newJob("c", `echo "$USER $HOME $SECRET"`)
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

func TestOnlyACertainRefusalIsNotStarted(t *testing.T) {
	s := setup(t)
	failure := &providers.Error{Kind: providers.ErrNotRunning}
	s.before = func(*providers.Command) error { return failure }
	job := newJob("c", "true")
	_, err := s.Start(s.ctx, job, &recorder{})
	undecided(t, err)
	_, err = s.WriteFile(s.ctx, "f", nil, nil)
	undecided(t, err)
	_, _, err = s.ReadFile(s.ctx, "f", 0, 1)
	is(t, err, guest.ErrNotStarted)

	failure.NoEffect = true
	_, err = s.Start(s.ctx, job, &recorder{})
	is(t, err, guest.ErrNotStarted)
	is(t, err, providers.ErrNotRunning)
	is(t, s.RemoveFile(s.ctx, "f"), guest.ErrNotStarted)
	_, err = s.follow(job)
	undecided(t, err)
	_, err = s.Kill(s.ctx, job.Ref, events.StatusCancelled)
	undecided(t, err)

	s.before = func(c *providers.Command) error {
		_, _ = io.WriteString(c.Stdout, wire.Frame(c.Env[wire.Prefix+"NONCE"], wire.Heartbeat))
		return failure
	}
	_, err = s.Start(s.ctx, job, &recorder{})
	undecided(t, err)
}

func TestEnvTooLargeForTheProviderIsUploaded(t *testing.T) {
	s := setup(t)
	s.before = func(c *providers.Command) error {
		if events.Env(c.Env).Size() > 50<<10 {
			return &providers.Error{Kind: providers.ErrInvalid, NoEffect: true}
		}
		return nil
	}
	_, err := s.WriteFile(s.ctx, "f", make([]byte, events.MaxFileChunk), nil)
	must(t, err)
	job := newJob("c", `echo ${#A} $(wc -c <f); ls -A`)
	job.Env = events.Env{"A": strings.Repeat("'", 60000)}
	_, got := s.run(job)
	equal(t, "output", got.text.String(), "60000 524288\n.sandmeter\nf\n")
}

// scripted is a provider whose Exec is a function.
type scripted struct {
	*local
	exec func(ctx context.Context, say func(string), nonce string)
}

func (p scripted) Exec(ctx context.Context, _ string, c providers.Command) (int, error) {
	p.exec(ctx, func(text string) { _, _ = io.WriteString(c.Stdout, text) }, c.Env[wire.Prefix+"NONCE"])
	return 0, ctx.Err()
}

func TestSilenceCountsNeitherNoiseNorASlowSink(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		box := guest.Box{Provider: scripted{exec: func(ctx context.Context, say func(string), nonce string) {
			say(wire.Frame(nonce, wire.Started, "9", "2f") + wire.DataFrame(nonce, wire.Stdout, []byte("x")))
			for ctx.Err() == nil {
				say("noise")
				time.Sleep(2 * time.Second)
			}
		}}}
		began := time.Now()
		_, err := box.Start(t.Context(), newJob("c", "true"), &recorder{then: func() error { time.Sleep(time.Minute); return nil }})
		is(t, err, guest.ErrSilent)
		undecided(t, err)
		equal(t, "time to notice", time.Since(began), time.Minute+16*time.Second)
	})
}

func TestQuietCommandSendsHeartbeats(t *testing.T) {
	s := setup(t)
	s.before = func(c *providers.Command) error {
		c.Env[wire.Prefix+"BEAT"] = "50"
		beats := 0
		c.Stdout = io.MultiWriter(c.Stdout, writerFunc(func(p []byte) {
			if beats += strings.Count(string(p), ":h;"); beats >= 3 {
				s.write("go", "")
			}
		}))
		return nil
	}
	end, _ := s.run(newJob("c", untilGo))
	equal(t, "status", end.Status, events.StatusExited)
}

type writerFunc func([]byte)

func (f writerFunc) Write(p []byte) (int, error) { f(p); return len(p), nil }

func BenchmarkTrue(b *testing.B) {
	s := setup(b)
	var bare time.Duration
	for i := 0; b.Loop(); i++ {
		s.run(newJob(fmt.Sprint("c", i), "true"))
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
		s.run(newJob(fmt.Sprint("c", i), "yes"))
		must(b, exec.Command("rm", "-r", fmt.Sprint(s.home, "/.sandmeter/c", i)).Run())
	}
}
