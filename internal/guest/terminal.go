package guest

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/guest/wire"
	"github.com/sandmeter/sandmeter/internal/providers"
)

// terminalGrace lets the caller's own timeout come first, since a terminal's
// stream cannot say why it ended.
const terminalGrace = 2 * time.Second

// OpenTerminal starts an interactive shell, which is claimed like a command so
// that Kill and KillSession end it and its jobs. job.Command is not used.
func (b Box) OpenTerminal(ctx context.Context, job Job, size events.TerminalSize) (providers.Terminal, error) {
	job.Command, job.Timeout = "", cmp.Or(job.Timeout, events.DefaultTerminalTimeout)+terminalGrace
	stage := b.newCall(wire.OpStage, job.Root)
	if err := stage.args.setJob(job); err != nil {
		return nil, err
	}
	a, err := b.run(ctx, stage)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", ErrNotStarted, err)
	}
	if a.kind != wire.Done {
		return nil, a.failure("cwd")
	}

	args := b.newCall(wire.OpTerminal, job.Root).args
	for _, name := range []string{"ID", "ATTEMPT", "TIMEOUT"} {
		args.set(name, stage.args.get(name))
	}
	script := exports(args) + "; exec bash -c " + quote(runProgram)
	opened, err := b.Provider.OpenTerminal(ctx, b.ID, providers.TerminalSpec{Script: script, Root: job.Root, Size: size})
	if err != nil {
		return nil, b.abandonTerminal(ctx, job.Ref, fmt.Errorf("open a terminal: %w", err))
	}
	return &terminal{Terminal: opened, box: b, ref: job.Ref}, nil
}

// abandonTerminal removes the staged environment, and ends a shell that opened unseen.
func (b Box) abandonTerminal(ctx context.Context, ref Ref, cause error) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 5*time.Second)
	defer cancel()
	if status, _ := b.Kill(ctx, ref, events.StatusCancelled); status == events.CancelNotStarted {
		return fmt.Errorf("%w: %w", ErrNotStarted, cause)
	}
	return unstarted(cause)
}

type terminal struct {
	providers.Terminal
	box    Box
	ref    Ref
	killed atomic.Bool
}

// Close kills first, because a provider ends only the process that it started.
func (t *terminal) Close(ctx context.Context) error {
	var err error
	if !t.killed.Load() {
		_, err = t.box.Kill(ctx, t.ref, events.StatusCancelled)
		t.killed.Store(err == nil)
	}
	return errors.Join(err, t.Terminal.Close(ctx))
}
