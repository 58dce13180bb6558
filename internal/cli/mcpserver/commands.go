package mcpserver

import (
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/sandmeter/sandmeter/client"
	"github.com/sandmeter/sandmeter/internal/events"
)

const (
	// defaultExcerpt is about a thousand tokens of each stream.
	defaultExcerpt = 4 << 10
	// defaultWait is less than the minute after which hosts commonly give up on a call.
	defaultWait = 45 * time.Second
	cancelLimit = 10 * time.Second
)

const execDescription = `Run a bash command line in the sandbox, and get its exit code and output. Each call is a new login shell in the home ` +
	`folder: files stay, but cd and variables do not. There is no terminal, so pass flags such as -y and avoid pagers and editors. Of long output you get ` +
	`the start and the end, and the path of a file with all of it. A command that is still running after 45 seconds is not killed: you get its id, ` +
	`for status and cancel. Start servers with background: true.`

type execArgs struct {
	Command      string            `json:"command" jsonschema:"The bash command line."`
	Cwd          string            `json:"cwd,omitempty" jsonschema:"Folder to run in. By default the home folder."`
	Env          map[string]string `json:"env,omitempty" jsonschema:"Environment variables for this command."`
	TimeoutMS    *int64            `json:"timeout_ms,omitempty" jsonschema:"The command is killed after this long, also in the background. By default 600000 (10 minutes); at most 86400000."`
	RunAs        string            `json:"run_as,omitempty" jsonschema:"user (the default) or root."`
	Background   bool              `json:"background,omitempty" jsonschema:"Answer as soon as it has started, with an id for status and cancel."`
	Stdin        string            `json:"stdin,omitempty" jsonschema:"Text for standard input, up to 512 KiB."`
	StdinBase64  string            `json:"stdin_base64,omitempty" jsonschema:"Bytes for standard input, instead of stdin."`
	ExcerptBytes *int64            `json:"excerpt_bytes,omitempty" jsonschema:"The most to show of each of stdout and stderr, from 256 to 65536. By default 4096."`
	WaitMS       *int64            `json:"wait_ms,omitempty" jsonschema:"How long to wait for the end before answering that it is still running. By default 45000."`
}

func (a execArgs) command() (command client.Command, wait time.Duration, err error) {
	timeout, timeoutErr := number("timeout_ms", a.TimeoutMS, 0, 1, events.MaxTimeout.Milliseconds())
	excerpt, excerptErr := number("excerpt_bytes", a.ExcerptBytes, defaultExcerpt, events.MinExcerptBytes, events.MaxInlineOutput)
	waitMS, waitErr := number("wait_ms", a.WaitMS, defaultWait.Milliseconds(), 0, events.MaxTimeout.Milliseconds())
	stdin, stdinErr := base64.StdEncoding.DecodeString(a.StdinBase64)
	if stdinErr != nil || (a.Stdin != "" && a.StdinBase64 != "") {
		stdinErr = invalid("stdin_base64 must be padded standard base64, and not be given beside stdin")
	}
	return client.Command{
		Line: a.Command, Cwd: a.Cwd, Env: a.Env, Timeout: time.Duration(timeout) * time.Millisecond, RunAs: client.RunAs(a.RunAs),
		Stdin: append(stdin, a.Stdin...), ExcerptBytes: excerpt,
	}, time.Duration(waitMS) * time.Millisecond, errors.Join(timeoutErr, excerptErr, waitErr, stdinErr)
}

func (s *Server) exec(ctx context.Context, args execArgs) (reply answer, err error) {
	command, wait, err := args.command()
	if err != nil {
		return nil, err
	}
	err = s.hold.use(ctx, func(session *client.Session) (err error) {
		command.ID = client.NewID()
		if args.Background {
			reply, err = s.startBackground(ctx, session, command)
		} else {
			reply, err = s.runForeground(ctx, session, command, wait)
		}
		return err
	})
	return reply, err
}

func (s *Server) startBackground(ctx context.Context, session *client.Session, command client.Command) (answer, error) {
	result, err := session.Background(ctx, command)
	if err != nil {
		return nil, err
	}
	if result.Exec.Status != client.StatusRunning {
		return describeEnd(command.ID, result.Exec), nil
	}
	s.jobs.followBackground(s.life, session, command.ID, int(command.ExcerptBytes))
	return say("id: %s\nstatus: running\nCall status with this id as target_id for its output and exit code, or cancel to stop it. Its output is also in %s/stdout and stderr.",
		command.ID, result.Exec.OutputDir), nil
}

