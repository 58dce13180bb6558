package miosa

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"io"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/sandmeter/sandmeter/client/shell"
	"github.com/sandmeter/sandmeter/internal/providers"
)

// MIOSA's sources disagree on an exec's env: it may arrive whole, be ignored, or
// have its values capped. So the shell line checks what arrived before it runs
// anything, and if that is not all, the variables are sent again in the line.
// The field comes first because a shell line is more likely to be logged.

const (
	// maxShellLine leaves room under the kernel's 128 KiB for one argument.
	maxShellLine   = 120 << 10
	scriptVariable = "SANDMETER_SCRIPT"
)

var shellName = regexp.MustCompile(`^[A-Za-z_]\w*$`)

// Exec implements [providers.Provider]. It wakes a paused sandbox, as MIOSA does for any exec.
func (c *Client) Exec(ctx context.Context, id string, command providers.Command) (int, error) {
	if err := cmp.Or(c.caller.CheckID(callExec, id), c.caller.CheckScript(callExec, command.Script, command.Env)); err != nil {
		return -1, err
	}
	line, env := shellLine(command)
	if len(env) == 0 {
		return c.exec(ctx, id, execRequest{Command: line}, command)
	}
	longest := int64(1)
	for _, value := range env {
		longest = max(longest, int64(len(value)))
	}
	failure := error(c.caller.Unsent(callExec, providers.ErrInvalid, "env_too_large"))
	if lost := c.envLostAt.Load(); lost == 0 || longest < lost {
		alarm := &alarm{word: "env-not-whole-" + rand.Text()}
		watched := command
		watched.Stdout, watched.Stderr = alarm.watch(command.Stdout), alarm.watch(command.Stderr)
		code, err := c.exec(ctx, id, execRequest{Command: checkEnv(env, alarm.word) + line, Env: env}, watched)
		switch {
		case errors.Is(err, providers.ErrInvalid) && providers.Refused(err):
			failure = err
		case !alarm.raised():
			return code, err
		}
	}
	if line = exportEnv(env) + line; len(line) > maxShellLine {
		return -1, failure
	}
	code, err := c.exec(ctx, id, execRequest{Command: line}, command)
	if lost := c.envLostAt.Load(); err == nil && (lost == 0 || longest < lost) {
		c.envLostAt.Store(longest)
	}
	return code, err
}

// shellLine calls bash by name, since MIOSA's own shell may be any POSIX one. Bash
// replaces that shell, which takes the line out of the sandbox's process list.
func shellLine(command providers.Command) (line string, env map[string]string) {
	line = "exec bash -c " + shell.Quote(command.Script) + " </dev/null"
	if len(line) <= maxShellLine {
		return line, command.Env
	}
	// Quoting can make a script four times as long. A variable needs none.
	env = map[string]string{scriptVariable: command.Script}
	maps.Copy(env, command.Env)
	return `exec env -u ` + scriptVariable + ` bash -c "$` + scriptVariable + `" </dev/null`, env
}

// checkEnv ends the shell with a word unless every value has its full length,
// which one shell counts in bytes and another in characters.
func checkEnv(env map[string]string, word string) string {
	var found, inBytes, inRunes strings.Builder
	for _, name := range shellNames(env) {
		found.WriteString("${#" + name + "}.")
		inBytes.WriteString(strconv.Itoa(len(env[name])) + ".")
		inRunes.WriteString(strconv.Itoa(utf8.RuneCountInString(env[name])) + ".")
	}
	return "case ." + found.String() + " in ." + inBytes.String() + "|." + inRunes.String() + ") ;; *) echo " + word + " >&2; exit 1;; esac; "
}

func exportEnv(env map[string]string) string {
	var line strings.Builder
	for _, name := range shellNames(env) {
		line.WriteString("export " + name + "=" + shell.Quote(env[name]) + "; ")
	}
	return line.String()
}

// shellNames leaves out the names that a shell cannot read or set.
func shellNames(env map[string]string) []string {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(env)), func(name string) bool { return !shellName.MatchString(name) })
}

// alarm listens for checkEnv's word, which proves that the script did not run:
// a script cannot guess it. It is near the start of the output, if anywhere.
type alarm struct {
	word  string
	heard []byte
}

func (a *alarm) watch(out io.Writer) io.Writer {
	if out == nil {
		return a
	}
	return io.MultiWriter(a, out)
}

func (a *alarm) Write(p []byte) (int, error) {
	const start = 4 << 10
	a.heard = append(a.heard, p[:min(len(p), start-len(a.heard))]...)
	return len(p), nil
}

// raised ignores line ends, which MIOSA may add between the pieces of a stream.
func (a *alarm) raised() bool {
	return bytes.Contains(bytes.ReplaceAll(a.heard, []byte("\n"), nil), []byte(a.word))
}
