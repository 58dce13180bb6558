package conformance

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/providers"
)

// shell is an open terminal whose output is being read.
type shell struct {
	providers.Terminal
	screen
	ended chan struct{}
	code  int
	err   error
}

// say types a line and waits for its reply. Replies are computed, so that the
// echo of the line is not taken for one.
func (s *shell) say(ctx context.Context, line, reply string) error {
	if err := s.Input(ctx, []byte(line)); err != nil {
		return fmt.Errorf("type %q: %w", line, err)
	}
	return s.await(ctx, reply)
}

func (t *trial) withShell(ctx context.Context, use func(*shell) error) error {
	if !t.facts.Terminal {
		return ErrNotOffered
	}
	job := t.job("")
	job.Env = events.Env{"VALUE": "it's $(text)", "PATH": "/usr/bin:/bin:/chosen"}
	terminal, err := t.OpenTerminal(ctx, job, events.TerminalSize{Cols: 91, Rows: 27})
	if err != nil {
		return err
	}
	s := &shell{Terminal: terminal, screen: screen{changed: make(chan struct{}, 1)}, ended: make(chan struct{})}
	go func() {
		defer close(s.ended)
		s.code, s.err = terminal.Stream(ctx, &s.screen)
	}()
	err = errors.Join(use(s), terminal.Close(ctx))
	<-s.ended
	return err
}

func checkTerminal(ctx context.Context, t *trial) error {
	return t.withShell(ctx, func(s *shell) error {
		if err := s.say(ctx, `echo "$VALUE|$PATH|$PWD|$(stty size)"`+"\n", "it's $(text)|/usr/bin:/bin:/chosen|"+t.dir+"|27 91"); err != nil {
			return err
		}
		// Resized under a command: while bash draws a prompt it reads the size and writes it back, which can undo a resize.
		if err := s.say(ctx, `echo narrow$((1+1)); until [ "$(stty size)" = "40 120" ]; do sleep 0.1; done; echo wide$((1+1))`+"\n", "narrow2"); err != nil {
			return err
		}
		if err := s.Resize(ctx, events.TerminalSize{Cols: 120, Rows: 40}); err != nil {
			return err
		}
		if err := s.await(ctx, "wide2"); err != nil {
			return err
		}
		// The process to interrupt prints for itself, since a shell can drop a signal that comes just before it executes one.
		if err := s.say(ctx, `echo asleep$((1+1)) >asleep; tail -f asleep`+"\n", "asleep2"); err != nil {
			return err
		}
		if err := errors.Join(s.say(ctx, "\x03", "^C"), s.say(ctx, "echo code$?\n", "code130"), s.Input(ctx, []byte("exit 9\n"))); err != nil {
			return err
		}
		<-s.ended
		if s.err == nil && s.code != 9 {
			return fmt.Errorf("the shell exited with %d, want 9", s.code)
		}
		return s.err
	})
}

func checkTerminalClose(ctx context.Context, t *trial) error {
	if err := t.withShell(ctx, func(s *shell) error {
		return s.say(ctx, strings.ReplaceAll(strings.ReplaceAll(family, "&\n", "& "), "\n", "; ")+"sleep 300\n", "born2")
	}); err != nil {
		return err
	}
	return t.expectFamilyGone(ctx)
}
