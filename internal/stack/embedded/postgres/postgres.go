// Package postgres runs a private Postgres as a child of this process.
//
// It listens on loopback only, wants a generated password, stores UTF-8, and
// keeps its port and its data from Stop or Crash to Start. It ends when this
// process does, however that happens. Started by root, it runs as an unprivileged user.
package postgres

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/sandmeter/sandmeter/internal/stack/embedded/reserve"
	"github.com/sandmeter/sandmeter/internal/stack/embedded/tether"
)

const (
	superuser    = "sandmeter"
	startTimeout = 2 * time.Minute
	stopTimeout  = 30 * time.Second
)

// Config describes a server. Only Dir is required.
type Config struct {
	// Dir holds the data, the password and the log. It is created if missing,
	// and serves one server at a time.
	Dir string
	// Port is the port to listen on; 0 picks a free one.
	Port int
	// BinDir holds initdb and postgres. By default it is $POSTGRES_BIN_DIR, else the
	// first installation found that can read the data in Dir.
	BinDir string
	// Download allows fetching Postgres where none is installed.
	Download bool
	// NoSync turns fsync off, so a power cut can corrupt the data.
	NoSync bool
	// Settings are further server settings, such as max_connections.
	Settings map[string]string
}

// Server is a private Postgres. It is safe for concurrent use.
type Server struct {
	cfg         Config
	password    string
	account     *syscall.Credential // nil unless we are root
	lock        *os.File
	releasePort func()

	mu      sync.Mutex
	running *tether.Child
}

// Start creates the cluster if Dir has none, starts it, and returns once it
// answers. The context bounds only the start. The caller must Close the server.
func Start(ctx context.Context, cfg Config) (*Server, error) {
	s := &Server{cfg: cfg}
	var err error
	if s.cfg.Port, s.releasePort, err = reserve.Port(cfg.Port); err != nil {
		return nil, fmt.Errorf("start Postgres: %w", err)
	}
	if err = s.prepare(ctx); err != nil {
		return nil, errors.Join(fmt.Errorf("set up Postgres: %w", err), s.Close())
	}
	if err = s.Start(ctx); err != nil {
		return nil, errors.Join(err, s.Close())
	}
	return s, nil
}

// Port is the port that the server listens on.
func (s *Server) Port() int { return s.cfg.Port }

// URL reaches a database as the superuser. It holds the password, so it does not
// belong in a log. The database "postgres" always exists.
func (s *Server) URL(database string) string {
	u := url.URL{
		Scheme: "postgres", User: url.UserPassword(superuser, s.password), Host: reserve.Addr(s.cfg.Port),
		Path: "/" + database, RawQuery: "sslmode=disable",
	}
	return u.String()
}

// Bin is the path of a program of this installation, such as pg_dump.
func (s *Server) Bin(program string) string { return filepath.Join(s.cfg.BinDir, program) }

// Start starts a stopped or crashed server again. It does nothing to one that is running.
func (s *Server) Start(ctx context.Context) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.running != nil {
		select {
		case <-s.running.Done():
			s.running.Close()
			s.running = nil
		default:
			return nil
		}
	}
	if err := s.launch(ctx); err != nil {
		return fmt.Errorf("start Postgres on %s: %w", reserve.Addr(s.cfg.Port), err)
	}
	return nil
}

// Stop disconnects the clients and shuts down cleanly. The port and the data stay reserved.
func (s *Server) Stop() error { return s.end(syscall.SIGINT) }

// Crash ends every server process at once with no checkpoint, so the next Start recovers from the log.
func (s *Server) Crash() error { return s.end(syscall.SIGQUIT) }

// Close stops the server for good. Its data stays.
func (s *Server) Close() error {
	err := s.Stop()
	s.releasePort()
	_ = s.lock.Close()
	return err
}

func (s *Server) end(sig syscall.Signal) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	child := s.running
	if child == nil {
		return nil
	}
	s.running = nil
	defer child.Close()
	child.Signal(sig)
	select {
	case <-child.Done():
		return nil
	case <-time.After(stopTimeout):
		return fmt.Errorf("stop Postgres: not down after %s, so it was aborted and will recover at its next start", stopTimeout)
	}
}

