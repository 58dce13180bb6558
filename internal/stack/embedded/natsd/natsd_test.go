package natsd_test

import (
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/sandmeter/sandmeter/internal/stack/embedded/natsd"
	"github.com/sandmeter/sandmeter/internal/stack/embedded/reserve"
)

func start(t *testing.T, cfg natsd.Config) *natsd.Server {
	t.Helper()
	s, err := natsd.Start(cfg)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(s.Close)
	return s
}

func TestDefaultsAreDurableAndLocal(t *testing.T) {
	t.Parallel()
	s := start(t, natsd.Config{StoreDir: t.TempDir()}).Running()
	if !s.JetStreamConfig().SyncAlways || !strings.HasPrefix(s.Addr().String(), "127.0.0.1:") {
		t.Fatalf("listening on %s with %+v", s.Addr(), s.JetStreamConfig())
	}
}

func TestTokenIsRequired(t *testing.T) {
	t.Parallel()
	s := start(t, natsd.Config{StoreDir: t.TempDir(), Token: "a/b@c"})
	nc, err := nats.Connect(s.URL(), nats.Timeout(time.Minute))
	if err != nil {
		t.Fatal(err)
	}
	nc.Close()
	if _, err := nats.Connect(reserve.Addr(s.Port()), nats.Timeout(time.Minute)); !errors.Is(err, nats.ErrAuthorization) {
		t.Fatalf("without the token: %v", err)
	}
}

func TestBusyPortIsNamed(t *testing.T) {
	t.Parallel()
	port, store := start(t, natsd.Config{StoreDir: t.TempDir()}).Port(), t.TempDir()
	if _, err := natsd.Start(natsd.Config{StoreDir: store, Port: port}); err == nil || !strings.Contains(err.Error(), "already in use") {
		t.Fatalf("got %v", err)
	}
	start(t, natsd.Config{StoreDir: store})
}

func TestStoreServesOneServer(t *testing.T) {
	t.Parallel()
	cfg := natsd.Config{StoreDir: t.TempDir()}
	start(t, cfg)
	if _, err := natsd.Start(cfg); !errors.Is(err, reserve.ErrInUse) {
		t.Fatalf("got %v", err)
	}
}
