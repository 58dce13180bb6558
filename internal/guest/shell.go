package guest

import (
	"regexp"

	"github.com/sandmeter/sandmeter/internal/events"
)

// setup is what a shell runs between its profile and the user's first command.
// A command's shell takes its token and its input: see op_supervise.sh.
func setup(env events.Env) string {
	return `[[ ! ${SMGUEST_TOKEN-} ]] || builtin read -r _ <"$SMGUEST_TOKEN" || builtin exit 126; ` +
		`[[ ! ${SMGUEST_INPUT-} ]] || command exec <"$SMGUEST_INPUT" || builtin exit 126; ` +
		`builtin cd -- "$SMGUEST_CWD" || builtin exit 126; ` +
		`[[ ! ${SMGUEST_TOKEN-} ]] || { BASH_EXECUTION_STRING=${SMGUEST_COMMAND-}; builtin export -n BASH_EXECUTION_STRING; }; ` +
		`builtin unset "${!SMGUEST_@}"; ` + exports(env)
}

// maxInLine bounds a command that is sent twice, in the line and beside it.
const maxInLine = 4 << 10

var (
	// oneProgram matches words with no operator, redirection or substitution among them.
	oneProgram = regexp.MustCompile(`^([\w ./:=,@%+~-]|'[^']*'|"[^"$\\` + "`" + `]*")+$`)
	keyword    = regexp.MustCompile(`^ *(case|coproc|do|done|elif|else|esac|fi|for|function|if|in|select|then|time|until|while|eval|source|\.)( |$)`)
)

// shellLine is the argument of "bash -l -c", which every process can read. The
// command stays out of it, or "pkill -f server; server" would kill its own
// shell. The exception is one program with its arguments: bash then becomes
// that program, so the pid that we report is the program's own.
func shellLine(setupVariables, command string) string {
	line := `builtin eval "` + setupVariables + `"; `
	if len(command) <= maxInLine && oneProgram.MatchString(command) && !keyword.MatchString(command) {
		return line + command
	}
	return line + `builtin eval -- "$BASH_EXECUTION_STRING"`
}
