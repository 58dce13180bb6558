package guest_test

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/guest"
)

// typed opens a terminal, lets script type into it, and gives the shell's exit code.
func (s *sandbox) typed(job guest.Job, script func(typeIn func(string))) int {
	s.t.Helper()
	terminal, err := s.Box.OpenTerminal(s.ctx, job, events.TerminalSize{Cols: 80, Rows: 24})
	must(s.t, err)
	var code int
	ended := make(chan error, 1)
	go func() {
		var err error
		code, err = terminal.Stream(s.ctx, &strings.Builder{})
		ended <- err
	}()
	script(func(text string) { must(s.t, terminal.Input(s.ctx, []byte(text))) })
	select {
	case err = <-ended:
	case <-s.ctx.Done():
		s.t.Fatal("the terminal did not end")
	}
	must(s.t, errors.Join(err, terminal.Close(s.ctx)))
	return code
}

func TestLongLinesReachATerminalWhole(t *testing.T) {
	s := setup(t)
	long := strings.Repeat("0123456789", 900)
	s.write(".bash_profile", "touch reading; "+untilGo)
	s.typed(s.job("t", ""), func(typeIn func(string)) {
		s.await("the profile runs", func() bool { return s.exists("reading") })
		typeIn("echo " + long[:3000])
		typeIn(long[3000:] + " >early\n")
		s.write("go", "")
		s.await("the shell has run the line", func() bool { return s.read("early") != "" })
		typeIn("echo " + long + " >prompted; head -1 >gathered; exit\n")
		s.await("head reads", func() bool { return s.exists("gathered") })
		typeIn(long + "\n")
	})
	for _, name := range []string{"early", "prompted", "gathered"} {
		equal(t, fmt.Sprintf("%s, of %d bytes, is whole", name, len(s.read(name))), s.read(name) == long+"\n", true)
	}
}

func TestTerminalIsUTF8AndEndsWithItsShell(t *testing.T) {
	s := setup(t)
	s.env = []string{"LANG="}
	code := s.typed(s.job("t", ""), func(typeIn func(string)) {
		typeIn("locale charmap >charmap; env -i setsid -f sh -c 'touch up; exec sleep 999'; until [ -e up ]; do sleep 0.05; done; exit 5\n")
	})
	equal(t, "result", fmt.Sprint(code, s.read("charmap")), "5UTF-8\n")
}

func TestTerminalKeepsEnvAndCwdWhenItsProfileExecs(t *testing.T) {
	s := setup(t)
	s.write(".bash_profile", "exec sh")
	s.write("work/f", "")
	job := s.job("t", "")
	job.Cwd, job.Env = "work", events.Env{"A": "3"}
	equal(t, "code", s.typed(job, func(typeIn func(string)) { typeIn("[ -e f ] && exit $A; exit 1\n") }), 3)
}
