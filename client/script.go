package client

import (
	"context"
	_ "embed"
	"strings"

	"github.com/sandmeter/sandmeter/client/shell"
	"github.com/sandmeter/sandmeter/internal/events"
)

// The steps of a copy that run in the sandbox. The TypeScript client is generated with the same ones.
var (
	//go:embed scripts/replace.sh
	replaceScript string
	//go:embed scripts/pack.sh
	packScript string
	//go:embed scripts/unpack.sh
	unpackScript string
)

// exitNotFound is how a script says that its path does not exist.
const exitNotFound = 66

// script runs one of them, and turns every end but success into an error.
func (s *Session) script(ctx context.Context, script string, args ...string) (*Result, error) {
	result, err := s.Exec(ctx, Command{Line: "set -- " + shell.Join(args...) + "\n" + script, Timeout: events.MaxTimeout}, Output{})
	if err != nil {
		return result, err
	}
	complaint := strings.TrimSpace(result.Exec.Stderr)
	switch exec := result.Exec; {
	case exec.Status == StatusBudgetExceeded:
		return result, ErrBudgetExceeded
	case exec.ExitCode == nil:
		return result, events.Errorf(events.CodeOutcomeUnknown, "a step in the sandbox ended as %s, and may or may not have been done", exec.Status)
	case *exec.ExitCode == exitNotFound:
		return result, events.Errorf(events.CodeNotFound, "%.1000s", complaint)
	case *exec.ExitCode != 0:
		return result, events.Errorf(events.CodeInvalidCommand, "the sandbox refused: %.1000s", complaint)
	}
	return result, nil
}

// shellPath spells a file command's path for a script, which starts at home. No tool takes the result for an option.
func shellPath(name string) string {
	switch {
	case strings.HasPrefix(name, "/"):
		return name
	case name == "~" || strings.HasPrefix(name, "~/"):
		return "." + name[1:]
	}
	return "./" + name
}