func (s *Server) runForeground(ctx context.Context, session *client.Session, command client.Command, wait time.Duration) (answer, error) {
	command.KeepRunning = true
	j := s.jobs.follow(s.life, command.ID, int(command.ExcerptBytes), func(ctx context.Context, to client.Output) (*client.Result, error) {
		return session.Exec(ctx, command, to)
	})
	select {
	case <-j.done:
		if j.result == nil || j.result.Exec == nil {
			return nil, j.err
		}
		return describeEnd(command.ID, j.result.Exec), nil
	case <-time.After(max(wait, time.Second)): // even the shortest wait lets a refusal arrive
		return describeRunning(command.ID, j), nil
	case <-ctx.Done():
		// The host gave up, and the model will never learn the id. At our own end, the release kills it.
		limit, cancel := context.WithTimeout(s.life, cancelLimit)
		defer cancel()
		_, err := session.Cancel(limit, command.ID)
		return nil, errors.Join(context.Cause(ctx), err)
	}
}

const statusDescription = `See how a command from exec stands: its latest output while it runs, and its exit code once it has ended. ` +
	`Give wait_ms to wait for the end, rather than calling again and again. It never starts or stops anything.`

type statusArgs struct {
	TargetID string `json:"target_id" jsonschema:"The id that exec gave."`
	WaitMS   *int64 `json:"wait_ms,omitempty" jsonschema:"Wait up to this long for the end, at most 60000. By default 0. Hosts may give up on more than 45000."`
}

func (s *Server) status(ctx context.Context, args statusArgs) (answer, error) {
	waitMS, err := number("wait_ms", args.WaitMS, 0, 0, events.MaxStatusWait.Milliseconds())
	if err != nil {
		return nil, err
	}
	j := s.jobs.find(args.TargetID)
	result, err := s.hold.client.Status(ctx, s.hold.userID, args.TargetID, time.Duration(waitMS)*time.Millisecond)
	switch {
	case err != nil:
		return nil, err
	case result.Status.Error != nil:
		return nil, result.Status.Error
	case result.Exec != nil:
		return describeEnd(args.TargetID, result.Exec), nil
	case result.Status.State == client.CommandRunning:
		return describeRunning(args.TargetID, j), nil
	case result.Status.State == client.CommandNotStarted:
		return say("id: %s\nstatus: not_started\nNo command with this id has begun. It is still queued, or the id is not one that exec gave.", args.TargetID), nil
	}
	return say("id: %s\nstatus: %s", args.TargetID, result.Status.State), nil
}

const cancelDescription = `Kill a running command from exec, with the processes that it started.`

type cancelArgs struct {
	TargetID string `json:"target_id" jsonschema:"The id that exec gave."`
}

func (s *Server) cancel(ctx context.Context, args cancelArgs) (answer, error) {
	status, err := s.hold.client.Cancel(ctx, s.hold.userID, args.TargetID)
	return say("id: %s\nstatus: %s", args.TargetID, status), err
}

// whyEnded explains each end that has no exit code.
var whyEnded = map[client.Status]string{
	client.StatusTimedOut:       "It was killed at its timeout. Give a larger timeout_ms if it needs longer.",
	client.StatusOutputLimit:    "It was killed for printing more than 64 MiB. Send its output to a file.",
	client.StatusBudgetExceeded: "It was killed because the budget or the user's monthly limit is spent. Do not try again: tell the user.",
}

func describeEnd(id string, exec *client.ExecResult) answer {
	var b strings.Builder
	fmt.Fprintf(&b, "id: %s\nstatus: %s\n", id, exec.Status)
	if exec.ExitCode != nil {
		fmt.Fprintf(&b, "exit_code: %d\n", *exec.ExitCode)
	}
	if why := whyEnded[exec.Status]; why != "" {
		fmt.Fprintln(&b, why)
	}
	section(&b, "stdout", exec.Stdout)
	section(&b, "stderr", exec.Stderr)
	if exec.Truncated {
		fmt.Fprintf(&b, "--- cut short ---\nAll of it is in %[1]s/stdout (%[2]d bytes) and %[1]s/stderr (%[3]d bytes). Use read_file, or grep them with exec.\n",
			exec.OutputDir, exec.StdoutBytes, exec.StderrBytes)
	}
	return answer{b.String()}
}

// describeRunning takes a nil job for a command that another process started.
func describeRunning(id string, j *job) answer {
	var b strings.Builder
	fmt.Fprintf(&b, "id: %s\nstatus: running\nCall status with this id as target_id and a wait_ms to wait for its end, or cancel to stop it.\n", id)
	soFar := func(name string, t *tail) {
		text, size := t.read()
		if size > int64(len(text)) {
			name = fmt.Sprintf("the last %d of %d bytes of %s", len(text), size, name)
		}
		section(&b, name+" so far", strings.ToValidUTF8(text, "\ufffd"))
	}
	if j != nil {
		soFar("stdout", &j.stdout)
		soFar("stderr", &j.stderr)
	}
	return answer{b.String()}
}

func section(b *strings.Builder, title, text string) {
	if text != "" {
		fmt.Fprintf(b, "--- %s ---\n%s\n", title, strings.TrimSuffix(text, "\n"))
	}
}
