package testenv

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/sandmeter/sandmeter/internal/stack/embedded/natsd"
)

// NATSOption changes a test's NATS server.
type NATSOption func(*natsd.Config)

// SyncAlways syncs every write to disk, as a deployment does. Tests default to not doing so.
func SyncAlways() NATSOption { return func(c *natsd.Config) { c.NoSync = false } }

// Token makes the server require a token, which URL then holds.
func Token(token string) NATSOption { return func(c *natsd.Config) { c.Token = token } }

// ConfigFile loads a nats-server configuration, apart from its addresses, store and syncing.
func ConfigFile(path string) NATSOption { return func(c *natsd.Config) { c.ConfigFile = path } }

// Tune changes the server's options before each start.
func Tune(tune func(*server.Options)) NATSOption {
	return func(c *natsd.Config) {
		earlier := c.Tune
		c.Tune = func(o *server.Options) {
			if earlier != nil {
				earlier(o)
			}
			tune(o)
		}
	}
}

// NATSServer is a test's own NATS server with JetStream.
type NATSServer struct {
	t      testing.TB
	store  string
	server *natsd.Server
}

// NATS starts a server with no streams.
func NATS(t testing.TB, opts ...NATSOption) *NATSServer {
	t.Helper()
	cfg := natsd.Config{StoreDir: t.TempDir(), NoSync: true, Tune: func(o *server.Options) {
		// By default a client has 2 s for each, which one on a busy machine can miss.
		o.AuthTimeout, o.TLSTimeout = Patience.Seconds(), Patience.Seconds()
	}}
	for _, opt := range opts {
		opt(&cfg)
	}
	s, err := natsd.Start(cfg)
	must(t, err)
	t.Cleanup(s.Close)
	return &NATSServer{t: t, store: cfg.StoreDir, server: s}
}

// URL is the same across restarts.
func (s *NATSServer) URL() string { return s.server.URL() }

// Conn opens a connection that outlasts restarts and closes with the test.
func (s *NATSServer) Conn(t testing.TB, opts ...nats.Option) *nats.Conn {
	t.Helper()
	return connect(t, s.URL(), opts...)
}

// JetStream is the JetStream API on a new Conn.
func (s *NATSServer) JetStream(t testing.TB) jetstream.JetStream {
	t.Helper()
	return jetStream(t, s.Conn(t))
}

// Stop shuts the server down, keeping its data.
func (s *NATSServer) Stop() { s.server.Stop() }

// Start starts a stopped server on the same port.
func (s *NATSServer) Start() {
	s.t.Helper()
	must(s.t, s.server.Start())
}

// Restart is Stop and then Start.
func (s *NATSServer) Restart() {
	s.t.Helper()
	s.Stop()
	s.Start()
}

// Wipe loses every stream. A running server is restarted for it; a stopped one stays stopped.
func (s *NATSServer) Wipe() {
	s.t.Helper()
	wasRunning := s.server.Running() != nil
	s.Stop()
	must(s.t, os.RemoveAll(s.StoreDir()))
	if wasRunning {
		s.Start()
	}
}

// DeleteStream returns once the stream's files are gone. NATS removes them after it has
// answered, and a second deletion that comes meanwhile leaves its messages for the next stream of that name.
func (s *NATSServer) DeleteStream(js jetstream.JetStream, name string) {
	s.t.Helper()
	must(s.t, js.DeleteStream(s.t.Context(), name))
	Eventually(s.t, "the files of "+name+" to go", func() bool {
		left, err := filepath.Glob(filepath.Join(s.StoreDir(), "*", "streams", "."+name))
		return err == nil && left == nil
	})
}

// StoreDir holds the streams. While the server is stopped, a test may copy it or put a copy back.
func (s *NATSServer) StoreDir() string { return filepath.Join(s.store, server.JetStreamStoreDir) }

func connect(t testing.TB, url string, opts ...nats.Option) *nats.Conn {
	t.Helper()
	nc, err := nats.Connect(url, append([]nats.Option{
		nats.MaxReconnects(-1), nats.ReconnectWait(20 * time.Millisecond), nats.ReconnectJitter(0, 0), nats.Timeout(Patience),
	}, opts...)...)
	must(t, err)
	t.Cleanup(nc.Close)
	return nc
}

func jetStream(t testing.TB, nc *nats.Conn) jetstream.JetStream {
	t.Helper()
	js, err := jetstream.New(nc)
	must(t, err)
	return js
}
