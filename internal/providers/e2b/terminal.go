package e2b

import (
	"cmp"
	"context"
	"errors"
	"io"
	"sync/atomic"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/providers"
	"github.com/sandmeter/sandmeter/internal/providers/e2b/envd"
	"github.com/sandmeter/sandmeter/internal/providers/httpcall"
)

type terminal struct {
	*process
	hangUp context.CancelFunc
	// typing keeps input in order: each piece is a request of its own.
	typing httpcall.Turn
	// ended is set once the pid is known to be free, and so must not be signalled.
	ended atomic.Bool
}

// OpenTerminal implements [providers.Provider].
func (c *Client) OpenTerminal(ctx context.Context, id string, spec providers.TerminalSpec) (providers.Terminal, error) {
	const call = "terminal"
	life, hangUp := context.WithCancel(context.WithoutCancel(ctx))
	stop := context.AfterFunc(ctx, hangUp)
	p, err := c.start(life, call, id, spec.Root, &envd.StartRequest{
		Process: bash(spec.Script, map[string]string{"TERM": "xterm-256color", "LANG": "C.UTF-8"}),
		Pty:     pty(spec.Size),
	})
	// If ctx ended just as the script started, the caller still gets a terminal to close.
	stop()
	if err != nil {
		hangUp()
		if ctx.Err() != nil {
			return nil, httpcall.Amend(c.guest.BrokeOff(ctx, call, err), call, providers.Refused(err))
		}
		return nil, err
	}
	return &terminal{process: p, hangUp: hangUp, typing: httpcall.NewTurn()}, nil
}

func pty(size events.TerminalSize) *envd.PTY {
	return &envd.PTY{Size: &envd.PTY_Size{Cols: uint32(cmp.Or(size.Cols, 80)), Rows: uint32(cmp.Or(size.Rows, 24))}}
}

func (t *terminal) selector() *envd.Selector { return &envd.Selector{Pid: t.pid} }

func (t *terminal) Stream(ctx context.Context, output io.Writer) (int, error) {
	defer context.AfterFunc(ctx, t.hangUp)()
	defer t.close()
	code, err := t.follow(ctx, output, output)
	if err == nil {
		t.ended.Store(true)
	}
	return code, err
}

func (t *terminal) Input(ctx context.Context, data []byte) error {
	const call = "terminal input"
	if len(data) == 0 {
		return nil
	}
	if !t.typing.Take(ctx) {
		return t.client.guest.BrokeOff(ctx, call, nil)
	}
	defer t.typing.Release()
	return unary(ctx, t.client, call, t.sandboxID, t.client.process.input,
		&envd.SendInputRequest{Process: t.selector(), Input: &envd.SendInputRequest_Input{Pty: data}})
}

func (t *terminal) Resize(ctx context.Context, size events.TerminalSize) error {
	return unary(ctx, t.client, "resize terminal", t.sandboxID, t.client.process.update,
		&envd.UpdateRequest{Process: t.selector(), Pty: pty(size)})
}

// Close kills the script, which hanging up alone would leave running.
func (t *terminal) Close(ctx context.Context) error {
	t.hangUp()
	if t.ended.Load() {
		return nil
	}
	err := unary(ctx, t.client, "close terminal", t.sandboxID, t.client.process.signal,
		&envd.SendSignalRequest{Process: t.selector(), Signal: envd.Signal_SIGNAL_SIGKILL})
	if err != nil && !t.alreadyEnded(ctx, err) {
		return err
	}
	t.ended.Store(true)
	return nil
}

func (t *terminal) alreadyEnded(ctx context.Context, err error) bool {
	if errors.Is(err, providers.ErrNotRunning) {
		// A paused sandbox keeps its processes; a destroyed one does not.
		_, err = t.client.get(ctx, t.sandboxID)
	}
	e, ok := errors.AsType[*providers.Error](err)
	return ok && (e.Code == codeNoProcess || errors.Is(e, providers.ErrNotFound))
}
