package guest_test

import (
	"crypto/rand"
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/sandmeter/sandmeter/internal/events"
)

func TestCommandRunsOnceWhateverTheProfileDoes(t *testing.T) {
	s := setup(t)
	for i, profile := range []string{
		"exec sh", "exec bash --noprofile", "exit", "exit 1", "set -e; false", "read -r line", "cat", "cd /",
		"exec env -i sh", "exec 2>/dev/null; exec sh", `unset "${!SMGUEST_@}"`, "exec 9<&- 10<&- 3<&-", "exec bash -l", "exec env -i sleep 300",
		"trap : EXIT; exec sh",
	} {
		s.write(".bash_profile", "export A=exported\n"+profile+"\n")
		job := s.job(fmt.Sprint("c", i), `echo >>runs; echo "hi $A $B $(cat)"; exit 3`)
		job.Env, job.Stdin = events.Env{"B": "env"}, []byte("touch typed\n")
		end, got := s.run(job)
		equal(t, profile, fmt.Sprint(end.ExitCode, got.text.String(), len(s.read("runs"))), fmt.Sprint(3, "hi exported env touch typed\n", i+1))
	}
	equal(t, "the input was run", s.exists("typed"), false)
}

func TestBackgroundCommandRunsAfterAProfileThatNeverGivesItsShellBack(t *testing.T) {
	s := setup(t)
	s.write(".bash_profile", "exec bash -l\n")
	job := s.job("c", "touch up; exit 3")
	s.detach(job)
	end, err := s.follow(job)
	must(t, err)
	equal(t, "code", end.ExitCode, 3)
}

// The supervisor looks every 200 ms. However seldom it gets to, it must leave these shells alone.
func TestProfileThatIsSlowOrHandsOnItsArgumentsIsReadOnce(t *testing.T) {
	s := setup(t)
	for i, profile := range []string{"sleep 0.3", `exec bash -c "sleep 0.3; $BASH_EXECUTION_STRING"`} {
		s.write(".bash_profile", "echo >>read; "+profile+"\n")
		end, _ := s.run(s.job(fmt.Sprint("c", i), "exec sleep 0.3"))
		equal(t, profile, fmt.Sprint(end.ExitCode, len(s.read("read"))), fmt.Sprint(0, i+1))
	}
}

func TestCommandThatWipesOurTracesIsNotRunAgain(t *testing.T) {
	s := setup(t)
	job := s.job("c", `echo >>runs; rm -rf "$SANDMETER_SPOOL"; exec sh`)
	s.run(job)
	equal(t, "runs", s.read("runs"), "\n")
}

func TestCancelDuringAProfileRunsNothing(t *testing.T) {
	s := setup(t)
	s.write(".bash_profile", "touch up; sleep 300; exec sh\n")
	job := s.job("c", "touch ran")
	ended := make(chan events.Status, 1)
	go func() { end, _ := s.Start(s.ctx, job, &recorder{}); ended <- end.Status }()
	s.await("the profile runs", func() bool { return s.exists("up") })
	s.write(".bash_profile", "")
	_, err := s.Kill(s.ctx, job.Ref, events.StatusCancelled)
	must(t, err)
	equal(t, "status", <-ended, events.StatusCancelled)
	equal(t, "ran", s.exists("ran"), false)
}

func TestCommandFindsNothingOfOurs(t *testing.T) {
	s := setup(t)
	name := "absent-" + rand.Text()
	s.run(s.job("a", "echo TODO | tee f"))
	// This is what pgrep -f reads.
	_, got := s.run(s.job("b", `grep -r TODO .; ls -A; for p in /proc/[0-9]*; do mapfile -d '' a <$p/cmdline; [[ ${a[*]} == *`+name+`* ]] && echo "${a[*]}"; done 2>/dev/null`))
	equal(t, "output", got.text.String(), "./f:TODO\nf\n")
}

func TestProfileThatExportsEverythingDoesNotExportTheCommand(t *testing.T) {
	s := setup(t)
	s.write(".bash_profile", "set -a\n")
	_, got := s.run(s.job("c", "env | grep -c 'needle\\|SMGUEST'"))
	equal(t, "variables of ours", got.text.String(), "0\n")
}

func TestPIDOfOneProgramIsItsOwn(t *testing.T) {
	s := setup(t)
	pid := s.detach(s.job("c", `sh -c 'echo $$ >pid; touch up; sleep 300'`))
	equal(t, "pid", s.read("pid"), fmt.Sprintln(pid))
}

func TestSyntaxErrorIsReportedOnce(t *testing.T) {
	s := setup(t)
	for i, command := range []string{"if", "echo (", "echo 'a", "done now"} {
		end, got := s.run(s.job(fmt.Sprint("c", i), command))
		equal(t, command, fmt.Sprint(end.ExitCode, strings.Count(got.text.String(), "unexpected")), "2 1")
	}
}

func TestLargestInputArrivesAndIsNotKept(t *testing.T) {
	s := setup(t)
	job := s.job("c", "cat >copy")
	job.Stdin = make([]byte, events.MaxStdinBytes)
	_, _ = rand.Read(job.Stdin)
	s.run(job)
	equal(t, "the copy is the same", s.read("copy") == string(job.Stdin), true)
	kept, err := os.ReadDir(s.spool + "/c")
	must(t, err)
	equal(t, "files in the spool", fmt.Sprint(kept), "[- exit_code - stderr - stdout]")
}
