package machine

import (
	"os"
	"os/exec"
	"path/filepath"
)

// WantSnapshot asks for a copy of the disk, in place of the last.
func (m *Machine) WantSnapshot() { m.wantSnapshot.Store(true) }

// WantRollBack asks for the end of every process, and for the disk of the last snapshot.
func (m *Machine) WantRollBack() { m.wantRollBack.Store(true) }

func (m *Machine) settleDisk() {
	saved := filepath.Join(m.dir, "snapshot")
	if m.wantSnapshot.Swap(false) && m.dir != "" {
		m.freeze()
		m.mode = Frozen
		m.copyDisk(m.dir, saved)
	}
	if m.wantRollBack.Swap(false) {
		if m.kill(); m.dir != "" {
			m.copyDisk(saved, m.dir)
		}
	}
}

// copyDisk replaces the folders under one root with those under another. What
// it cannot copy is missing afterwards, as a test of those files will show.
func (m *Machine) copyDisk(from, to string) {
	_ = os.MkdirAll(to, 0o755)
	args := []string{"-a", "-t", to}
	for _, folder := range []string{m.Home(), m.Temp(), m.Spool()} {
		name := filepath.Base(folder)
		_ = RemoveAll(filepath.Join(to, name))
		args = append(args, filepath.Join(from, name))
	}
	_ = exec.Command("cp", args...).Run() // a folder need not exist
}
