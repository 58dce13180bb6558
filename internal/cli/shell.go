package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"sync"
	"syscall"

	"golang.org/x/term"

	"github.com/sandmeter/sandmeter/client"
)

// resetScreen undoes what a full-screen program leaves on if it is cut off: the
// alternate screen, a hidden cursor, colours, mouse reports, bracketed paste and keypad modes.
const resetScreen = "\x1b[?1047l\x1b[?25h\x1b[0m\x1b[?1000l\x1b[?1002l\x1b[?1006l\x1b[?1004l\x1b[?2004l\x1b[?1l\x1b>\r\n"

// errEscaped is the cause of a shell that its user left by the escape.
var errEscaped = errors.New("left the shell")

type shellVerb struct {
	sessionFlags
	processFlags
}

func (shellVerb) Help() string {
	return `It finds or starts a stack as "run" does, and exits with the shell's code. Ctrl-C goes to the sandbox. If the sandbox hangs, press Enter, ~ and . to leave.`
}

func (v shellVerb) Run(ctx context.Context) error {
	if !term.IsTerminal(int(os.Stdin.Fd())) {
		return exit{exitUsage, errors.New("shell needs a terminal on standard input; in a script, use `sandmeter run`")}
	}
	options, err := v.options()
	if err = errors.Join(err, v.check()); err != nil {
		return exit{exitUsage, err}
	}
	return v.inSession(ctx, options, func(ctx context.Context, session *client.Session) error { return ending(v.open(ctx, session)) })
}

func (v shellVerb) open(ctx context.Context, session *client.Session) (*client.Result, error) {
	// Before the size is read, so that no change is missed.
	resized := make(chan os.Signal, 1)
	signal.Notify(resized, syscall.SIGWINCH)
	defer signal.Stop(resized)
	cols, rows := windowSize()
	remote, err := session.Terminal(ctx, client.TerminalOptions{Cols: cols, Rows: rows, Cwd: v.Cwd, Timeout: v.Timeout, RunAs: v.runAs()})
	if err != nil {
		return nil, err
	}
	note("a shell in %s; type exit to leave", session.Sandbox().Identity)
	result, err := attach(ctx, remote, resized)
	if err != nil {
		return result, err // the release that follows ends the shell
	}
	return result, remote.Close()
}

// windowSize gives zeros, which mean the default, for a terminal that has no size.
func windowSize() (cols, rows int) {
	cols, rows, _ = term.GetSize(int(os.Stdin.Fd()))
	return max(cols, 0), max(rows, 0)
}

// attach joins our terminal to the remote one until that ends or ctx does, and restores ours.
func attach(ctx context.Context, remote *client.Terminal, resized <-chan os.Signal) (result *client.Result, err error) {
	cooked, err := term.MakeRaw(int(os.Stdin.Fd()))
	if err != nil {
		return nil, fmt.Errorf("put the terminal in raw mode: %w", err)
	}
	defer func() {
		if (result == nil || result.Exec == nil || result.Exec.ExitCode == nil) && term.IsTerminal(int(os.Stdout.Fd())) {
			fmt.Print(resetScreen)
		}
		_ = term.Restore(int(os.Stdin.Fd()), cooked) // fails only if the terminal has gone
	}()
	var wg sync.WaitGroup
	defer wg.Wait()
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	wg.Go(func() { followWindow(ctx, remote, resized) })

	// Nothing can interrupt a read of a terminal or a write to it, so these end with the process at the latest.
	keys, shown := make(chan []byte, 1024), make(chan error, 1)
	go func() { cancel(readKeys(ctx, os.Stdin, keys)) }()
	go sendKeys(ctx, remote, keys)
	go func() {
		_, err := io.Copy(untilDone{ctx, os.Stdout}, remote)
		shown <- err
	}()
	select {
	case err := <-shown:
		if errors.Is(err, syscall.EPIPE) {
			return nil, err
		}
		result, err = remote.Wait(ctx)
		if ctx.Err() == nil {
			return result, err
		}
	case <-ctx.Done():
	}
	return nil, context.Cause(ctx)
}

func followWindow(ctx context.Context, remote *client.Terminal, resized <-chan os.Signal) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-resized:
			if cols, rows := windowSize(); cols > 0 && rows > 0 {
				_ = remote.Resize(ctx, cols, rows) // a terminal that has ended shows in its output
			}
		}
	}
}

// readKeys reads apart from sending, so that the escape works while the sandbox hangs.
func readKeys(ctx context.Context, keyboard io.Reader, keys chan<- []byte) error {
	escape := escapeFilter{lineStart: true}
	for buf := make([]byte, 4096); ; {
		n, err := keyboard.Read(buf)
		typed, escaped := escape.filter(buf[:n])
		switch {
		case escaped:
			return errEscaped
		case err != nil:
			return fmt.Errorf("the terminal was closed: %w", err)
		}
		select {
		case keys <- typed:
		case <-ctx.Done():
			return nil
		}
	}
}

func sendKeys(ctx context.Context, remote io.Writer, keys <-chan []byte) {
	for {
		select {
		case <-ctx.Done():
			return
		case typed := <-keys:
			// What was typed during one round trip goes in the next.
			for range len(keys) {
				typed = append(typed, <-keys...)
			}
			if len(typed) > 0 {
				_, _ = remote.Write(typed) // lost keys show as a missing echo
			}
		}
	}
}

// escapeFilter finds "~." at the start of a line, as ssh does. Unlike ssh it
// holds nothing back, so the tilde itself is typed.
type escapeFilter struct{ lineStart, tilde bool }

func (e *escapeFilter) filter(keys []byte) (typed []byte, escaped bool) {
	for _, key := range keys {
		if e.tilde && key == '.' {
			return nil, true
		}
		e.tilde, e.lineStart = e.lineStart && key == '~', key == '\r' || key == '\n'
	}
	return append([]byte(nil), keys...), false
}

// untilDone keeps late output off a terminal that has been given back.
type untilDone struct {
	ctx context.Context
	w   io.Writer
}

func (u untilDone) Write(p []byte) (int, error) {
	if err := u.ctx.Err(); err != nil {
		return 0, err
	}
	return u.w.Write(p)
}
