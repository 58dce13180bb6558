package standin

import (
	"context"
	"errors"
	"io"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/sandmeter/sandmeter/internal/stack/standin/machine"
)

// start starts a process in a sandbox. It is called without the lock.
func (c *cloud) start(sb *sandbox, spec machine.Spec) (*machine.Process, *machine.Listener, error) {
	env := map[string]string{}
	maps.Copy(env, sb.Env)
	maps.Copy(env, spec.Env)
	spec.Env = env
	if play := c.options.Exec; play != nil {
		spec.Func = func(ctx context.Context, stdout, stderr io.Writer) int {
			return play(ctx, Command{Sandbox: sb.ID, Script: scriptOf(spec.Argv), Env: env, Stdout: stdout, Stderr: stderr})
		}
	}
	process, listener, err := sb.machine.Start(spec)
	if err != nil {
		return nil, nil, err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if sb.Accounts == nil {
		sb.Accounts = map[string]int{}
	}
	sb.Accounts[spec.Account]++
	return process, listener, nil
}

// scriptOf finds the script in a shell's arguments, and inside the one layer
// of quoting that a MIOSA caller needs to get bash.
func scriptOf(argv []string) string {
	script := argv[len(argv)-1]
	if i := slices.Index(argv, "-c"); i >= 0 && i+1 < len(argv) {
		script = argv[i+1]
	}
	quoted, ok := strings.CutPrefix(script, "bash -c '")
	if end := strings.LastIndexByte(quoted, '\''); ok && end >= 0 {
		return strings.ReplaceAll(quoted[:end], `'\''`, "'")
	}
	return script
}

// hasDir reports whether a process could start in a guest's directory.
func (c *cloud) hasDir(sb *sandbox, dir string) bool {
	if dir == "" || c.options.Exec != nil {
		return true
	}
	info, err := os.Stat(sb.machine.HostPath(dir))
	return err == nil && info.IsDir()
}

// writeFile replaces or extends a guest's file.
func (c *cloud) writeFile(sb *sandbox, name string, content []byte, parents, appending bool) error {
	if c.options.Exec != nil {
		return nil
	}
	name = sb.machine.HostPath(name)
	if parents {
		if err := os.MkdirAll(filepath.Dir(name), 0o755); err != nil {
			return err
		}
	}
	mode := os.O_TRUNC
	if appending {
		mode = os.O_APPEND
	}
	f, err := os.OpenFile(name, os.O_WRONLY|os.O_CREATE|mode, 0o644)
	if err != nil {
		return err
	}
	_, err = f.Write(content)
	return errors.Join(err, f.Close())
}

func (sb *sandbox) file(name string) file {
	return file{guest: machine.GuestPath(name), host: sb.machine.HostPath(name)}
}
