package guest

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/sandmeter/sandmeter/client/shell"
	"github.com/sandmeter/sandmeter/internal/guest/wire"
	"github.com/sandmeter/sandmeter/internal/providers"
)

const (
	// briefLimit is how long a provider must let a program run that follows nothing.
	briefLimit = 2 * time.Minute
	// linger is how long a stream may stay open after its answer. Letting it
	// end by itself keeps the connection fit for the next call.
	linger = 250 * time.Millisecond
	// modestEnv is the size below which a refusal is not put down to size.
	modestEnv = 32 << 10
	// codeNotFound is a shell's exit code for a program that is not installed.
	codeNotFound = 127
)

var errNoBash = errors.New("bash was not found")

// call is one run of a guest program.
type call struct {
	op   string
	args arguments
	root bool
	// silence is the longest gap between frames, and limit the longest run.
	silence, limit time.Duration
	// data and note, if set, take the data frames and the Started and Tool frames.
	data func(kind wire.Kind, data []byte) error
	note func(kind wire.Kind, fields []string) error
}

// answer is the frame that ends a call.
type answer struct {
	kind   wire.Kind
	fields []string
}

func (b Box) newCall(op string, root bool) *call {
	c := &call{op: op, args: arguments{}, root: root, silence: max(b.silence(), DefaultSilence), limit: briefLimit}
	c.args.set("OP", op)
	c.args.set("PROGRAM", programs[op])
	c.args.set("NONCE", strings.ToLower(rand.Text()))
	c.args.setFlag("ROOT", root)
	c.args.setFlag("SWITCH", !b.Provider.Traits().SelectsUser)
	return c
}

// newBeatingCall is for a program that sends heartbeats.
func (b Box) newBeatingCall(op string, root bool) *call {
	c := b.newCall(op, root)
	c.silence = b.silence()
	c.args.setInt("BEAT", max(c.silence.Milliseconds()/4, 1))
	return c
}

// run gives the program's answer. Once there is one, it does not matter how
// the stream ends. Heartbeats alone cannot keep a call open past its limit.
func (b Box) run(ctx context.Context, c *call) (answer, error) {
	ctx, cancel := context.WithTimeout(ctx, c.limit+c.silence)
	defer cancel()
	a, err := b.send(ctx, c)
	if err != nil || c.root || a.kind != wire.Refused || !slices.Equal(a.fields, []string{"home"}) {
		return a, err
	}
	// The program did nothing, for want of a home that only root can put back.
	if _, err := b.send(ctx, b.newCall(wire.OpMend, true)); err != nil {
		return answer{}, err
	}
	return b.send(ctx, c)
}

func (b Box) send(ctx context.Context, c *call) (answer, error) {
	a, err := b.stream(ctx, c, runProgram, c.args)
	if providers.Refused(err) && errors.Is(err, providers.ErrInvalid) && c.args.size() > modestEnv {
		return b.runUploaded(ctx, c)
	}
	return a, err
}

// runUploaded is for a provider that will not take so large an environment.
// The file is put straight in the home, where its reader may remove it whoever
// owns it. MIOSA's uploads start at /home/user, whatever $HOME is.
func (b Box) runUploaded(ctx context.Context, c *call) (answer, error) {
	name := ".sandmeter-upload-" + c.args.get("NONCE")
	if err := b.Provider.Upload(ctx, b.ID, name, []byte(exports(c.args))); err != nil {
		return answer{}, fmt.Errorf("%w: guest %s: %w", ErrNotStarted, c.op, err)
	}
	script := `for f in ~/` + name + ` /home/user/` + name + `; do [ -f "$f" ] && . "$f" && rm -f "$f" && exec bash -c ` + shell.Quote(runProgram) + `; done`
	return b.stream(ctx, c, script, nil)
}

func (b Box) stream(ctx context.Context, c *call, script string, env map[string]string) (answer, error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	l := &listener{call: c, timer: time.AfterFunc(c.silence, func() { cancel(ErrSilent) })}
	l.deadline = time.Now().Add(c.silence)
	l.reader = wire.NewReader(c.args.get("NONCE"), l)
	code, err := b.Provider.Exec(ctx, b.ID, providers.Command{Script: script, Env: env, Root: c.root, Timeout: c.limit, Stdout: l})
	l.close()
	switch {
	case l.answer.kind != 0:
		return l.answer, nil
	case l.err != nil:
		err = l.err
	case err == nil && code == codeNotFound && !l.heard:
		err = errNoBash
	case err == nil:
		err = fmt.Errorf("the guest program ended with code %d and no answer", code)
	case providers.Refused(err) && l.heard:
		// Something ran, so the provider's word must not reach the caller.
		err = errors.New(err.Error())
	case errors.Is(context.Cause(ctx), ErrSilent) && providers.Refused(err):
		err = fmt.Errorf("%w for %v: %w", ErrSilent, c.silence, err)
	case errors.Is(context.Cause(ctx), ErrSilent):
		err = fmt.Errorf("%w for %v", ErrSilent, c.silence)
	}
	return answer{}, fmt.Errorf("guest %s: %w", c.op, err)
}

// listener is the standard output of a call.
type listener struct {
	call   *call
	reader *wire.Reader
	timer  *time.Timer

	mu       sync.Mutex
	deadline time.Time
	heard    bool
	closed   bool
	answer   answer
	err      error
}

func (l *listener) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.closed || l.answer.kind != 0 {
		return len(p), nil
	}
	l.timer.Stop()
	_, l.err = l.reader.Write(p)
	if l.reader.Heard() {
		l.heard, l.deadline = true, time.Now().Add(l.call.silence)
	}
	if l.answer.kind != 0 {
		l.timer.Reset(linger)
		return len(p), nil
	}
	if l.err != nil {
		l.timer.Reset(linger)
		return 0, l.err
	}
	l.timer.Reset(time.Until(l.deadline))
	return len(p), nil
}

func (l *listener) close() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.closed = true
	l.timer.Stop()
}

func (l *listener) Data(kind wire.Kind, data []byte) error {
	if l.call.data == nil || l.answer.kind != 0 {
		return wire.ErrDamaged
	}
	return l.call.data(kind, data)
}

func (l *listener) Frame(kind wire.Kind, fields []string) error {
	switch {
	case kind == wire.Heartbeat || l.answer.kind != 0:
	case kind != wire.Started && kind != wire.Tool:
		l.answer = answer{kind, fields}
	case l.call.note == nil:
		return wire.ErrDamaged
	default:
		return l.call.note(kind, fields)
	}
	return nil
}

// unstarted marks the error of a request that would have changed something, if
// it certainly did not.
func unstarted(err error) error {
	if providers.Refused(err) {
		return fmt.Errorf("%w: %w", ErrNotStarted, err)
	}
	return err
}

// unread marks the error of a request that changes nothing, if the provider failed.
func unread(err error) error {
	if _, failed := errors.AsType[*providers.Error](err); failed || errors.Is(err, ErrSilent) {
		return fmt.Errorf("%w: %w", ErrNotStarted, err)
	}
	return err
}
