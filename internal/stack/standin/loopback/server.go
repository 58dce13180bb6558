// Package loopback is the HTTP server under every stand-in.
package loopback

import (
	"context"
	"crypto/rand"
	"crypto/subtle"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"time"
)

// Server owns a stand-in's listeners and every goroutine that serves them.
type Server struct {
	Ctx     context.Context
	cancel  context.CancelFunc
	Work    sync.WaitGroup
	gate    sync.RWMutex // orders new requests against stop's wait for them
	servers []*http.Server
}

func New() *Server {
	ctx, cancel := context.WithCancel(context.Background())
	return &Server{Ctx: ctx, cancel: cancel}
}

// Listen serves h on a free loopback port, and gives its URL.
func (s *Server) Listen(h http.Handler) (string, error) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return "", fmt.Errorf("listen on loopback: %w", err)
	}
	srv := &http.Server{
		ReadHeaderTimeout: time.Minute,
		BaseContext:       func(net.Listener) context.Context { return s.Ctx },
		Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if !s.Admit() {
				HangUp()
			}
			defer s.Work.Done()
			h.ServeHTTP(w, r)
		}),
	}
	s.servers = append(s.servers, srv)
	s.Work.Go(func() { _ = srv.Serve(listener) })
	return "http://" + listener.Addr().String(), nil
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
	for _, srv := range s.servers {
		_ = srv.Close()
	}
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
