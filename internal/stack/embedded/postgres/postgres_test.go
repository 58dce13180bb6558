package postgres_test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/signal"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/sandmeter/sandmeter/internal/stack/embedded/postgres"
	"github.com/sandmeter/sandmeter/internal/stack/embedded/reserve"
	"github.com/sandmeter/sandmeter/internal/test/testenv"
)

// ownerDir makes the test binary a program that owns a server and never closes it.
const ownerDir = "TEST_POSTGRES_OWNER_DIR"

func TestMain(m *testing.M) {
	dir := os.Getenv(ownerDir)
	if dir == "" {
		testenv.Main(m, testenv.CheckLeaks())
	}
	interrupted, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	s, err := postgres.Start(interrupted, postgres.Config{Dir: dir, NoSync: true})
	if err != nil {
		panic(err)
	}
	fmt.Println(s.URL("postgres"))
	<-interrupted.Done()
	stop()
	// Ctrl-C must leave the server up for as long as its owner needs it.
	if _, err := s.EnsureDatabase(context.Background(), "last_words"); err != nil {
		panic(err)
	}
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func start(t *testing.T, cfg postgres.Config) *postgres.Server {
	t.Helper()
	s, err := postgres.Start(t.Context(), cfg)
	check(t, err)
	t.Cleanup(func() { check(t, s.Close()) })
	return s
}

// query returns the first value of the last statement.
func query(t *testing.T, url, sql string) string {
	t.Helper()
	conn, err := pgconn.Connect(t.Context(), url)
	check(t, err)
	results, err := conn.Exec(t.Context(), sql).ReadAll()
	check(t, errors.Join(err, conn.Close(t.Context())))
	return string(results[len(results)-1].Rows[0][0])
}

func TestDataSurvivesUnderAPrivateParent(t *testing.T) {
	t.Parallel()
	parent := t.TempDir()
	check(t, os.Chmod(parent, 0o700))
	cfg := postgres.Config{Dir: filepath.Join(parent, "it's a folder")}
	s := start(t, cfg)
	url, err := s.EnsureDatabase(t.Context(), "ledger")
	check(t, err)
	const settings = "SELECT concat_ws(' ', current_setting('server_encoding'), current_setting('listen_addresses'), current_setting('fsync'))"
	if got := query(t, url, "CREATE TABLE kept AS SELECT 'é' AS word; "+settings); got != "UTF8 127.0.0.1 on" {
		t.Errorf("the settings are %q", got)
	}

	// Recovery empties an unlogged table, which tells a crash from a stop.
	query(t, url, "CREATE UNLOGGED TABLE fragile AS SELECT 1; SELECT 1")
	const state = "SELECT word || (SELECT count(*) FROM fragile) FROM kept"
	check(t, errors.Join(s.Stop(), s.Start(t.Context())))
	if got := query(t, url, state); got != "é1" {
		t.Errorf("after a stop: %q", got)
	}
	check(t, errors.Join(s.Crash(), s.Start(t.Context())))
	if got := query(t, url, state); got != "é0" {
		t.Errorf("after a crash: %q", got)
	}
	check(t, s.Close())
	url, err = start(t, cfg).EnsureDatabase(t.Context(), "ledger")
	check(t, err)
	if got := query(t, url, state); got != "é0" {
		t.Errorf("under a new owner: %q", got)
	}

	for _, dir := range []string{parent, cfg.Dir} {
		info, err := os.Stat(dir)
		check(t, err)
		if info.Mode().Perm() != 0o700 {
			t.Errorf("%s has mode %s", dir, info.Mode())
		}
	}
}

func TestRefusals(t *testing.T) {
	t.Parallel()
	cfg := postgres.Config{Dir: t.TempDir(), NoSync: true}
	s := start(t, cfg)
	refused := func(cfg postgres.Config, want string) {
		t.Helper()
		if _, err := postgres.Start(t.Context(), cfg); err == nil || !strings.Contains(err.Error(), want) {
			t.Fatalf("got %v, want an error that says %q", err, want)
		}
	}

	guess, err := pgx.ParseConfig(s.URL("postgres"))
	check(t, err)
	guess.Password = "guess"
	_, err = pgx.ConnectConfig(t.Context(), guess)
	if refusal, ok := errors.AsType[*pgconn.PgError](err); !ok || refusal.Code != "28P01" {
		t.Errorf("with a wrong password: %v", err)
	}
	refused(cfg, reserve.ErrInUse.Error())
	check(t, s.Close())

	busy, err := net.Listen("tcp", reserve.Addr(0))
	check(t, err)
	defer func() { _ = busy.Close() }()
	refused(postgres.Config{Dir: cfg.Dir, Port: busy.Addr().(*net.TCPAddr).Port}, "already in use")
	refused(postgres.Config{Dir: cfg.Dir, BinDir: t.TempDir()}, postgres.BinDirVariable)

	check(t, os.WriteFile(filepath.Join(cfg.Dir, "password"), []byte("another"), 0o600))
	refused(cfg, "is not the server's")
	version := filepath.Join(cfg.Dir, "data", "PG_VERSION")
	check(t, os.WriteFile(version, []byte("7\n"), 0o600))
	refused(cfg, "needs Postgres 7")
	check(t, os.Remove(version))
	refused(cfg, "no PG_VERSION")
}

func TestServerEndsWithItsOwner(t *testing.T) {
	t.Parallel()
	self, err := os.Executable()
	check(t, err)
	dir := t.TempDir()
	env := []string{ownerDir + "=" + dir, postgres.BinDirVariable + "=" + os.Getenv(postgres.BinDirVariable), "CONDA_PREFIX=" + os.Getenv("CONDA_PREFIX")}
	for _, killed := range []bool{true, false} {
		owner := testenv.Start(t, self, env)
		testenv.Eventually(t, "the owner's URL", func() bool { return strings.HasSuffix(owner.Stdout(), "\n") })
		conn, err := pgconn.Connect(t.Context(), strings.TrimSpace(owner.Stdout()))
		check(t, err)
		if killed {
			owner.Signal(syscall.SIGKILL)
		} else {
			owner.Interrupt()
		}
		if code := owner.Wait(); !killed && code != 0 {
			t.Fatalf("after Ctrl-C the owner exited %d", code)
		}
		// Every server process holds the lock, the backend of our open connection included.
		testenv.Eventually(t, "the last server process to end", func() bool {
			lock, err := reserve.Dir(dir)
			return err == nil && lock.Close() == nil
		})
		if conn.Ping(t.Context()) == nil {
			t.Fatal("the server still answers")
		}
		_ = conn.Close(t.Context())
	}
}
