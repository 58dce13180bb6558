// Package machine is the inside of one stand-in sandbox: a folder, and the
// processes started in it. It isolates nothing.
//
// Every process carries its machine's mark in a resource limit that the kernel
// no longer enforces (RLIMIT_LOCKS). Children inherit it through setsid, env -i
// and the death of their parent, and reading it takes one system call and no
// privilege, which cannot be said of cgroups or of PID namespaces.
package machine

import (
	"errors"
	"fmt"
	"hash/fnv"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
)

// GuestHome is what the providers' file APIs call the sandbox's home.
const GuestHome = "/home/user"

// ErrNotRunning refuses a process on a machine that is frozen or removed.
var ErrNotRunning = errors.New("the sandbox is not running")

// Mode is what a machine's processes should be doing.
type Mode int32

// The modes.
const (
	Running Mode = iota
	Frozen
	// Removed has no processes and no folder.
	Removed
)

// Machine is safe for concurrent use. Changes are asked for with [Machine.Want]
// and [Machine.WantKill], which never block, and carried out by [Machine.Settle].
// So a caller can order them under its own lock and wait outside it.
type Machine struct {
	dir        string
	mark       uint64
	wanted     atomic.Int32
	killWanted atomic.Bool
	// These ask for a copy of the disk, and for a return to it.
	wantSnapshot, wantRollBack atomic.Bool

	mu      sync.Mutex
	mode    Mode
	used    bool // whether any process can bear the mark
	started map[*Process]struct{}
}

// New describes the machine in dir. With dir "", it has no folder and runs
// only Go functions.
func New(dir string) *Machine {
	h := fnv.New64a()
	_, _ = h.Write([]byte(dir))
	return &Machine{dir: dir, mark: h.Sum64()>>2 | 1<<61}
}

// Prepare makes the folders, if they are missing.
func (m *Machine) Prepare() error {
	if m.dir == "" {
		return nil
	}
	return errors.Join(os.MkdirAll(m.Home(), 0o755), os.MkdirAll(m.Temp(), 0o755))
}

// Recover kills what an earlier, crashed owner of the folder left running.
func (m *Machine) Recover() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.used = m.dir != ""
	m.kill()
}

// Home is the HOME and default directory of the machine's processes.
func (m *Machine) Home() string {
	if m.dir == "" {
		return ""
	}
	return filepath.Join(m.dir, "home")
}

// Temp is the TMPDIR of the machine's processes.
func (m *Machine) Temp() string { return filepath.Join(m.dir, "tmp") }

// Spool is the SANDMETER_SPOOL of the machine's processes, since all machines share one /var/tmp.
func (m *Machine) Spool() string { return filepath.Join(m.dir, "spool") }

// GuestPath makes a path absolute, as the provider would report it.
func GuestPath(name string) string {
	if name == "~" || strings.HasPrefix(name, "~/") {
		name = "." + name[1:]
	}
	if path.IsAbs(name) {
		return path.Clean(name)
	}
	return path.Join(GuestHome, name)
}

// HostPath finds a guest's path on the host. One outside GuestHome stays as it
// is, because that is the file which a command would open.
func (m *Machine) HostPath(name string) string {
	name = GuestPath(name)
	if strings.HasPrefix(name, m.dir+"/") {
		return name
	}
	if rest, ok := strings.CutPrefix(name+"/", GuestHome+"/"); ok {
		return filepath.Join(m.Home(), rest)
	}
	return name
}

// Want asks for a mode.
func (m *Machine) Want(mode Mode) { m.wanted.Store(int32(mode)) }

// WantKill asks for the end of every process, whatever the mode.
func (m *Machine) WantKill() { m.killWanted.Store(true) }

// Settle carries out what has been asked for.
func (m *Machine) Settle() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.settle()
}

func (m *Machine) settle() {
	wanted := Mode(m.wanted.Load())
	if m.killWanted.Swap(false) || wanted == Removed {
		m.kill()
	}
	m.settleDisk()
	if wanted == m.mode {
		return
	}
	m.mode = wanted
	switch wanted {
	case Frozen:
		m.freeze()
	case Running:
		// Children first, or a shell would see its job as stopped.
		for _, pid := range slices.Backward(m.pids()) {
			signal(pid, continueSignal)
		}
	case Removed:
		if m.dir != "" {
			_ = RemoveAll(m.dir) // a leftover folder harms nobody
		}
	}
}

// freeze repeats until it finds nobody new, since a process may fork meanwhile.
func (m *Machine) freeze() {
	stopped := map[int]bool{}
	for again := true; again; {
		again = false
		for _, pid := range m.pids() {
			if !stopped[pid] {
				stopped[pid], again = true, true
				signal(pid, stopSignal)
			}
		}
	}
}

func (m *Machine) kill() {
	for p := range m.started {
		p.abort()
	}
	// One empty scan can miss the child of a parent that exited during it.
	deadline := time.Now().Add(10 * time.Second)
	for empty := 0; empty < 2; empty++ {
		if time.Now().After(deadline) {
			return // Processes goes on showing the survivors
		}
		pids := m.pids()
		for _, pid := range pids {
			signal(pid, syscall.SIGKILL)
		}
		if len(pids) > 0 {
			empty = -1
			time.Sleep(time.Millisecond)
		}
	}
	m.used = false
}

func (m *Machine) pids() []int {
	if !m.used {
		return nil
	}
	return marked(m.mark)
}

// Wait returns when the processes started so far have been reaped. Call it after a kill.
func (m *Machine) Wait(deadline time.Time) error {
	m.mu.Lock()
	waiting := make([]*Process, 0, len(m.started))
	for p := range m.started {
		waiting = append(waiting, p)
	}
	m.mu.Unlock()
	for _, p := range waiting {
		select {
		case <-p.done:
		case <-time.After(time.Until(deadline)):
			return fmt.Errorf("process %d did not end when killed", p.PID)
		}
	}
	return nil
}

// Live is a process that has not exited.
type Live struct {
	PID     int
	Command string
	Frozen  bool
}

// Processes lists the machine's live processes, whoever started them.
func (m *Machine) Processes() []Live {
	m.mu.Lock()
	defer m.mu.Unlock()
	var list []Live
	for _, pid := range m.pids() {
		list = append(list, describe(pid))
	}
	return list
}

// RemoveAll is [os.RemoveAll] for a tree in which a guest left read-only folders.
func RemoveAll(dir string) error {
	if os.RemoveAll(dir) == nil {
		return nil
	}
	_ = filepath.WalkDir(dir, func(name string, entry fs.DirEntry, _ error) error {
		if entry != nil && entry.IsDir() {
			_ = os.Chmod(name, 0o700)
		}
		return nil
	})
	return os.RemoveAll(dir)
}

func signal(pid int, sig syscall.Signal) {
	if p, err := os.FindProcess(pid); err == nil {
		_ = p.Signal(sig) // it may have exited
		_ = p.Release()
	}
}
