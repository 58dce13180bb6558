package conformance

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/guest"
	"github.com/sandmeter/sandmeter/internal/providers"
)

// awkward does harm wherever it is taken for shell code.
const awkward = "it's \"q\" $(touch ran) `touch ran` $HOME \\n * ; &\nжук 日本\n"

func everyByte(times int) string {
	var all [256]byte
	for i := range all {
		all[i] = byte(i)
	}
	return strings.Repeat(string(all[:]), times)
}

func checkBinaryOutput(ctx context.Context, t *trial) error {
	job := t.job(`f=$(printf '\\%03o' {0..255}); for i in {1..800}; do printf "$f"; done; printf "\377$f" >&2`)
	return t.expect(ctx, job, outcome{stdout: everyByte(800), stderr: "\xff" + everyByte(1)})
}

func checkSplitCharacter(ctx context.Context, t *trial) error {
	return t.expect(ctx, t.job(`printf '\342\202'; sleep 0.2; printf '\254'`), outcome{stdout: "€"})
}

func checkLineEnds(ctx context.Context, t *trial) error {
	job := t.job(`printf '\n\na\rb\r\n\n  c '; echo first >/dev/stderr; printf last >/dev/stderr`)
	return t.expect(ctx, job, outcome{stdout: "\n\na\rb\r\n\n  c ", stderr: "first\nlast"})
}

func checkLateOutput(ctx context.Context, t *trial) error {
	job := t.job(`echo early; sleep 0.3; echo late; echo failing >&2; exit 7`)
	var got transcript
	end, err := t.Start(ctx, job, &got)
	if err != nil {
		return err
	}
	return errors.Join(
		outcome{7, "early\nlate\n", "failing\n"}.compare(end, &got),
		t.expectFile(ctx, end.Dir+"/stdout", string(got.stdout)),
		t.expectFile(ctx, end.Dir+"/stderr", string(got.stderr)),
		t.expectFile(ctx, end.Dir+"/exit_code", "7\n"),
	)
}

// cutter is a provider whose streams end without an exit, in mid-frame.
type cutter struct {
	providers.Provider
	to   io.Writer
	left int
}

func (c cutter) Exec(ctx context.Context, id string, command providers.Command) (int, error) {
	c.to, command.Stdout = command.Stdout, &c
	return c.Provider.Exec(ctx, id, command)
}

func (c *cutter) Write(p []byte) (int, error) {
	n, err := c.to.Write(p[:min(len(p), c.left)])
	if c.left -= n; err == nil && c.left == 0 {
		err = io.ErrUnexpectedEOF
	}
	return n, err
}

func checkReattach(ctx context.Context, t *trial) error {
	job := t.job(`echo >>runs; seq 5000; until [ -e go ]; do sleep 0.1; done; seq 5001 9000; echo unseen >&2; touch gone; exit 7`)
	cut := t.Box
	cut.Provider = cutter{Provider: t.Provider, left: 9001}
	var got transcript
	if _, err := cut.Start(ctx, job, &got); err == nil || errors.Is(err, guest.ErrNotStarted) || errors.Is(err, guest.ErrLost) {
		return fmt.Errorf("a stream without an exit gave %s, want an error that leaves the command open", fmt.Sprint(err))
	}
	if _, err := t.WriteFile(ctx, t.dir+"/go", nil, nil); err != nil {
		return err
	}
	if err := t.awaitFile(ctx, t.dir+"/gone"); err != nil {
		return fmt.Errorf("the command did not outlive its stream: %w", err)
	}
	end, err := t.Follow(ctx, job.Ref, false, got.offsets(), &got)
	if err != nil {
		return fmt.Errorf("follow again: %w", err)
	}
	var want strings.Builder
	for i := range 9000 {
		fmt.Fprintln(&want, i+1)
	}
	return errors.Join(outcome{7, want.String(), "unseen\n"}.compare(end, &got), t.expectFile(ctx, t.dir+"/runs", "\n"))
}

func checkText(ctx context.Context, t *trial) error {
	cwd := t.dir + "/" + awkward
	if _, err := t.WriteFile(ctx, cwd+"/here", nil, nil); err != nil {
		return err
	}
	job := t.job(`printf '%s|' "$PWD" "$PATH" *; /usr/bin/printenv VALUE EMPTY; shopt -q login_shell`)
	job.Cwd, job.Env = cwd, events.Env{"VALUE": awkward, "EMPTY": "", "PATH": "/nowhere"}
	return t.expect(ctx, job, outcome{stdout: cwd + "|/nowhere|here|" + awkward + "\n\n"})
}

func checkLargest(ctx context.Context, t *trial) error {
	command := `printf %s "$A$B" | wc -c #`
	job := t.job(command + strings.Repeat("'", events.MaxCommandBytes-len(command)))
	job.Env = events.Env{"A": strings.Repeat("€", (events.MaxEnvBytes-1)/3), "B": strings.Repeat("'", events.MaxEnvBytes-1)}
	return t.expect(ctx, job, outcome{stdout: fmt.Sprintln(2*events.MaxEnvBytes - 2)})
}
