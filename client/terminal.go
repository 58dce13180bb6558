package client

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/sandmeter/sandmeter/internal/events"
)

const (
	inputChunk = 16 << 10
	// terminalTimeout is longer than a consumer gives the provider for one request.
	terminalTimeout = 15 * time.Second
)

// TerminalOptions are those of [Session.Terminal]. All are optional.
type TerminalOptions struct {
	// Cols and Rows are 80 and 24 by default.
	Cols, Rows int
	Cwd        string
	Env        Env
	// Timeout is 1 hour by default, and at most 24.
	Timeout time.Duration
	RunAs   RunAs
}

// Terminal is an interactive shell. Close it when done.
type Terminal struct {
	client *Client
	id     string
	screen *io.PipeReader
	cancel context.CancelFunc
	typing sync.Mutex

	// done is closed once result and err are set.
	done   chan struct{}
	result *Result
	err    error
}

// Terminal opens a shell, and returns once it takes input. ctx governs only the opening.
func (s *Session) Terminal(ctx context.Context, o TerminalOptions) (*Terminal, error) {
	command := &events.Terminal{
		InSandbox: s.inSandbox(),
		Process:   events.Process{Cwd: o.Cwd, Env: o.Env, TimeoutMS: millis(o.Timeout), RunAs: o.RunAs},
	}
	if o.Cols != 0 {
		command.Cols = &o.Cols
	}
	if o.Rows != 0 {
		command.Rows = &o.Rows
	}
	k, err := s.client.newCall(command, command.Timeout())
	if err = errors.Join(err, context.Cause(ctx)); err != nil {
		return nil, err
	}
	screen, w := io.Pipe()
	open, cancel := context.WithCancel(context.WithoutCancel(ctx))
	t := &Terminal{client: s.client, id: k.id, screen: screen, cancel: cancel, done: make(chan struct{})}
	ready := make(chan struct{})
	k.out = newOutput(k, Output{Stdout: unlessClosed{w}})
	k.out.started = sync.OnceFunc(func() { close(ready) })
	go func() {
		defer close(t.done)
		t.result, t.err = k.follow(open)
		if t.result != nil && t.result.OK && errors.Is(t.err, context.Canceled) {
			t.err = nil // Close asked for it
		}
		w.CloseWithError(t.err)
	}()

	select {
	case <-ready:
	case <-t.done:
		if t.err != nil {
			cancel()
			return nil, t.err
		}
	case <-ctx.Done():
		return nil, errors.Join(context.Cause(ctx), t.Close())
	}
	return t, nil
}

// unlessClosed discards what comes after Close.
type unlessClosed struct{ w *io.PipeWriter }

func (u unlessClosed) Write(p []byte) (int, error) {
	_, _ = u.w.Write(p) // fails only once the reader is closed
	return len(p), nil
}

// ID is the ID of the terminal's command.
func (t *Terminal) ID() string { return t.id }

// Read gives what the terminal prints, and io.EOF once the shell has ended.
func (t *Terminal) Read(p []byte) (int, error) { return t.screen.Read(p) }

// Write types raw input. Input that may have arrived is never sent again: the
// error is then [ErrOutcomeUnknown], and the terminal can still be used.
func (t *Terminal) Write(p []byte) (n int, err error) {
	t.typing.Lock()
	defer t.typing.Unlock()
	for chunk := range slices.Chunk(p, inputChunk) {
		if err := t.request(context.Background(), events.TerminalInputSubject(t.id), chunk); err != nil {
			return n, err
		}
		n += len(chunk)
	}
	return n, nil
}

// Resize changes the window's size.
func (t *Terminal) Resize(ctx context.Context, cols, rows int) error {
	size := events.TerminalSize{Cols: cols, Rows: rows}
	body, err := json.Marshal(size)
	if err = errors.Join(err, size.Validate()); err != nil {
		return err
	}
	return t.request(ctx, events.TerminalResizeSubject(t.id), body)
}

// Wait gives the result once the shell has ended and Read has given all its
// output. If ctx ends first, the terminal stays open.
func (t *Terminal) Wait(ctx context.Context) (*Result, error) {
	select {
	case <-t.done:
		return t.result, t.err
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
}

// Close ends the shell and discards unread output. It fails only if no result came.
func (t *Terminal) Close() error {
	t.cancel()
	_ = t.screen.Close() // always nil
	<-t.done
	if t.result == nil {
		return t.err
	}
	return nil
}

// request tries again only while it is certain that nobody got the request.
func (t *Terminal) request(ctx context.Context, subject string, body []byte) error {
	var outcome error
	err := t.client.retry(ctx, func() error {
		if t.ended() {
			outcome = ErrTerminalEnded
			return nil
		}
		if err := t.client.connected(); err != nil {
			return err
		}
		limit, cancel := context.WithTimeout(ctx, min(terminalTimeout, t.client.giveUpAfter))
		defer cancel()
		msg, err := t.client.nc.RequestWithContext(limit, subject, body)
		var reply events.TerminalReply
		switch {
		case errors.Is(err, nats.ErrNoResponders):
			// The result is not taken while output is unread, so done may be far off.
			if result, _, _ := t.client.read(ctx, events.StreamResults, query{Last: events.ResultSubject(t.id)}); result == nil {
				return fmt.Errorf("no consumer holds terminal %s: %w", t.id, err)
			}
			outcome = ErrTerminalEnded
		case err != nil || json.Unmarshal(msg.Data, &reply) != nil:
			outcome = errors.Join(events.Errorf(events.CodeOutcomeUnknown, "terminal %s did not confirm the request", t.id), context.Cause(ctx))
		case reply.Error != nil:
			outcome = reply.Error
		}
		return nil
	})
	return errors.Join(outcome, err)
}

func (t *Terminal) ended() bool {
	select {
	case <-t.done:
		return true
	default:
		return false
	}
}
