package machine

import (
	"bytes"
	"errors"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
)

// Stream names an output of a process.
type Stream string

// The streams.
const (
	Stdout   Stream = "stdout"
	Stderr   Stream = "stderr"
	Terminal Stream = "pty"
)

// Chunk is a piece of output. Its bytes are shared between listeners.
type Chunk struct {
	Stream Stream
	Data   []byte
}

// Exit is how a process ended. Code is -1 if Signal is set.
type Exit struct {
	Code     int
	Signal   syscall.Signal
	TimedOut bool
	At       time.Time
}

// Process is a started process. Output that nobody listens to is thrown away,
// and a slow listener slows the process down.
type Process struct {
	PID int

	signal   func(syscall.Signal)
	input    *os.File
	outputs  map[Stream]*os.File
	draining atomic.Bool
	done     chan struct{}
	exit     Exit

	mu        sync.Mutex
	listeners []*Listener
}

// Listener receives output. All of it comes before the process is done.
type Listener struct {
	C       chan Chunk
	process *Process
	left    chan struct{}
}

// Listen follows the output from now on, until the listener's Close.
func (p *Process) Listen() *Listener {
	l := &Listener{C: make(chan Chunk), process: p, left: make(chan struct{})}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.listeners = append(slices.Clip(p.listeners), l)
	return l
}

// Close stops listening. It may be called again.
func (l *Listener) Close() {
	p := l.process
	p.mu.Lock()
	defer p.mu.Unlock()
	if i := slices.Index(p.listeners, l); i >= 0 {
		p.listeners = slices.Concat(p.listeners[:i], p.listeners[i+1:])
		close(l.left)
	}
}

// Done is closed once the process has exited and its output has ended.
func (p *Process) Done() <-chan struct{} { return p.done }

// Exit reports how the process ended, if it has.
func (p *Process) Exit() (Exit, bool) {
	select {
	case <-p.done:
		return p.exit, true
	default:
		return Exit{}, false
	}
}

// Signal reaches this process only. After SIGKILL its children's output is not awaited.
func (p *Process) Signal(sig syscall.Signal) {
	p.signal(sig)
	if sig == syscall.SIGKILL {
		p.drain()
	}
}

// HasTerminal reports whether the process runs on a pseudo-terminal.
func (p *Process) HasTerminal() bool { return p.outputs[Terminal] != nil }

// Input writes to the terminal or to standard input.
func (p *Process) Input(data []byte) error {
	_ = p.input.SetWriteDeadline(time.Now().Add(time.Minute))
	if _, err := p.input.Write(data); err != nil {
		return errors.New("stdin not enabled or closed")
	}
	return nil
}

// CloseInput ends standard input, or hangs the terminal up.
func (p *Process) CloseInput() { _ = p.input.Close() }

// Resize changes the terminal's size.
func (p *Process) Resize(size Size) error {
	if !p.HasTerminal() {
		return errors.New("tty not assigned to process")
	}
	return resize(p.input, size)
}

// abort ends the process even if its children or its listeners would hold it up.
func (p *Process) abort() {
	p.signal(syscall.SIGKILL)
	p.closeFiles()
	p.mu.Lock()
	listeners := p.listeners
	p.mu.Unlock()
	for _, l := range listeners {
		l.Close()
	}
}

func (p *Process) closeFiles() {
	p.CloseInput()
	for _, f := range p.outputs {
		_ = f.Close()
	}
}

// Once draining, a pump gives up after this much quiet, or this many reads.
const (
	drainQuiet = 100 * time.Millisecond
	drainReads = 64
)

func (p *Process) drain() {
	p.draining.Store(true)
	for _, f := range p.outputs {
		_ = f.SetReadDeadline(time.Now().Add(drainQuiet))
	}
}

func (p *Process) pump(stream Stream, f *os.File) {
	buf := make([]byte, maxChunk)
	for reads := 0; reads < drainReads; {
		if p.draining.Load() {
			reads++
			_ = f.SetReadDeadline(time.Now().Add(drainQuiet))
		}
		n, err := f.Read(buf)
		_, _ = output{p, stream}.Write(buf[:n])
		if err != nil {
			return
		}
	}
}

const maxChunk = 32 << 10

type output struct {
	process *Process
	stream  Stream
}

func (o output) Write(data []byte) (int, error) {
	o.process.mu.Lock()
	listeners := o.process.listeners
	o.process.mu.Unlock()
	for piece := range slices.Chunk(data, maxChunk) {
		chunk := Chunk{o.stream, bytes.Clone(piece)}
		for _, l := range listeners {
			select {
			case l.C <- chunk:
			case <-l.left:
			}
		}
	}
	return len(data), nil
}
