package guest_test

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/guest"
	"github.com/sandmeter/sandmeter/internal/providers"
)

// shell runs a script in the home, behind the guest's back.
func (s *sandbox) shell(script string) string {
	s.t.Helper()
	out, err := s.command(s.ctx, "cd && "+script).CombinedOutput()
	if err != nil {
		s.t.Fatalf("%s: %v: %s", script, err, out)
	}
	return string(out)
}

// olderJob is a job of a session whose spool is still ~/.sandmeter.
func (s *sandbox) olderJob(id, command string) guest.Job {
	if !s.exists(".sandmeter") {
		s.write(".sandmeter/.v1/claims/epoch", "e0\n")
	}
	job := s.job(id, command)
	job.Epoch = "e0-" + bootID()
	return job
}

func TestSpoolIsPrivateUnderVarTmpOrElseInHome(t *testing.T) {
	s := setupTools(t)
	s.env = append(s.env, "SANDMETER_SPOOL=")
	dirOf := func(id string) string {
		job := s.job(id, "true")
		job.Epoch = s.probe().Epoch
		end, _ := s.run(job)
		return filepath.Dir(end.Dir)
	}
	spool := dirOf("a")
	if !strings.HasPrefix(spool, "/var/tmp/sandmeter-") {
		t.Fatalf("the spool is %s", spool)
	}
	defer os.RemoveAll(spool) //nolint:errcheck // only tidying
	info, err := os.Stat(spool)
	must(t, err)
	equal(t, "mode", info.Mode().Perm(), 0o700)
	equal(t, "home has a spool", s.exists(".sandmeter"), false)

	// Somebody else's link has the name, and cannot be moved.
	s.write("bin/mv", "#!/bin/sh\ncase $* in *unusable*) exit 1;; esac; exec /bin/mv \"$@\"")
	must(t, errors.Join(os.RemoveAll(spool), os.Symlink(s.spool, spool)))
	equal(t, "the last resort", dirOf("b"), s.home+"/.sandmeter")
}

func TestAttemptIsLookedForOnlyInItsOwnSpool(t *testing.T) {
	s := setup(t)
	older := s.olderJob("c", "echo >>runs; exit 4")
	end, _ := s.run(older)
	equal(t, "folder", end.Dir, s.home+"/.sandmeter/c")
	for _, epoch := range []string{older.Epoch, ""} {
		older.Epoch = epoch
		end, err := s.follow(older)
		must(t, err)
		equal(t, "code", end.ExitCode, 4)
	}
	_, err := s.follow(s.olderJob("unsent", ""))
	is(t, err, guest.ErrNotStarted)

	// This is the epoch of a disk that was too full to make one.
	unproven := s.job("d", "")
	unproven.Epoch = "set-"
	_, err = s.follow(unproven)
	is(t, err, guest.ErrLost)
}

func TestKillSessionReachesEverySpool(t *testing.T) {
	s := setup(t)
	const command = "touch up; sleep 300"
	older, newer := s.detach(s.olderJob("a", command)), s.detach(s.job("b", command))
	must(t, s.KillSession(s.ctx, "s", events.StatusCancelled))
	equal(t, "alive", alive(older) || alive(newer), false)
	equal(t, "an older consumer would see the mark", s.exists(".sandmeter/.v1/closed/s"), true)
	must(t, os.RemoveAll(s.home+"/.sandmeter"))
	for _, late := range []guest.Job{s.olderJob("c", "true"), s.job("d", "true")} {
		_, err := s.Start(s.ctx, late, &recorder{})
		is(t, err, guest.ErrNotStarted)
	}
}

func TestEarlierCopyOfTheSpoolProvesNothing(t *testing.T) {
	s := setup(t)
	for folder, job := range map[string]guest.Job{"../spool": s.job("c", "true"), ".sandmeter": s.olderJob("c", "true")} {
		s.shell("cp -a " + folder + " copy")
		s.run(job)
		s.shell("rm -r " + folder + " && cp -a copy " + folder + " && rm -r copy")
		s.await("its supervisor has left", func() bool { _, err := s.follow(job); return err != nil })
		_, err := s.follow(job)
		is(t, err, guest.ErrLost)
	}
}

func TestOlderSpoolGoesWithItsLastCommand(t *testing.T) {
	s := setupTools(t)
	s.run(s.olderJob("c", "true"))
	s.write(spooled+"the operator's/file", "")
	s.probe()
	equal(t, "kept while it is recent", s.exists(".sandmeter/c/stdout"), true)
	s.shell(`find .sandmeter ../spool/the* -exec touch -d '50 hours ago' {} + && rm ../spool/.v1/swept`)
	s.probe()
	equal(t, "what is left", fmt.Sprint(s.exists(".sandmeter"), s.exists(spooled+"the operator's/file")), "false true")
}

func TestRemovedHomeIsMended(t *testing.T) {
	s := setupTools(t)
	s.unprivileged()
	disk := filepath.Dir(s.home)
	must(t, os.Chmod(disk, 0o777))
	for i, use := range []func() error{
		func() error { _, err := s.Probe(s.ctx); return err },
		func() error { _, err := s.Start(s.ctx, s.job("c", "true"), &recorder{}); return err },
		func() error { _, _, err := s.ListFiles(s.ctx, "~"); return err },
	} {
		must(t, os.RemoveAll(s.home))
		must(t, use())
		equal(t, fmt.Sprint("home after use ", i), s.exists("."), true)
	}

	// As in /home, where only root can make a folder.
	must(t, errors.Join(os.RemoveAll(s.home), os.Chmod(disk, 0o555)))
	defer func() { must(t, os.Chmod(disk, 0o755)) }()
	s.write(spooled+"sudo", "#!/bin/sh\nexit 1")
	s.env = []string{"PATH=" + s.spool + ":/usr/bin:/bin"}
	_, err := s.Probe(s.ctx)
	is(t, err, guest.ErrUnfit)
	s.before = func(c *providers.Command) error {
		if c.Root {
			return os.Chmod(disk, 0o777)
		}
		return nil
	}
	end, _ := s.run(s.job("d", "exit 3"))
	equal(t, "code once root has helped", end.ExitCode, 3)
}

func TestScriptGetsItsArgumentsAndGivesItsBytes(t *testing.T) {
	s := setup(t)
	s.write(".profile", "exit 9")
	var out strings.Builder
	script := guest.Script{Text: `printf '%s\0\377' "$A $PWD $SPOOL $STAGING"`, Env: map[string]string{"A": "it's\n$(x)"}, Stdout: &out, Timeout: time.Minute}
	must(t, s.RunScript(s.ctx, script))
	equal(t, "output", out.String(), "it's\n$(x) "+s.home+" "+s.spool+" /tmp\x00\xff")

	failed, _ := errors.AsType[*guest.ScriptError](s.RunScript(s.ctx, guest.Script{Text: `echo no room 0 >&2; exit 4`}))
	equal(t, "failure", fmt.Sprint(failed), "a script in the sandbox ended with code 4: no room 0")
}
