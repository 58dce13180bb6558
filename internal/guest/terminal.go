package guest

import (
	"cmp"
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sandmeter/sandmeter/client/shell"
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
	if a.kind != wire.Done || len(a.fields) != 1 {
		return nil, a.failure("cwd")
	}
	// A provider's terminals need not have the $SANDMETER_SPOOL that its execs have.
	spool, err := hex.DecodeString(a.fields[0])
	if err != nil {
		return nil, b.abandonTerminal(ctx, job.Ref, wire.ErrDamaged)
	}

	args := b.newCall(wire.OpTerminal, job.Root).args
	args.set("SPOOL", string(spool))
	for _, name := range []string{"ID", "ATTEMPT", "PLACE", "TIMEOUT"} {
		args.set(name, stage.args.get(name))
	}
	script := exports(args) + "; exec bash -c " + shell.Quote(runProgram)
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

	typing sync.Mutex
	// line counts the bytes typed since the last end of a line.
	line int
}

const (
	// longLine is under the 4,095 bytes past which Linux drops the rest of a line,
	// while a terminal gathers lines: before its shell has started, or under cat.
	longLine = 4000
	// handOver is Ctrl-D, which within a line passes on what has been typed so far.
	// A line editor that takes over meanwhile ignores it.
	handOver = 4
)

// Input breaks up a long line if the terminal would otherwise cut it.
func (t *terminal) Input(ctx context.Context, data []byte) error {
	t.typing.Lock()
	defer t.typing.Unlock()
	broken, line := breakLines(data, t.line)
	if len(broken) > len(data) {
		c := t.box.newCall(wire.OpLineMode, t.ref.Root)
		if err := c.args.setRef(t.ref); err != nil {
			return err
		}
		a, err := t.box.run(ctx, c)
		if err != nil {
			return err
		}
		if !slices.Equal(a.fields, []string{"0"}) {
			data = broken
		}
	}
	t.line = line
	return t.Terminal.Input(ctx, data)
}

// breakLines puts handOver into every long line. It takes and gives the length of the open line.
func breakLines(data []byte, line int) ([]byte, int) {
	broken := make([]byte, 0, len(data)+len(data)/longLine+1)
	for _, key := range data {
		broken = append(broken, key)
		line++
		switch {
		case key == '\n' || key == '\r' || key == handOver:
			line = 0
		// After a key that erases, the line may be empty, and Ctrl-D would end the input.
		case line >= longLine && key >= ' ' && key != 0x7f:
			broken, line = append(broken, handOver), 0
		}
	}
	return broken, line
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
