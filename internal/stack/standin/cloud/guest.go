package cloud

import (
	"context"
	"errors"
	"io"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/sandmeter/sandmeter/internal/stack/standin"
	"github.com/sandmeter/sandmeter/internal/stack/standin/machine"
)

// Start starts a process in a sandbox. It is called without the lock.
func (c *Cloud) Start(sb *Record, spec machine.Spec) (*machine.Process, *machine.Listener, error) {
	env := map[string]string{}
	maps.Copy(env, sb.Env)
	maps.Copy(env, spec.Env)
	spec.Env = env
	if play := c.Options.Exec; play != nil {
		spec.Func = func(ctx context.Context, stdout, stderr io.Writer) int {
			return play(ctx, standin.Command{Sandbox: sb.ID, Script: scriptOf(spec.Argv), Env: env, Stdout: stdout, Stderr: stderr})
		}
	}
	process, listener, err := sb.Machine.Start(spec)
	if err != nil {
		return nil, nil, err
	}
	c.Mu.Lock()
	defer c.Mu.Unlock()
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
	_, quoted, ok := strings.Cut(script, "exec bash -c '")
	if !ok {
		quoted, ok = strings.CutPrefix(script, "bash -c '")
	}
	if end := strings.LastIndexByte(quoted, '\''); ok && end >= 0 {
		return strings.ReplaceAll(quoted[:end], `'\''`, "'")
	}
	return script
}

// HasDir reports whether a process could start in a guest's directory.
func (c *Cloud) HasDir(sb *Record, dir string) bool {
	if dir == "" || c.Options.Exec != nil {
		return true
	}
	info, err := os.Stat(sb.Machine.HostPath(dir))
	return err == nil && info.IsDir()
}

// WriteFile replaces or extends a guest's file.
func (c *Cloud) WriteFile(sb *Record, name string, content []byte, parents, appending bool) error {
	if c.Options.Exec != nil {
		return nil
	}
	name = sb.Machine.HostPath(name)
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

// File finds a guest's path.
func (sb *Record) File(name string) File {
	return File{Guest: machine.GuestPath(name), Host: sb.Machine.HostPath(name)}
}

// File is a path under its two names.
type File struct{ Guest, Host string }
