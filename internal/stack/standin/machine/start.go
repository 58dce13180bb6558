package machine

import (
	"context"
	"errors"
	"io"
	"os"
	"os/exec"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
)

// Size is a terminal's size.
type Size struct {
	Cols uint16 `json:"cols"`
	Rows uint16 `json:"rows"`
}

// Spec describes a process.
type Spec struct {
	Argv []string
	Env  map[string]string
	// Account only sets USER and LOGNAME.
	Account string
	// Dir is a guest's path; "" is the home.
	Dir string
	// Stdin gives the process a pipe instead of /dev/null.
	Stdin    bool
	Terminal *Size
	// ForeignTerminal forbids the process to open its terminal's device anew.
	ForeignTerminal bool
	// Follower makes the process not lead its group, so that setsid need not fork.
	Follower bool
	// EndAtExit ends the process without waiting for children that hold its output.
	EndAtExit bool
	// Timeout, unless zero, kills the process but not its children.
	Timeout time.Duration
	// Func, if set, runs instead of a process.
	Func func(ctx context.Context, stdout, stderr io.Writer) int
}

// Start starts a process, with a listener that misses none of its output.
func (m *Machine) Start(spec Spec) (*Process, *Listener, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.settle(); m.mode != Running {
		return nil, nil, ErrNotRunning
	}
	p := &Process{done: make(chan struct{})}
	first := p.Listen()
	var wait func() Exit
	if spec.Func != nil {
		wait = p.startFunc(spec)
	} else {
		var err error
		if wait, err = p.startProgram(m, spec); err != nil {
			return nil, nil, err
		}
		m.used = true
	}
	if m.started == nil {
		m.started = map[*Process]struct{}{}
	}
	m.started[p] = struct{}{}
	go m.supervise(p, wait, spec.Timeout)
	return p, first, nil
}

func (m *Machine) supervise(p *Process, wait func() Exit, timeout time.Duration) {
	var timedOut atomic.Bool
	if timeout > 0 {
		defer time.AfterFunc(timeout, func() {
			timedOut.Store(true)
			p.Signal(syscall.SIGKILL)
		}).Stop()
	}
	p.exit = wait()
	p.exit.TimedOut, p.exit.At = timedOut.Load(), time.Now()
	m.mu.Lock()
	delete(m.started, p)
	close(p.done)
	m.mu.Unlock()
}

var lastFuncPID atomic.Int32

func (p *Process) startFunc(spec Spec) (wait func() Exit) {
	ctx, cancel := context.WithCancel(context.Background())
	p.PID = 100 + int(lastFuncPID.Add(1))
	p.signal = func(syscall.Signal) { cancel() }
	return func() Exit {
		defer cancel()
		code := spec.Func(ctx, output{p, Stdout}, output{p, Stderr})
		if ctx.Err() != nil {
			return Exit{Code: -1, Signal: syscall.SIGKILL}
		}
		return Exit{Code: code}
	}
}

func (p *Process) startProgram(m *Machine, spec Spec) (wait func() Exit, err error) {
	cmd := &exec.Cmd{Dir: m.HostPath(spec.Dir), Env: []string{
		"PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
		"HOME=" + m.Home(), "TMPDIR=" + m.Temp(), "SANDMETER_SPOOL=" + m.Spool(),
		"USER=" + spec.Account, "LOGNAME=" + spec.Account,
	}}
	for name, value := range spec.Env {
		cmd.Env = append(cmd.Env, name+"="+value)
	}
	theirs, err := p.plumb(cmd, spec)
	if err == nil {
		err = launch(cmd, spec, m.mark)
	}
	for _, f := range theirs {
		_ = f.Close()
	}
	if err != nil {
		p.closeFiles()
		return nil, err
	}
	p.PID = cmd.Process.Pid
	p.signal = func(sig syscall.Signal) { _ = cmd.Process.Signal(sig) }
	return func() Exit {
		var pumps sync.WaitGroup
		for stream, f := range p.outputs {
			pumps.Go(func() { p.pump(stream, f) })
		}
		_ = cmd.Wait() // ProcessState says the same
		exit := Exit{Code: cmd.ProcessState.ExitCode()}
		if status, ok := cmd.ProcessState.Sys().(syscall.WaitStatus); ok && status.Signaled() {
			exit.Signal = status.Signal()
		}
		if spec.EndAtExit {
			p.drain()
		}
		pumps.Wait()
		p.closeFiles()
		return exit
	}, nil
}

// plumb connects cmd's standard files to p, and gives the ends that are the child's.
func (p *Process) plumb(cmd *exec.Cmd, spec Spec) ([]*os.File, error) {
	if spec.Terminal != nil {
		master, slave, err := openTerminal(*spec.Terminal)
		if err != nil {
			return nil, err
		}
		cmd.Stdin, cmd.Stdout, cmd.Stderr = slave, slave, slave
		p.input, p.outputs = master, map[Stream]*os.File{Terminal: master}
		if spec.ForeignTerminal {
			err = slave.Chmod(0)
		}
		return []*os.File{slave}, err
	}
	stdout, childOut, outErr := os.Pipe()
	stderr, childErr, errErr := os.Pipe()
	cmd.Stdout, cmd.Stderr = childOut, childErr
	p.outputs = map[Stream]*os.File{Stdout: stdout, Stderr: stderr}
	theirs, err := []*os.File{childOut, childErr}, errors.Join(outErr, errErr)
	if spec.Stdin && err == nil {
		var childIn *os.File
		childIn, p.input, err = os.Pipe()
		cmd.Stdin, theirs = childIn, append(theirs, childIn)
	}
	return theirs, err
}
