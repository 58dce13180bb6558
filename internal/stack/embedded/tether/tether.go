// Package tether starts child processes that cannot outlive this one, even if it is killed.
//
// Each child shares a new process group with a watchdog shell that reads a pipe
// from us. The kernel closes the pipe however we end, and the watchdog then
// signals the group. The group also keeps a terminal's Ctrl-C from the child,
// so that its owner decides in which order things stop.
package tether

import (
	"fmt"
	"io"
	"os/exec"
	"strconv"
	"syscall"
)

// Child is a started process.
type Child struct {
	cmd   *exec.Cmd
	group int
	done  chan struct{}
	err   error

	watchdog *exec.Cmd
	pipe     io.Closer
}

// Start starts cmd. Its group is sent the signal last when this process ends or calls Close.
func Start(cmd *exec.Cmd, last syscall.Signal) (*Child, error) {
	// CONT lets a frozen child act on the signal.
	const script = `trap '' HUP INT QUIT TERM; read _; kill -"$1" 0; kill -CONT 0`
	watchdog := exec.Command("/bin/sh", "-c", script, "sandmeter-tether", strconv.Itoa(int(last)))
	watchdog.Env, watchdog.Dir = []string{}, "/"
	watchdog.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	pipe, err := watchdog.StdinPipe()
	if err == nil {
		err = watchdog.Start()
	}
	if err != nil {
		return nil, fmt.Errorf("start a watchdog: %w", err)
	}
	c := &Child{cmd: cmd, group: watchdog.Process.Pid, done: make(chan struct{}), watchdog: watchdog, pipe: pipe}
	if cmd.SysProcAttr == nil {
		cmd.SysProcAttr = &syscall.SysProcAttr{}
	}
	cmd.SysProcAttr.Setpgid, cmd.SysProcAttr.Pgid = true, c.group
	if err := cmd.Start(); err != nil {
		close(c.done)
		c.Close()
		return nil, err
	}
	go func() {
		defer close(c.done)
		c.err = cmd.Wait()
	}()
	return c, nil
}

// Signal signals the child alone. It does nothing once the child has ended.
func (c *Child) Signal(sig syscall.Signal) { _ = c.cmd.Process.Signal(sig) }

// SignalGroup signals the child and its descendants, as a terminal does. It must not follow Close.
func (c *Child) SignalGroup(sig syscall.Signal) { _ = syscall.Kill(-c.group, sig) }

// Done is closed when the child has ended.
func (c *Child) Done() <-chan struct{} { return c.done }

// Err waits for the child to end and returns what exec.Cmd.Wait did.
func (c *Child) Err() error {
	<-c.done
	return c.err
}

// Close sends the last signal to what is left of the group, and waits for the child.
func (c *Child) Close() {
	_ = c.pipe.Close()
	_ = c.watchdog.Wait() // It may be ended by its own signal.
	<-c.done
}
