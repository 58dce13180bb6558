package guest_test

import (
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/guest"
)

const findSupervisor = `read _ _ _ supervisor _ </proc/$PPID/stat; `

// alive counts a zombie as dead.
func alive(pid int) bool {
	stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	return err == nil && !strings.Contains(string(stat), ") Z ")
}

func TestFirstReasonWinsAndLastWordsArrive(t *testing.T) {
	s := setup(t)
	job := s.job("c", `trap 'echo bye; touch termed' TERM; touch up; while :; do read -t 0.05 <> <(:); done`)
	s.detach(job)
	first := make(chan error, 1)
	go func() { first <- s.KillSession(s.ctx, "s", events.StatusBudgetExceeded) }()
	s.await("the stop is recorded", func() bool { return strings.Contains(s.read(claims+"c.a"), "stop") })
	status, err := s.Kill(s.ctx, job.Ref, events.StatusCancelled)
	must(t, errors.Join(err, <-first))
	equal(t, "the second kill", status, events.CancelAlreadyEnded)
	got := &recorder{}
	end, err := s.Follow(s.ctx, job.Ref, false, guest.Offsets{}, got)
	must(t, err)
	equal(t, "status", end.Status, events.StatusBudgetExceeded)
	equal(t, "exit_code", s.read(spooled+"c/exit_code"), "137\n")
	equal(t, "output", got.text.String(), s.read(spooled+"c/stdout"))
}

func TestKillSessionSparesOtherSessions(t *testing.T) {
	s := setup(t)
	other := s.job("other", `touch up; sleep 300`)
	other.Session = "s-2"
	ended, spared := s.detach(other), s.detach(s.job("c", other.Command))
	must(t, s.KillSession(s.ctx, "s-2", events.StatusCancelled))
	equal(t, "its own is alive", alive(ended), false)
	equal(t, "the other is alive", alive(spared), true)
}

func TestKillSparesAProcessThatReusedThePID(t *testing.T) {
	s := setup(t)
	bystander := s.command(s.ctx, "exec sleep 300")
	must(t, bystander.Start())
	defer func() { _, _ = bystander.Process.Kill(), bystander.Wait() }()
	s.write(claims+"c.a", fmt.Sprintf("claim t s %s %[2]d 1\nrun %[2]d 1\npid %[2]d 1 %[2]d term\n", bootID(), bystander.Process.Pid))
	status, err := s.Kill(s.ctx, s.job("c", "").Ref, events.StatusCancelled)
	must(t, err)
	equal(t, "status", status, events.CancelAlreadyEnded)
	equal(t, "the bystander is alive", alive(bystander.Process.Pid), true)
}

func TestKilledSupervisorLosesTheOutcomeButNotTheKill(t *testing.T) {
	s := setup(t)
	job := s.job("c", findSupervisor+`echo $$ >pid; kill -9 $supervisor; sleep 300`)
	_, err := s.Start(s.ctx, job, &recorder{})
	is(t, err, guest.ErrLost)
	_, err = s.follow(job)
	is(t, err, guest.ErrLost)
	status, err := s.Kill(s.ctx, job.Ref, events.StatusCancelled)
	must(t, err)
	equal(t, "status", status, events.CancelCancelled)
	equal(t, "it is alive", exec.Command("bash", "-c", `read _ _ state _ </proc/$0/stat && [ $state != Z ]`, strings.TrimSpace(s.read("pid"))).Run() == nil, false)
}

func TestKillWakesASuspendedSupervisor(t *testing.T) {
	s := setup(t)
	job := s.job("c", findSupervisor+`kill -STOP $supervisor; touch up; kill -STOP $$`)
	s.detach(job)
	_, err := s.Kill(s.ctx, job.Ref, events.StatusTimedOut)
	must(t, err)
	end, err := s.follow(job)
	must(t, err)
	equal(t, "status", end.Status, events.StatusTimedOut)
}

func TestTerminalEndsWithoutItsConsumer(t *testing.T) {
	for name, c := range map[string]struct {
		timeout time.Duration
		end     func(*sandbox) error
	}{
		"session": {time.Hour, func(s *sandbox) error { return s.KillSession(s.ctx, "s", events.StatusCancelled) }},
		"timeout": {time.Millisecond, func(*sandbox) error { return nil }},
	} {
		t.Run(name, func(t *testing.T) {
			s := setup(t)
			job := s.job("t", "")
			job.Timeout = c.timeout
			terminal, err := s.Box.OpenTerminal(s.ctx, job, events.TerminalSize{Cols: 80, Rows: 24})
			must(t, err)
			must(t, terminal.Input(s.ctx, []byte("exec 9>held; flock 9; nohup sleep 300 & touch up; sleep 300\n")))
			s.await("the shell works or has ended", func() bool {
				return s.exists("up") || strings.Contains(s.read(claims+"t.a"), "end ")
			})
			must(t, c.end(s))
			_, err = terminal.Stream(s.ctx, io.Discard)
			must(t, err)
			must(t, exec.Command("flock", "-n", s.home+"/held", "true").Run())
		})
	}
}