func (s *Server) launch(ctx context.Context) error {
	log, err := os.OpenFile(s.path("postgres.log"), os.O_CREATE|os.O_TRUNC|os.O_WRONLY|os.O_APPEND, 0o600)
	if err != nil {
		return err
	}
	defer func() { _ = log.Close() }()
	child, err := s.spawn("postgres", log, s.settings(), pathFlag{"-D", s.path(dataDir)})
	if err != nil {
		return err
	}
	if err := s.awaitReady(ctx, child); err != nil {
		child.Close()
		said, _ := os.ReadFile(log.Name())
		return fmt.Errorf("%w\n%s", err, lastLines(string(said)))
	}
	s.running = child
	return nil
}

func (s *Server) settings() []string {
	settings := map[string]string{}
	if s.cfg.NoSync {
		settings["fsync"], settings["full_page_writes"] = "off", "off"
	}
	maps.Copy(settings, s.cfg.Settings)
	settings["listen_addresses"], settings["port"] = reserve.Host, strconv.Itoa(s.cfg.Port)
	settings["unix_socket_directories"] = ""
	var args []string
	for _, name := range slices.Sorted(maps.Keys(settings)) {
		args = append(args, "-c", name+"="+settings[name])
	}
	return args
}

func (s *Server) awaitReady(ctx context.Context, child *tether.Child) error {
	ctx, cancel := context.WithTimeout(ctx, startTimeout)
	defer cancel()
	for {
		// The password is offered only once the port is known to be ours.
		var err error
		if s.listening() {
			if err = s.ping(ctx); err == nil {
				return nil
			}
			const invalidPassword = "28P01"
			if refusal, ok := errors.AsType[*pgconn.PgError](err); ok && refusal.Code == invalidPassword {
				return fmt.Errorf("the password in %s is not the server's: %w", s.path(passwordFile), err)
			}
		}
		select {
		case <-child.Done():
			return errors.Join(errors.New("the server exited"), child.Err())
		case <-ctx.Done():
			return errors.Join(ctx.Err(), err)
		case <-time.After(20 * time.Millisecond):
		}
	}
}

// listening reads the status that the server keeps on the eighth line of its PID file, as pg_ctl does.
func (s *Server) listening() bool {
	text, _ := os.ReadFile(s.path(dataDir, "postmaster.pid"))
	lines := strings.Split(string(text), "\n")
	return len(lines) >= 8 && strings.TrimSpace(lines[7]) == "ready"
}

func (s *Server) ping(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, 10*time.Second)
	defer cancel()
	conn, err := pgconn.Connect(ctx, s.URL("postgres"))
	if err != nil {
		return err
	}
	return conn.Close(ctx)
}

// EnsureDatabase creates a database unless it exists, and returns its URL.
func (s *Server) EnsureDatabase(ctx context.Context, name string) (string, error) {
	const duplicateDatabase = "42P04"
	err := s.exec(ctx, "CREATE DATABASE "+pgx.Identifier{name}.Sanitize())
	if refusal, ok := errors.AsType[*pgconn.PgError](err); err != nil && (!ok || refusal.Code != duplicateDatabase) {
		return "", fmt.Errorf("create database %s: %w", name, err)
	}
	return s.URL(name), nil
}

// DropDatabase disconnects a database's clients and removes it, if it exists.
func (s *Server) DropDatabase(ctx context.Context, name string) error {
	if err := s.exec(ctx, "DROP DATABASE IF EXISTS "+pgx.Identifier{name}.Sanitize()+" WITH (FORCE)"); err != nil {
		return fmt.Errorf("drop database %s: %w", name, err)
	}
	return nil
}

func (s *Server) exec(ctx context.Context, sql string) error {
	conn, err := pgconn.Connect(ctx, s.URL("postgres"))
	if err != nil {
		return err
	}
	return errors.Join(conn.Exec(ctx, sql).Close(), conn.Close(ctx))
}

func (s *Server) path(names ...string) string {
	return filepath.Join(s.cfg.Dir, filepath.Join(names...))
}

func lastLines(text string) string {
	lines := strings.Split(strings.TrimSpace(text), "\n")
	return strings.Join(lines[max(len(lines)-10, 0):], "\n")
}
