// Package scripted is a loopback server that gives set replies in order, for
// testing how a provider client reads what no stand-in would say.
package scripted

import (
	"context"
	"errors"
	"io"
	"maps"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/sandmeter/sandmeter/internal/providers"
)

// Secret stands for a key, an env value or command text. [Check] fails if an error shows it.
const Secret = "s3cr3t"

// Reply answers one request.
type Reply struct {
	// To, if set, is the method and path that the request must have.
	To string
	// Status is 200 if zero.
	Status int
	Header http.Header
	Body   string
	// Handler, if set, answers instead.
	Handler http.HandlerFunc
}

// Drop reads a request and closes the connection.
var Drop = Reply{Handler: func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) }}

// Request is one that the server got.
type Request struct {
	*http.Request
	Content string
}

// Server fails its test unless it gets exactly one request for each reply.
type Server struct {
	*httptest.Server
	mu       sync.Mutex
	requests []Request
}

// Serve starts a Server, which the end of the test stops.
func Serve(t testing.TB, replies ...Reply) *Server {
	t.Helper()
	s := &Server{}
	s.Server = httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		content, _ := io.ReadAll(r.Body)
		s.mu.Lock()
		n := len(s.requests)
		s.requests = append(s.requests, Request{r, string(content)})
		s.mu.Unlock()
		if n >= len(replies) {
			t.Errorf("unexpected request %s %s", r.Method, r.URL)
			w.WriteHeader(http.StatusTeapot)
			return
		}
		if to := replies[n].To; to != "" && to != r.Method+" "+r.URL.Path {
			t.Errorf("request %d is %s %s, want %s", n, r.Method, r.URL.Path, to)
		}
		replies[n].write(w, r)
	}))
	t.Cleanup(func() {
		s.Close()
		if got := len(s.Requests()); got < len(replies) {
			t.Errorf("got %d requests, want %d", got, len(replies))
		}
	})
	return s
}

func (reply Reply) write(w http.ResponseWriter, r *http.Request) {
	if reply.Handler != nil {
		reply.Handler(w, r)
		return
	}
	maps.Copy(w.Header(), reply.Header)
	w.WriteHeader(max(reply.Status, http.StatusOK))
	_, _ = io.WriteString(w, reply.Body)
}

// Requests gives those received so far.
func (s *Server) Requests() []Request {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.requests)
}

// Outcome is what callers act on in a failure. The zero Outcome is success.
type Outcome struct {
	Kind                error
	NoEffect, Permanent bool
	RetryAfter          time.Duration
}

// Refusal is a failure without effect.
func Refusal(kind error) Outcome { return Outcome{Kind: kind, NoEffect: true} }

// Unclear is a fault whose effect is not known.
var Unclear = Outcome{Kind: providers.ErrUnavailable}

// Check compares err with what is wanted.
func Check(t testing.TB, err error, want Outcome) {
	t.Helper()
	var got Outcome
	if e, ok := errors.AsType[*providers.Error](err); ok {
		got = Outcome{e.Kind, e.NoEffect, e.Permanent, e.RetryAfter}
	} else if err != nil {
		t.Fatalf("got %T, want *providers.Error: %v", err, err)
	}
	if got != want {
		t.Errorf("got %+v, want %+v; the error is %v", got, want, err)
	}
	if err != nil && strings.Contains(strings.ToLower(err.Error()), Secret) {
		t.Errorf("the error shows a secret: %v", err)
	}
}

// ListIDs reads every page, and gives what it had when one fails.
func ListIDs(ctx context.Context, provider providers.Provider, filter providers.Filter) (ids []string, err error) {
	for cursor := ""; ; {
		page, err := provider.List(ctx, filter, cursor)
		for _, sandbox := range page.Sandboxes {
			ids = append(ids, sandbox.ID)
		}
		if cursor = page.Next; err != nil || cursor == "" {
			return ids, err
		}
	}
}
