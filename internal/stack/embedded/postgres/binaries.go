package postgres

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

// BinDirVariable names the environment variable that overrides the search for an installation.
const BinDirVariable = "POSTGRES_BIN_DIR"

// ErrNotInstalled means that no installation can serve.
var ErrNotInstalled = errors.New("found no usable Postgres")

// installCommand is the line that installs Postgres with this system's package manager.
func installCommand() string {
	const debian = "sudo apt install postgresql"
	for _, command := range []string{debian, "sudo dnf install postgresql-server", "sudo pacman -S postgresql", "sudo apk add postgresql", "brew install postgresql"} {
		manager, _, _ := strings.Cut(strings.TrimPrefix(command, "sudo "), " ")
		if _, err := exec.LookPath(manager); err == nil {
			return command
		}
	}
	return debian
}

var majorVersion = regexp.MustCompile(`\(PostgreSQL\) (\d+)`)

// findBinaries picks an installation that our account can run and, if major is
// set, that is of the version which wrote the data.
func (s *Server) findBinaries(ctx context.Context, major string) (string, error) {
	chosen := cmp.Or(s.cfg.BinDir, os.Getenv(BinDirVariable))
	dirs := []string{chosen}
	if chosen == "" {
		dirs = installations()
	}
	problems := []error{ErrNotInstalled}
	for _, dir := range dirs {
		dir, err := filepath.Abs(dir)
		if err == nil {
			err = s.check(ctx, dir, major)
		}
		if err == nil {
			return dir, nil
		}
		if ctx.Err() != nil {
			return "", ctx.Err()
		}
		problems = append(problems, err)
	}
	if chosen == "" && s.cfg.Download && (major == "" || major == downloadMajor) {
		dir, err := newDownload().ensure(ctx)
		if err == nil {
			err = s.check(ctx, dir, major)
		}
		if err == nil {
			return dir, nil
		}
		problems = append(problems, err)
	}
	return "", fmt.Errorf("%w\nSet %s to the folder that holds initdb, or install Postgres with:\n\n  %s", errors.Join(problems...), BinDirVariable, installCommand())
}

func (s *Server) check(ctx context.Context, dir, major string) error {
	probe := &Server{cfg: Config{BinDir: dir}, account: s.account, lock: s.lock}
	said, err := probe.run(ctx, "postgres", []string{"--version"})
	if err != nil {
		return err
	}
	if found := majorVersion.FindStringSubmatch(said); major != "" && (found == nil || found[1] != major) {
		return fmt.Errorf("the data in %s needs Postgres %s, and %s has %s", s.cfg.Dir, major, dir, lastLines(said))
	}
	return nil
}

// installations lists the folders that hold a server: the one on PATH, then each packager's, newest first.
func installations() []string {
	var found []string
	if path, err := exec.LookPath("postgres"); err == nil {
		found = append(found, path)
	}
	if prefix := os.Getenv("CONDA_PREFIX"); prefix != "" {
		found = append(found, filepath.Join(prefix, "bin", "postgres"))
	}
	for _, pattern := range []string{
		"/usr/lib/postgresql/*/bin",
		"/usr/pgsql-*/bin",
		"/usr/local/pgsql/bin",
		"/opt/homebrew/opt/postgresql*/bin",
		"/usr/local/opt/postgresql*/bin",
		"/home/linuxbrew/.linuxbrew/opt/postgresql*/bin",
		"/Applications/Postgres.app/Contents/Versions/*/bin",
	} {
		matches, _ := filepath.Glob(pattern + "/postgres")
		slices.Reverse(matches)
		found = append(found, matches...)
	}
	var dirs []string
	for _, path := range found {
		// A link on PATH may stand alone, without initdb beside it.
		if path, err := filepath.EvalSymlinks(path); err == nil && !slices.Contains(dirs, filepath.Dir(path)) {
			dirs = append(dirs, filepath.Dir(path))
		}
	}
	return dirs
}
