package postgres

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/sandmeter/sandmeter/internal/stack/embedded/reserve"
)

// What Config.Dir holds.
const (
	dataDir      = "data"
	passwordFile = "password"
)

// prepare claims the directory, chooses binaries and an account, and creates the cluster if there is none.
func (s *Server) prepare(ctx context.Context) (err error) {
	if s.lock, err = reserve.Dir(s.cfg.Dir); err != nil {
		return err
	}
	if s.cfg.Dir, err = filepath.Abs(s.cfg.Dir); err != nil {
		return err
	}
	if s.account, err = unprivileged(s.path(dataDir)); err != nil {
		return err
	}
	version, err := os.ReadFile(s.path(dataDir, "PG_VERSION"))
	fresh := errors.Is(err, fs.ErrNotExist)
	if err != nil && !fresh {
		return err
	}
	if s.cfg.BinDir, err = s.findBinaries(ctx, strings.TrimSpace(string(version))); err != nil {
		return err
	}
	if fresh {
		if err := s.initdb(ctx); err != nil {
			return err
		}
	}
	password, err := os.ReadFile(s.path(passwordFile))
	if err != nil {
		return fmt.Errorf("read the password of the existing data: %w", err)
	}
	s.password = strings.TrimSpace(string(password))
	return nil
}

// initdb builds the cluster beside its place and then moves it there, so that an
// interrupted first start leaves nothing that looks like a cluster.
func (s *Server) initdb(ctx context.Context) error {
	if entries, _ := os.ReadDir(s.path(dataDir)); len(entries) > 0 {
		return fmt.Errorf("%s has files but no PG_VERSION; restore it, or move it away to start afresh", s.path(dataDir))
	}
	staging, password := s.path(dataDir+".new"), s.path(passwordFile)
	err := errors.Join(
		os.RemoveAll(s.path(dataDir)), os.RemoveAll(staging), os.Mkdir(staging, 0o700),
		s.writePassword(), s.give(staging), s.give(password),
	)
	if err != nil {
		return err
	}
	args := []string{"--username", superuser, "--auth", "scram-sha-256", "--encoding", "UTF8", "--locale", "C"}
	if s.cfg.NoSync {
		args = append(args, "--no-sync")
	}
	if _, err := s.run(ctx, "initdb", args, pathFlag{"--pgdata", staging}, pathFlag{"--pwfile", password}); err != nil {
		return err
	}
	return os.Rename(staging, s.path(dataDir))
}

// writePassword syncs, because the data is of no use without it.
func (s *Server) writePassword() error {
	if err := os.RemoveAll(s.path(passwordFile)); err != nil {
		return err
	}
	f, err := os.OpenFile(s.path(passwordFile), os.O_CREATE|os.O_EXCL|os.O_WRONLY, 0o600)
	if err != nil {
		return err
	}
	_, err = fmt.Fprintln(f, rand.Text())
	return errors.Join(err, f.Sync(), f.Close())
}
