// Package loopback is the HTTP server under every stand-in.
package loopback

import (
	"context"
	"crypto/rand"
	"crypto/subtle"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sandmeter/sandmeter/internal/stack/embedded/reserve"
)

// Server owns a stand-in's listeners and every goroutine that serves them.
type Server struct {
	// Ctx ends at Stop.
	Ctx    context.Context
	cancel context.CancelFunc
	// Work counts the goroutines that the owner waits for after Stop.
	Work sync.WaitGroup
	gate sync.RWMutex // orders new requests against Stop's wait for them

	mu        sync.Mutex
	sites     []*site
	unplugged bool
	stopped   bool
}

// site is one port and what is served there. The port stays ours while nothing listens on it.
type site struct {
	port    int
	release func()
	handler http.Handler
	server  *http.Server
}

// New makes a Server that listens nowhere yet.
func New() *Server {
	ctx, cancel := context.WithCancel(context.Background())
	return &Server{Ctx: ctx, cancel: cancel}
}

// Listen serves h on a free loopback port, and gives its URL.
func (s *Server) Listen(h http.Handler) (string, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.stopped || s.unplugged {
		return "", net.ErrClosed
	}
	port, release, err := reserve.Port(0)
	if err != nil {
		return "", err
	}
	at := &site{port: port, release: release, handler: h}
	if err := s.open(at); err != nil {
		release()
		return "", err
	}
	s.sites = append(s.sites, at)
	return "http://" + reserve.Addr(port), nil
}

func (s *Server) open(at *site) error {
	listener, err := net.Listen("tcp", reserve.Addr(at.port))
	if err != nil {
		return fmt.Errorf("listen on loopback: %w", err)
	}
	srv := &http.Server{
		ReadHeaderTimeout: time.Minute,
		BaseContext:       func(net.Listener) context.Context { return s.Ctx },
		Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if !s.Admit() {
				HangUp()
			}
			defer s.Work.Done()
			at.handler.ServeHTTP(w, r)
		}),
	}
	at.server = srv
	s.Work.Go(func() { _ = srv.Serve(listener) })
	return nil
}

func (at *site) close() {
	if at.server != nil {
		_ = at.server.Close()
		at.server = nil
	}
}

// Unplug breaks every connection and refuses new ones, until Plug.
func (s *Server) Unplug() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.unplugged = true
	for _, at := range s.sites {
		at.close()
		reserve.AwaitVacant(at.port)
	}
}

// Plug listens again at the same addresses.
func (s *Server) Plug() (err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.unplugged = false
	for _, at := range s.sites {
		if at.server == nil {
			err = errors.Join(err, s.open(at))
		}
	}
	return err
}

// Admit counts a piece of work in, unless the server is stopping.
func (s *Server) Admit() bool {
	s.gate.RLock()
	defer s.gate.RUnlock()
	if s.Ctx.Err() != nil {
		return false
	}
	s.Work.Add(1)
	return true
}

// Stop closes every connection. The caller then waits for work.
func (s *Server) Stop() {
	s.mu.Lock()
	for _, at := range s.sites {
		at.close()
		at.release()
	}
	s.sites, s.stopped = nil, true
	s.mu.Unlock()
	s.gate.Lock()
	defer s.gate.Unlock()
	s.cancel()
}

// Switchboard holds switches that are read far more often than set.
type Switchboard[T any] struct {
	mu      sync.Mutex
	current atomic.Pointer[T]
}

func (b *Switchboard[T]) Get() (value T) {
	if p := b.current.Load(); p != nil {
		value = *p
	}
	return value
}

func (b *Switchboard[T]) Set(change func(*T)) {
	b.mu.Lock()
	defer b.mu.Unlock()
	next := b.Get()
	change(&next)
	b.current.Store(&next)
}

// Object is a JSON reply. Replies are not structs because switches change their keys.
type Object = map[string]any

func Encode(body any) []byte {
	data, err := json.Marshal(body)
	if err != nil {
		panic(err) // only a bug of ours makes a reply that is not JSON
	}
	return data
}

func WriteJSON(w http.ResponseWriter, status int, body any) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_, _ = w.Write(Encode(body))
}

func RandomHex(bytes int) string {
	b := make([]byte, bytes)
	_, _ = rand.Read(b)
	return hex.EncodeToString(b)
}

func SameSecret(a, b string) bool { return subtle.ConstantTimeCompare([]byte(a), []byte(b)) == 1 }

func Bearer(r *http.Request) string {
	if token, ok := strings.CutPrefix(r.Header.Get("Authorization"), "Bearer "); ok {
		return token
	}
	return ""
}

const MaxBody = 512 << 20

// HangUp closes the connection of the request being served, with no proper end.
func HangUp() { panic(http.ErrAbortHandler) }

// Sleep reports whether d passed before ctx ended.
func Sleep(ctx context.Context, d time.Duration) bool {
	if d <= 0 {
		return true
	}
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}

func Keep[T any](list []T, wanted func(T) bool) []T {
	var kept []T
	for _, item := range list {
		if wanted(item) {
			kept = append(kept, item)
		}
	}
	return kept
}
