package testenv

import (
	"context"
	"errors"
	"path/filepath"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/sandmeter/sandmeter/internal/stack/embedded/postgres"
)

var (
	sharedPostgres *postgres.Server
	databases      atomic.Int64

	startSharedPostgres = sync.OnceValue(func() (err error) {
		sharedPostgres, err = postgres.Start(context.Background(), postgres.Config{
			Dir: filepath.Join(sharedDir, "postgres"), NoSync: true, Download: true,
			Settings: map[string]string{"max_connections": "300"},
		})
		return err
	})
)

func closeSharedPostgres() error {
	if sharedPostgres == nil {
		return nil
	}
	return errors.Join(sharedPostgres.Crash(), sharedPostgres.Close())
}

// Database is the superuser's URL of a new, empty database. The server is shared
// by the tests of one binary, and so are its roles. It does not sync to disk.
func Database(t testing.TB) string {
	t.Helper()
	requireMain(t)
	must(t, startSharedPostgres())
	name, url := newDatabase(t, sharedPostgres)
	t.Cleanup(func() {
		ctx, cancel := context.WithTimeout(context.Background(), Patience)
		defer cancel()
		if err := sharedPostgres.DropDatabase(ctx, name); err != nil {
			t.Error(err)
		}
	})
	return url
}

func newDatabase(t testing.TB, s *postgres.Server) (name, url string) {
	t.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), Patience)
	defer cancel()
	name = "test_" + strconv.FormatInt(databases.Add(1), 10)
	url, err := s.EnsureDatabase(ctx, name)
	must(t, err)
	return name, url
}

// PostgresOption changes a test's own Postgres.
type PostgresOption func(*postgres.Config)

// NoFsync makes the server start and commit faster. It still loses nothing in a Crash.
func NoFsync() PostgresOption { return func(c *postgres.Config) { c.NoSync = true } }

// Setting sets a server setting, such as timezone.
func Setting(name, value string) PostgresOption {
	return func(c *postgres.Config) { c.Settings[name] = value }
}

// PostgresServer is a test's own Postgres.
type PostgresServer struct {
	t      testing.TB
	url    string
	server *postgres.Server
}

// Postgres starts a server with durable settings and one empty database.
func Postgres(t testing.TB, opts ...PostgresOption) *PostgresServer {
	t.Helper()
	cfg := postgres.Config{Dir: t.TempDir(), Download: true, Settings: map[string]string{}}
	for _, opt := range opts {
		opt(&cfg)
	}
	s, err := postgres.Start(t.Context(), cfg)
	must(t, err)
	t.Cleanup(func() {
		if err := errors.Join(s.Crash(), s.Close()); err != nil {
			t.Error(err)
		}
	})
	_, url := newDatabase(t, s)
	return &PostgresServer{t: t, url: url, server: s}
}

// URL reaches the server's first database as the superuser. It is the same across restarts.
func (s *PostgresServer) URL() string { return s.url }

// Database is the URL of a further empty database.
func (s *PostgresServer) Database(t testing.TB) string {
	t.Helper()
	_, url := newDatabase(t, s.server)
	return url
}

// Bin is the path of one of the server's programs, such as pg_dump. A downloaded
// Postgres has no client programs, so a test that uses one belongs in a step of CI.
func (s *PostgresServer) Bin(program string) string { return s.server.Bin(program) }

// Stop shuts the server down cleanly.
func (s *PostgresServer) Stop() {
	s.t.Helper()
	must(s.t, s.server.Stop())
}

// Crash ends the server with no checkpoint, so Start has to recover.
func (s *PostgresServer) Crash() {
	s.t.Helper()
	must(s.t, s.server.Crash())
}

// Start starts a stopped or crashed server and waits until it answers.
func (s *PostgresServer) Start() {
	s.t.Helper()
	must(s.t, s.server.Start(context.Background()))
}

// Restart is Stop and then Start.
func (s *PostgresServer) Restart() {
	s.t.Helper()
	s.Stop()
	s.Start()
}
