// Package natsd runs a NATS server with JetStream inside this process.
//
// It listens on loopback only, leaves signals to the program, and keeps its
// port and its data from Stop to Start.
package natsd

import (
	"errors"
	"fmt"
	"log/slog"
	"net/url"
	"os"
	"sync"
	"time"

	"github.com/nats-io/nats-server/v2/server"

	"github.com/sandmeter/sandmeter/internal/stack/embedded/reserve"
)

const startTimeout = time.Minute

// Config describes a server. Only StoreDir is required.
type Config struct {
	// StoreDir holds the streams. It is created if missing, and serves one server at a time.
	StoreDir string
	// Port is the client port; 0 picks a free one.
	Port int
	// Token, if set, is required of every client.
	Token string
	// NoSync turns off sync_interval: always, so a power cut can lose acknowledged writes.
	NoSync bool
	// ConfigFile is a nats-server configuration, for accounts or TLS. The fields
	// above override it, and its monitoring port is not opened.
	ConfigFile string
	// Tune may change the options before each start.
	Tune func(*server.Options)
	// Log receives the server's warnings and errors; nil drops them.
	Log *slog.Logger
}

// Server is an embedded NATS server. It is safe for concurrent use.
type Server struct {
	cfg         Config
	lock        *os.File
	releasePort func()

	mu      sync.Mutex
	running *server.Server
}

// Start starts a server and returns once it accepts clients. The caller must Close it.
func Start(cfg Config) (*Server, error) {
	if cfg.Log == nil {
		cfg.Log = slog.New(slog.DiscardHandler)
	}
	s := &Server{cfg: cfg}
	var err error
	if s.cfg.Port, s.releasePort, err = reserve.Port(cfg.Port); err != nil {
		return nil, fmt.Errorf("start NATS: %w", err)
	}
	if s.lock, err = reserve.Dir(cfg.StoreDir); err != nil {
		s.releasePort()
		return nil, fmt.Errorf("start NATS: %w", err)
	}
	if err := s.Start(); err != nil {
		s.Close()
		return nil, err
	}
	return s, nil
}

// Port is the client port.
func (s *Server) Port() int { return s.cfg.Port }

// URL is what a client connects to. It holds the token, so it does not belong in a log.
func (s *Server) URL() string {
	u := url.URL{Scheme: "nats", Host: reserve.Addr(s.cfg.Port)}
	if s.cfg.Token != "" {
		u.User = url.User(s.cfg.Token)
	}
	return u.String()
}

// Running is the server underneath, or nil while it is stopped.
func (s *Server) Running() *server.Server {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.running
}

// Start starts a stopped server again. It does nothing to one that is running.
func (s *Server) Start() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.running != nil {
		return nil
	}
	opts, err := s.options()
	if err == nil {
		s.running, err = launch(opts, s.cfg.Log)
	}
	if err != nil {
		return fmt.Errorf("start NATS on %s: %w", reserve.Addr(s.cfg.Port), err)
	}
	return nil
}

// Stop shuts the server down and waits for it. The port and the store stay reserved.
func (s *Server) Stop() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.running != nil {
		s.running.Shutdown()
		s.running.WaitForShutdown()
		s.running = nil
		reserve.AwaitVacant(s.cfg.Port)
	}
}

// Close stops the server for good. Its data stays.
func (s *Server) Close() {
	s.Stop()
	s.releasePort()
	_ = s.lock.Close()
}

func (s *Server) options() (*server.Options, error) {
	opts := &server.Options{}
	if s.cfg.ConfigFile != "" {
		var err error
		if opts, err = server.ProcessConfigFile(s.cfg.ConfigFile); err != nil {
			return nil, err
		}
	}
	opts.Host, opts.Port, opts.HTTPPort = reserve.Host, s.cfg.Port, 0
	opts.JetStream, opts.StoreDir, opts.SyncAlways = true, s.cfg.StoreDir, !s.cfg.NoSync
	opts.NoSigs = true
	if s.cfg.Token != "" {
		opts.Authorization = s.cfg.Token
	}
	if s.cfg.Tune != nil {
		s.cfg.Tune(opts)
	}
	return opts, nil
}

func launch(opts *server.Options, log *slog.Logger) (*server.Server, error) {
	ns, err := server.NewServer(opts)
	if err != nil {
		return nil, err
	}
	fatal := make(chan error, 1)
	ns.SetLogger(logger{log: log, fatal: fatal}, false, false)
	ns.Start()
	for deadline := time.Now().Add(startTimeout); err == nil; {
		ready := ns.ReadyForConnections(50 * time.Millisecond)
		select {
		case err = <-fatal:
		default:
			if ready {
				return ns, nil
			}
			if time.Now().After(deadline) {
				err = errors.New("not ready after " + startTimeout.String())
			}
		}
	}
	ns.Shutdown()
	ns.WaitForShutdown()
	return nil, err
}
