package postgres

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/user"
	"runtime"
	"strconv"
	"strings"
	"syscall"

	"github.com/sandmeter/sandmeter/internal/stack/embedded/tether"
)

// unprivileged is the account to run as, since Postgres refuses root: the owner of
// the existing data, else postgres, else nobody. It is nil when we are not root.
func unprivileged(data string) (*syscall.Credential, error) {
	if os.Geteuid() != 0 {
		return nil, nil
	}
	if info, err := os.Stat(data); err == nil {
		if owner, ok := info.Sys().(*syscall.Stat_t); ok && owner.Uid != 0 {
			return &syscall.Credential{Uid: owner.Uid, Gid: owner.Gid}, nil
		}
	}
	for _, name := range []string{"postgres", "nobody"} {
		u, err := user.Lookup(name)
		if err != nil {
			continue
		}
		uid, errUser := strconv.ParseInt(u.Uid, 10, 64)
		gid, errGroup := strconv.ParseInt(u.Gid, 10, 64)
		return &syscall.Credential{Uid: uint32(uid), Gid: uint32(gid)}, errors.Join(errUser, errGroup)
	}
	return nil, errors.New("it cannot run as root, and there is no user postgres or nobody; create one, or start as an ordinary user")
}

// give makes a file of ours the server's.
func (s *Server) give(path string) error {
	if s.account == nil {
		return nil
	}
	return os.Lchown(path, int(s.account.Uid), int(s.account.Gid))
}

// pathFlag is an argument that names one of the server's own files.
type pathFlag struct{ flag, path string }

// spawn starts one of the installation's programs.
//
// The unprivileged user may be unable to walk to its own files, as under /root.
// On Linux it is handed them open, and names them through /proc/self/fd. That
// reaches those files alone, and no directory's mode has to change.
func (s *Server) spawn(program string, output io.Writer, args []string, paths ...pathFlag) (*tether.Child, error) {
	cmd := exec.Command(s.Bin(program), args...)
	cmd.Dir, cmd.Stdout, cmd.Stderr = "/", output, output
	cmd.Env = []string{"PATH=/usr/bin:/bin", "LC_ALL=C", "TZ=UTC"}
	cmd.SysProcAttr = &syscall.SysProcAttr{Credential: s.account}
	// With the lock inherited, the directory stays claimed until the last server process has gone.
	cmd.ExtraFiles = []*os.File{s.lock}
	defer func() {
		for _, f := range cmd.ExtraFiles[1:] {
			_ = f.Close()
		}
	}()
	for _, p := range paths {
		if s.account != nil && runtime.GOOS == "linux" {
			f, err := os.Open(p.path)
			if err != nil {
				return nil, err
			}
			p.path = "/proc/self/fd/" + strconv.Itoa(3+len(cmd.ExtraFiles))
			cmd.ExtraFiles = append(cmd.ExtraFiles, f)
		}
		cmd.Args = append(cmd.Args, p.flag, p.path)
	}
	// On QUIT the server ends its backends and frees its shared memory, which KILL would leave behind.
	child, err := tether.Start(cmd, syscall.SIGQUIT)
	if s.account != nil && errors.Is(err, os.ErrPermission) {
		return nil, fmt.Errorf("%w: it must run as user %d, not root, so install it where that user can read it", err, s.account.Uid)
	}
	return child, err
}

// run runs one of the installation's programs to its end and returns what it printed.
func (s *Server) run(ctx context.Context, program string, args []string, paths ...pathFlag) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, startTimeout)
	defer cancel()
	var output strings.Builder
	child, err := s.spawn(program, &output, args, paths...)
	if err != nil {
		return "", err
	}
	select {
	case <-child.Done():
		err = child.Err()
	case <-ctx.Done():
		err = ctx.Err()
	}
	child.Close()
	if err != nil {
		return "", fmt.Errorf("%s: %w\n%s", s.Bin(program), err, lastLines(output.String()))
	}
	return output.String(), nil
}
