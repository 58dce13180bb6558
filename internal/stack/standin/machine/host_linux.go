package machine

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"os/exec"
	ossignal "os/signal"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"

	"github.com/creack/pty"
	"golang.org/x/sys/unix"
)

const stopSignal, continueSignal = syscall.SIGSTOP, syscall.SIGCONT

var marker = sync.OnceValues(func() (string, error) { return exec.LookPath("prlimit") })

// Supported says why this host cannot run processes, if it cannot.
func Supported() error {
	if _, err := marker(); err != nil {
		return fmt.Errorf("stand-in sandboxes need util-linux; install it: %w", err)
	}
	return nil
}

// launch starts cmd, whose program is still to be looked up, bearing the mark.
func launch(cmd *exec.Cmd, spec Spec, mark uint64) (err error) {
	if cmd.Path, err = marker(); err != nil {
		return err
	}
	if spec.ForeignTerminal && os.Geteuid() == 0 {
		// Root opens any device, whatever its mode, until it gives up that power.
		spec.Argv = append([]string{"setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override", "--"}, spec.Argv...)
	}
	cmd.Args = append([]string{"prlimit", fmt.Sprintf("--locks=%d:", mark), "--"}, spec.Argv...)
	if ossignal.Ignored(syscall.SIGINT) || ossignal.Ignored(syscall.SIGHUP) {
		// Under nohup or "&", guests would inherit that, and Ctrl-C would do nothing.
		cmd.Path, cmd.Args = "/usr/bin/env", append([]string{"env", "--default-signal", cmd.Path}, cmd.Args[1:]...)
	}
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true, Setctty: spec.Terminal != nil}
	if spec.Follower && spec.Terminal == nil {
		// Staying in our group would let a guest's "kill 0" reach us. A process
		// that has exited lends its group until it is reaped.
		leader := exec.Command("/bin/true")
		leader.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
		if err := leader.Start(); err != nil {
			return err
		}
		defer func() { _ = leader.Wait() }()
		cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pgid: leader.Process.Pid}
	}
	if err := cmd.Start(); err != nil {
		return err
	}
	// The child marks itself before it can fork; this covers the moment until then.
	var limit unix.Rlimit
	if unix.Prlimit(cmd.Process.Pid, unix.RLIMIT_LOCKS, nil, &limit) == nil {
		limit.Cur = mark
		_ = unix.Prlimit(cmd.Process.Pid, unix.RLIMIT_LOCKS, &limit, nil)
	}
	return nil
}

// marked lists the live processes that bear a mark, in order of pid.
func marked(mark uint64) []int {
	proc, err := os.Open("/proc")
	if err != nil {
		return nil
	}
	defer func() { _ = proc.Close() }()
	names, _ := proc.Readdirnames(-1)
	var pids []int
	for _, name := range names {
		if pid, err := strconv.Atoi(name); err == nil && bears(pid, mark) && !strings.ContainsRune("ZX", state(pid)) {
			pids = append(pids, pid)
		}
	}
	slices.Sort(pids)
	return pids
}

func bears(pid int, mark uint64) bool {
	var limit unix.Rlimit
	err := unix.Prlimit(pid, unix.RLIMIT_LOCKS, nil, &limit)
	if errors.Is(err, unix.EPERM) && os.Geteuid() == 0 {
		// Root in a container may signal another account's process, but not ask this.
		limits, _ := os.ReadFile(fmt.Sprintf("/proc/%d/limits", pid))
		return bytes.Contains(limits, fmt.Appendf(nil, " %d ", mark))
	}
	return err == nil && limit.Cur == mark
}

func state(pid int) rune {
	stat, _ := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	if i := bytes.LastIndexByte(stat, ')'); i >= 0 && i+2 < len(stat) {
		return rune(stat[i+2])
	}
	return 'X'
}

func describe(pid int) Live {
	args, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", pid))
	command := strings.TrimSpace(strings.ReplaceAll(string(args), "\x00", " "))
	return Live{PID: pid, Command: command, Frozen: state(pid) == 'T'}
}

// openTerminal gives a master that obeys deadlines and Close, which pty.Open's does not.
func openTerminal(size Size) (master, slave *os.File, err error) {
	blocking, slave, err := pty.Open()
	if err != nil {
		return nil, nil, err
	}
	defer func() { _ = blocking.Close() }()
	fd, err := unix.FcntlInt(blocking.Fd(), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, nil, errors.Join(err, slave.Close())
	}
	err = unix.SetNonblock(fd, true)
	master = os.NewFile(uintptr(fd), "pty")
	if err = errors.Join(err, resize(master, size)); err != nil {
		return nil, nil, errors.Join(err, master.Close(), slave.Close())
	}
	return master, slave, nil
}

func resize(master *os.File, size Size) error {
	raw, err := master.SyscallConn()
	if err != nil {
		return err
	}
	var set error
	err = raw.Control(func(fd uintptr) {
		set = unix.IoctlSetWinsize(int(fd), unix.TIOCSWINSZ, &unix.Winsize{Col: size.Cols, Row: size.Rows})
	})
	return errors.Join(err, set)
}
