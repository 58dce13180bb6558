package guest_test

import (
	"errors"
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/guest"
)

func TestStartFollowAndKillAgreeOnWhetherItRan(t *testing.T) {
	s := setup(t)
	var races sync.WaitGroup
	for i := range 12 {
		races.Go(func() {
			job := s.job(fmt.Sprint("c", i), fmt.Sprint("echo >>ran", i))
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
	s.run(s.job("c", `echo old; exit 1`))
	job := s.job("c", `ls ../spool/c`)
	job.Attempt = "b"
	_, got := s.run(job)
	equal(t, "output", got.text.String(), "stderr\nstdout\n")
}

func TestRemovedSpoolNeverMeansNotStarted(t *testing.T) {
	s := setup(t)
	job := s.job("c", `rm -rf "$SANDMETER_SPOOL"; echo done; exit 5`)
	end, got := s.run(job)
	equal(t, "result", fmt.Sprint(end.ExitCode, got.text.String()), "5done\n")
	s.await("its supervisor has left", func() bool { _, err := s.follow(job); return errors.Is(err, guest.ErrLost) })
	_, err := s.Kill(s.ctx, job.Ref, events.StatusCancelled)
	is(t, err, guest.ErrLost)
	_, err = s.Start(s.ctx, job, &recorder{})
	is(t, err, guest.ErrLost)
	end, _ = s.run(s.job("next", "exit 3"))
	equal(t, "a later command's code", end.ExitCode, 3)
}

func TestCommandThatRemovedTheSpoolCanStillBeFollowedAndKilled(t *testing.T) {
	s := setup(t)
	const command = `echo kept; rm -rf "$SANDMETER_SPOOL"; touch up; sleep 300`
	job := s.job("c", command)
	s.detach(job)
	got := &recorder{then: func() error { _, err := s.Kill(s.ctx, job.Ref, events.StatusCancelled); return err }}
	end, err := s.Follow(s.ctx, job.Ref, false, guest.Offsets{}, got)
	must(t, err)
	equal(t, "result", fmt.Sprint(end.Status, got.text.String()), "cancelledkept\n")

	pid := s.detach(s.job("d", command))
	must(t, s.KillSession(s.ctx, "s", events.StatusCancelled))
	equal(t, "alive after its session", alive(pid), false)
}

func TestMissingClaimProvesNothingAfterAReboot(t *testing.T) {
	s := setup(t)
	job := s.job("c", "true")
	job.Epoch = strings.TrimSuffix(s.epoch, bootID()) + "another-boot"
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
		s.write(claims+id+".a", claim)
		s.write(spooled+id+"/stdout", "")
		s.write(spooled+id+"/stderr", "")
		_, err := s.follow(s.job(id, ""))
		is(t, err, guest.ErrLost)
	}
	equal(t, "a record was run", s.exists("sprung"), false)

	job := s.job("cut", "echo output")
	s.run(job)
	s.write(spooled+"cut/stdout", "")
	_, err := s.Follow(s.ctx, job.Ref, false, guest.Offsets{Stdout: 3}, &recorder{})
	is(t, err, guest.ErrLost)
}

func TestClaimWhoseMakerDiedIsCalledOff(t *testing.T) {
	s := setup(t)
	s.write(claims+"c.a", "claim t s "+bootID()+" 4194304 1\n")
	_, err := s.follow(s.job("c", ""))
	is(t, err, guest.ErrNotStarted)
}

func TestAttemptIsCalledOffEvenIfNoByteCanBeWritten(t *testing.T) {
	s := setup(t)
	s.before = noRoom
	job := s.job("c", "touch ran")
	_, err := s.Start(s.ctx, job, &recorder{})
	invalid(t, err, "cannot be written")
	_, err = s.follow(job)
	is(t, err, guest.ErrNotStarted)
	s.before = nil
	_, err = s.Start(s.ctx, job, &recorder{})
	is(t, err, guest.ErrNotStarted)
	equal(t, "ran", s.exists("ran"), false)
}
