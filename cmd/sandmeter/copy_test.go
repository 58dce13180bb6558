package main

import (
	"os"
	"strings"
	"testing"

	"github.com/sandmeter/sandmeter/client"
	"github.com/sandmeter/sandmeter/internal/test/testenv"
	"github.com/sandmeter/sandmeter/internal/test/testenv/rig"
)

// script runs bash in a new folder, with the program as the function "sandmeter".
func (d *machine) script(text string) *testenv.Process {
	d.Helper()
	return d.ends(testenv.Start(d.T, "/bin/bash", d.env, "-ec", `cd "$1"; sandmeter() { "$0" "$@"; }; `+text, d.binary, d.TempDir()), 0)
}

func TestCopyAndStandardInput(t *testing.T) {
	d, _ := deployed(t)
	copies := d.script(`mkdir -p src/sub back; echo one >src/sub/f; echo 'echo two' >tool; chmod +x tool
		sandmeter cp -w task -r src :work
		sandmeter cp -w task tool :work
		sandmeter run -w task 'work/tool; ln -s /etc work/out'
		sandmeter cp -w task -r :work back
		sandmeter cp -w task :work/sub/f copy
		find back | sort; cat copy`)
	d.equal("the copies", copies.Stdout(), "two\nback\nback/work\nback/work/sub\nback/work/sub/f\nback/work/tool\none\n")
	d.shows(copies.Stderr(), "copied 2 files, 13 B", `left out 1.*"out"`)
	d.shows(d.do(1, "cp", "-w", "task", ":work", d.TempDir()).Stderr(), "-r copies it")
	d.shows(d.do(1, "cp", ":work", d.TempDir()).Stderr(), "not_found")
	d.shows(d.do(2, "cp", "a", "b").Stderr(), "one path must be")
	d.shows(d.do(2, "run", "-w", "", "true").Stderr(), "--workspace needs a name")
	d.shows(d.do(2, "run", "-w", "a b", "true").Stderr(), "workspace must be")

	sums := strings.Split(d.script(`head -c 1200K /dev/urandom >big; cksum <big
		sandmeter run -i --cwd / -- cksum <big
		printf small | sandmeter run -i 'cat; ls -A .cache'`).Stdout(), "\n")
	d.equal("the large input's checksum", sums[1], sums[0])
	d.equal("the small input, and what is left", sums[2], "small")
}

func TestPsAndLimitUnderShippedPermissions(t *testing.T) {
	d := setup(t)
	as := testenv.ShippedNATS(t, "../../deploy/nats.conf")
	rig.New(t, rig.Options{NATSURL: as("consumer")}).Consumer(onMIOSA)
	agent, operator := d.with("NATS_URL="+as("agent")), d.with("NATS_URL="+as("consumer"))
	d.equal("an idle deployment", operator.do(0, "ps").Stdout(), "Nothing is running.\n")

	sleeper := d.await(agent.start("run", "-u", "ada", "-w", "task", "-l", "org=acme", "echo started; sleep 600"), "started")
	testenv.Eventually(t, "the command to be listed", func() bool { return strings.Contains(operator.do(0, "ps").Stdout(), "exec") })
	for _, ps := range []*testenv.Process{operator.do(0, "ps"), operator.do(0, "ps", "-u", "ada"), agent.do(0, "ps", "-u", "ada")} {
		d.shows(ps.Stdout(), `^ada +miosa:\S+ +task +running`, `^ada +\S+ +task +\$0\.0*[1-9]\d* +org=acme$`, `^ada +\S+ +exec `)
	}
	d.equal("another user's", agent.do(0, "ps", "-u", "eve").Stdout(), "Nothing is running.\n")
	d.shows(agent.do(1, "ps").Stderr(), "give -u USER")

	d.shows(agent.do(0, "limit", "-u", "ada").Stdout(), "has no limit")
	d.shows(agent.do(2, "limit", "-u", "ada", "lots").Stderr(), "must be dollars")
	d.shows(operator.do(1, "limit", "-u", "ada", "5").Stderr(), "an agent's credentials")
	d.shows(agent.do(0, "limit", "-u", "ada", client.Micros(1).USD()).Stdout(), `reached the limit of \$0.000001`)
	d.shows(d.ends(sleeper, 125).Stderr(), "monthly limit")
	d.shows(agent.do(0, "limit", "-u", "ada", "default").Stdout(), "has no limit")
}

func TestEveryProgramHasAVersion(t *testing.T) {
	d := setup(t)
	for _, program := range []string{"sandmeter", "consumer", "settler"} {
		p := testenv.Start(t, testenv.Build(t, program), append(d.env, "ACK_WAIT=nonsense", "LOG_LEVEL=nonsense"), "--version")
		d.shows(d.ends(p, 0).Stdout(), `\A`+program+` (v\d\S+|\(devel\))\n\z`)
	}
}

func TestMCPRefusesStandIns(t *testing.T) {
	d := setup(t)
	d.shows(d.do(2, "mcp").Stderr(), "--stand-ins")
	if _, err := os.Stat(d.home); err == nil {
		t.Error("a stack was started")
	}
}
