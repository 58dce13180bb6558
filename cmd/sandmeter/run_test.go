package main

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/sandmeter/sandmeter/internal/stack/standin"
	"github.com/sandmeter/sandmeter/internal/test/testenv"
	"github.com/sandmeter/sandmeter/internal/test/testenv/rig"
)

// deployed is a machine whose NATS_URL names a running consumer.
func deployed(t *testing.T) (*machine, *rig.Rig) {
	d := setup(t)
	r := rig.New(t, rig.Options{})
	r.Consumer(onMIOSA)
	return d.with("NATS_URL=" + r.NATSURL()), r
}

func TestRunOnADeployment(t *testing.T) {
	d, r := deployed(t)
	line := d.do(7, "run", `mkdir 'a b'; printf 'out\0\377'; printf err >&2; exit 7`)
	d.equal("stdout", line.Stdout(), "out\x00\xff")
	d.shows(line.Stderr(), `\Aerr\nsandmeter: cost \$0\.\d+ for \S+ on miosa:\S+\n\z`)

	words := d.do(0, "run", "--", "printf", "[%s]", "a b", "", "it's", "$(id)", "*", "--user", "--", "~")
	d.equal("the words", words.Stdout(), "[a b][][it's][$(id)][*][--user][--][~]")
	d.shows(d.do(127, "run", "--", "if", "true").Stderr(), "if: command not found")
	flags := d.with("PASSED=on").do(0, "run", "--cwd", "a b", "-e", "A=1,2;x=y", "-e", "PASSED", `echo "${PWD##*/} $A $PASSED"`)
	d.equal("cwd and env", flags.Stdout(), "a b 1,2;x=y on\n")

	d.shows(d.do(0, "run", "--provider", "e2b", "true").Stderr(), "the files of miosa:", "on e2b:")
	d.shows(d.do(124, "run", "--timeout", "200ms", "sleep 600").Stderr(), "timed out")
	d.shows(d.do(125, "run", "--budget", "0.00003", "sleep 600").Stderr(), "budget")
	d.shows(d.do(125, "run", "--cwd", "absent", "true").Stderr(), "not_found", "cost")

	sleeper := d.await(d.start("run", "echo started; sleep 600"), "started")
	sleeper.Interrupt()
	d.shows(d.ends(sleeper, 130).Stderr(), "cost", "interrupted")
	piped := testenv.Start(t, "/bin/bash", d.env, "-c", `"$0" run 'while echo y; do sleep 0.05; done; sleep 600' | head -1; exit $PIPESTATUS`, d.binary)
	d.shows(d.ends(piped, 141).Stderr(), "cost")
	testenv.Eventually(t, "the commands to end in the sandbox", func() bool { return len(r.MIOSA.Processes(r.MIOSA.Sandboxes()[0].ID)) == 0 })
	if _, err := os.Stat(d.home); err == nil {
		t.Error("a local stack was started although NATS_URL is set")
	}
}

// The command that starts the stack ends first, and must not wait for the other.
func TestTwoRunsShareAStack(t *testing.T) {
	d, _, e2b := setup(t).providers()
	first := d.await(d.start("run", "echo started; until [ -e second ]; do sleep 0.05; done"), "started")
	second := d.start("run", "touch second; until [ -e finish ]; do sleep 0.05; done; echo done")
	d.ends(first, 0)
	d.shows(d.do(1, "up").Stderr(), "is using")

	d.must(os.WriteFile(filepath.Join(e2b.Home(e2b.Sandboxes()[0].ID), "finish"), nil, 0o644))
	d.equal("the second's output", d.ends(second, 0).Stdout(), "done\n")
	d.nothingIsLeft()
	if made := e2b.Sandboxes(); len(made) != 1 || made[0].State != standin.StatePaused {
		t.Fatalf("want one sandbox, paused; got %+v", made)
	}
}

func TestRunsStartedTogether(t *testing.T) {
	d := setup(t)
	var runs []*testenv.Process
	for range 3 {
		runs = append(runs, d.start("run", "echo hello"))
	}
	for _, run := range runs {
		d.equal("stdout", d.ends(run, 0).Stdout(), "hello\n")
	}
	d.nothingIsLeft()
}

func TestAKilledRunLeavesNoStack(t *testing.T) {
	d := setup(t)
	d.await(d.start("run", "echo started; sleep 600"), "started").Kill()
	testenv.Eventually(t, "the stack to stop", func() bool { return len(d.processes()) == 0 })
}
