package guest_test

import (
	"bytes"
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"strings"
	"testing"

	"github.com/sandmeter/sandmeter/internal/events"
)

var (
	firstSeed = flag.Uint64("seed", 1, "the first seed of TestSameAsPlainBash")
	seeds     = flag.Uint64("seeds", 32, "how many seeds TestSameAsPlainBash tries")
)

// The pieces of which a case is composed. Each gives the same output every time.
var (
	profiles = []string{
		"", "echo welcome; echo warning >&2", "export A=profile; B=unexported; PATH=$PATH:/opt/x", "set -u", "set -o pipefail", "set -a", "set -C",
		"umask 027", "shopt -s expand_aliases; alias cat='cat -n'", "cat() { command cat -E \"$@\"; }", "cd() { echo cd; }; eval() { echo eval; }",
		"trap 'echo bye $?' EXIT", "trap '' TERM", "exec 2>&1", "exec 3>&1 9>/dev/null", "IFS=:", "return 4; echo never", "false", "if broken",
		"exec > >(tr a-z A-Z)", "sleep 0.01 &", "ulimit -n 200",
	}
	sources = []string{
		"echo one two", `printf 'a\0b\377\n'`, "seq 3000", `echo "${A-none} ${B-none} $# $0 $-"`, "cat", "head -c 5", "yes | head -2", "umask", "trap",
		"cat <<E\n$((6 * 7)) 'q'\nE\n:", "cat <<<'here'", "(cat <(echo in) <(echo side))", "ls -A /proc/self/fd", "echo $LINENO", "absent-program",
		"(echo sub; exit 3)", "sh -c 'echo child; exit 9'", "cat /dev/stdin", "env | cut -d= -f1 | grep -v 'SANDMETER_TAG\\|OLDPWD' | sort", "echo $PWD",
	}
	plumbing = []string{
		"%s", "%s", "{ %s; } | rev 2>&1 | wc -c", "{ %s; } >&2", "{ %s; } 2>&1", "{ %s; } >/dev/null", "{ %s; } >>/dev/stderr", "{ %s; } >|/dev/stdout",
		"{ %s; } >|f; wc -c <f", "{ %s; } > >(cksum); wait $!", "{ { %s; } & wait $!; }", "x=$(%s | tr -d '\\0'); echo \"${#x}\"", "{ %s; } </dev/null",
		"! { %s; }", "f() { %s; }; f", "for i in 1 2; do %s; done", "{ %s; } 3>&1 1>&2 2>&3",
	}
	joints  = []string{"; ", " && ", " || ", "\n"}
	openers = []string{
		"", "", "", "set -e; ", "trap 'echo err $?' ERR; ", "trap 'echo exit $?' EXIT; ", "trap 'echo term' TERM; ", "exec 2>&1; ",
		"exec > >(sleep 0.05; cksum); ", "exec </dev/null; ", "# comment\n",
	}
	endings = []string{
		"", "", "; exit 3", "; exit 256", "; false", "; kill -TERM $$", "; kill -KILL $$", "; kill -INT $$", "; exec sh -c 'exit 5'",
		"; exec >&- 2>&-; exit 6", "; (while kill -0 $$ 2>&-; do sleep 0.05; done; echo late) & exit 2",
		"; sleep 9 & kill -KILL $!; wait $! 2>/dev/null", "; : ${unset?is missing}", "; return",
	}
)

type shellCase struct{ profile, command, stdin string }

func compose(seed uint64) shellCase {
	random := rand.New(rand.NewPCG(seed, 0))
	pick := func(from []string) string { return from[random.IntN(len(from))] }
	c := shellCase{profile: pick(profiles) + "\n", command: pick(openers), stdin: pick([]string{"", "typed\nlines\n"})}
	for i := range 1 + random.IntN(3) {
		if i > 0 {
			c.command += pick(joints)
		}
		c.command += strings.Replace(pick(plumbing), "%s", pick(sources), 1)
	}
	c.command += pick(endings)
	return c
}

// streams keeps the two streams apart.
type streams struct{ stdout, stderr bytes.Buffer }

func (*streams) Started(int, string) {}

func (s *streams) Output(stream events.OutputStream, _ int64, data []byte) error {
	if stream == events.Stderr {
		s.stderr.Write(data)
	} else {
		s.stdout.Write(data)
	}
	return nil
}

func (s *streams) describe(code int) string {
	return fmt.Sprintf("code %d, stdout %q, stderr %q", code, &s.stdout, &s.stderr)
}

// plainBash runs a case with nothing of ours around it.
func (s *sandbox) plainBash(c shellCase) string {
	var got streams
	// The outer shell turns a signal into a code, and keeps its own remark about that to itself.
	cmd := s.command(s.ctx, `cd; exec 3>&2 2>/dev/null; (exec bash -l -c "$1" 2>&3 3>&-); exit $?`)
	cmd.Args = append(cmd.Args, "bash", c.command)
	cmd.Stdout, cmd.Stderr = &got.stdout, &got.stderr
	if c.stdin != "" {
		s.write("../input", c.stdin)
		input, err := os.Open(s.home + "/../input")
		must(s.t, err)
		defer func() { _ = input.Close() }()
		cmd.Stdin = input
	}
	code, err := exitCode(cmd.Run())
	must(s.t, err)
	return got.describe(code)
}

// Try more with: go test ./internal/guest -run SameAsPlainBash -seeds 1000
func TestSameAsPlainBash(t *testing.T) {
	t.Parallel()
	for seed := *firstSeed; seed < *firstSeed+*seeds; seed++ {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			s, c := setup(t), compose(seed)
			s.write(".bash_profile", c.profile)
			want := s.plainBash(c)
			must(t, os.RemoveAll(s.home+"/f"))

			// Plain bash's reader waits for the pipes to close, however busy the machine is.
			s.args["GRACE"] = "60000"
			job, got := s.job("c", c.command), &streams{}
			job.Stdin = []byte(c.stdin)
			end, err := s.Start(s.ctx, job, got)
			must(t, err)
			if end.Status != events.StatusExited || got.describe(end.ExitCode) != want {
				t.Errorf("profile %q, command %q, stdin %q\n got %s, %.600s\nwant %.600s", c.profile, c.command, c.stdin, end.Status, got.describe(end.ExitCode), want)
			}
		})
	}
}
