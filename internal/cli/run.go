package cli

import (
	"context"
	"errors"
	"io"
	"os"
	"slices"
	"strings"
	"unicode/utf8"

	"golang.org/x/term"

	"github.com/sandmeter/sandmeter/client"
	"github.com/sandmeter/sandmeter/client/shell"
)

type runVerb struct {
	sessionFlags
	processFlags
	Stdin   bool     `group:"Options" short:"i" help:"Read standard input to its end, and give it to the command."`
	Command []string `arg:"" passthrough:"partial" help:"A program and its arguments or, given as one argument, a bash command line."`
}

func (runVerb) Help() string {
	return `It uses NATS_URL, else a running "sandmeter up", else a stack started for this command, which takes the settings of "up". It exits with the command's code.

    sandmeter run -- ls -l
    sandmeter run 'echo hello > note && wc -c note'
    sandmeter run -i -- wc -l < data.csv`
}

func (v runVerb) Run(ctx context.Context) error {
	words := v.Command
	if words[0] == "--" {
		words = words[1:]
	}
	line := commandLineOf(words)
	switch {
	case strings.TrimSpace(line) == "":
		return exit{exitUsage, errors.New("give a command, as in: sandmeter run -- uname -a")}
	case !argumentsAreText():
		return exit{exitUsage, errors.New(`an argument is not UTF-8; write such bytes as $'\xff' in a command line`)}
	}
	options, err := v.options()
	if err = errors.Join(err, v.check()); err != nil {
		return exit{exitUsage, err}
	}
	var in input
	if v.Stdin {
		// Before there is a session, so that waiting for a slow pipe costs nothing.
		if in, err = readInput(ctx, os.Stdin); err != nil {
			return exit{exitNoStatus, err}
		}
		defer in.close()
	}
	return v.inSession(ctx, options, func(ctx context.Context, session *client.Session) error {
		stdout, stderr := &lineWatcher{w: os.Stdout}, &lineWatcher{w: os.Stderr}
		result, err := in.exec(ctx, session, client.Command{Line: line, Cwd: v.Cwd, Timeout: v.Timeout, RunAs: v.runAs()},
			client.Output{Stdout: stdout, Stderr: stderr})
		// Our notes start on a line of their own, which a terminal's ^C has spoilt too.
		if stderr.midLine || (stdout.midLine || ctx.Err() != nil) && term.IsTerminal(int(os.Stdout.Fd())) {
			_, _ = os.Stderr.WriteString("\n")
		}
		return ending(result, err)
	})
}

// argumentsAreText matters because the parser replaces bytes that are not UTF-8, so another command or file would be used.
func argumentsAreText() bool {
	return !slices.ContainsFunc(os.Args[1:], func(arg string) bool { return !utf8.ValidString(arg) })
}

func commandLineOf(words []string) string {
	if len(words) == 1 {
		return words[0]
	}
	return shell.Join(words...)
}

// lineWatcher knows whether what went through it ended a line.
type lineWatcher struct {
	w       io.Writer
	midLine bool
}

func (l *lineWatcher) Write(p []byte) (int, error) {
	if len(p) > 0 {
		l.midLine = p[len(p)-1] != '\n'
	}
	return l.w.Write(p)
}
