package standin

import (
	"context"
	"crypto/rand"
	"crypto/subtle"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"
)

// server owns a stand-in's listeners and every goroutine that serves them.
type server struct {
	ctx     context.Context
	cancel  context.CancelFunc
	work    sync.WaitGroup
	gate    sync.RWMutex // orders new requests against stop's wait for them
	servers []*http.Server
}

func newServer() *server {
	ctx, cancel := context.WithCancel(context.Background())
	return &server{ctx: ctx, cancel: cancel}
}

// listen serves h on a free loopback port, and gives its URL.
func (s *server) listen(h http.Handler) (string, error) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return "", fmt.Errorf("listen on loopback: %w", err)
	}
	srv := &http.Server{
		ReadHeaderTimeout: time.Minute,
		BaseContext:       func(net.Listener) context.Context { return s.ctx },
		Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if !s.admit() {
				hangUp()
			}
			defer s.work.Done()
			h.ServeHTTP(w, r)
		}),
	}
	s.servers = append(s.servers, srv)
	s.work.Go(func() { _ = srv.Serve(listener) })
	return "http://" + listener.Addr().String(), nil
}

// admit counts a piece of work in, unless the server is stopping.
func (s *server) admit() bool {
	s.gate.RLock()
	defer s.gate.RUnlock()
	if s.ctx.Err() != nil {
		return false
	}
	s.work.Add(1)
	return true
}

// stop closes every connection. The caller then waits for work.
func (s *server) stop() {
	for _, srv := range s.servers {
		_ = srv.Close()
	}
	s.gate.Lock()
	defer s.gate.Unlock()
	s.cancel()
}

// switchboard holds switches that are read far more often than set.
type switchboard[T any] struct {
	mu      sync.Mutex
	current atomic.Pointer[T]
}

func (b *switchboard[T]) get() (value T) {
	if p := b.current.Load(); p != nil {
		value = *p
	}
	return value
}

func (b *switchboard[T]) set(change func(*T)) {
	b.mu.Lock()
	defer b.mu.Unlock()
	next := b.get()
	change(&next)
	b.current.Store(&next)
}

// object is a JSON reply. Replies are not structs because switches change their keys.
type object = map[string]any

func encode(body any) []byte {
	data, err := json.Marshal(body)
	if err != nil {
		panic(err) // only a bug of ours makes a reply that is not JSON
	}
	return data
}

func writeJSON(w http.ResponseWriter, status int, body any) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_, _ = w.Write(encode(body))
}

// decode reads a JSON body, which may be empty.
func (x *exchange) decode(into any) *refusal {
	if len(x.Body) == 0 {
		return nil
	}
	if err := json.Unmarshal(x.Body, into); err != nil {
		return refuse(http.StatusBadRequest, "", "invalid body: "+err.Error())
	}
	return nil
}

func (x *exchange) query(name string) string { return x.r.URL.Query().Get(name) }

// number reads a query parameter, giving fallback if it is absent and -1 if it is no number.
func (x *exchange) number(name string, fallback int) int {
	text := x.query(name)
	if text == "" {
		return fallback
	}
	n, err := strconv.ParseInt(text, 10, 32)
	if err != nil {
		return -1
	}
	return int(n)
}

func randomHex(bytes int) string {
	b := make([]byte, bytes)
	_, _ = rand.Read(b)
	return hex.EncodeToString(b)
}

func sameSecret(a, b string) bool { return subtle.ConstantTimeCompare([]byte(a), []byte(b)) == 1 }

func bearer(r *http.Request) string {
	if token, ok := strings.CutPrefix(r.Header.Get("Authorization"), "Bearer "); ok {
		return token
	}
	return ""
}

func seconds(n int) time.Duration { return time.Duration(n) * time.Second }

func wholeSeconds(d time.Duration) int64 { return int64((d + time.Second - 1) / time.Second) }

// stamp is a time as the providers write it, or null.
func stamp(t time.Time) any {
	if t.IsZero() {
		return nil
	}
	return t.UTC().Format(time.RFC3339Nano)
}

// capped lowers n to a switch's limit, if that is set.
func capped(n, limit int) int {
	if limit > 0 {
		return min(n, limit)
	}
	return n
}
