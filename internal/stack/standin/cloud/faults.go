package cloud

import (
	"bytes"
	"cmp"
	"context"
	"io"
	"maps"
	"net/http"
	"strings"
	"sync"
	"time"

	"github.com/sandmeter/sandmeter/internal/stack/standin"
	"github.com/sandmeter/sandmeter/internal/stack/standin/loopback"
)

// SetFault installs the hook that is asked about every request, or with nil
// removes it. The hook is called concurrently, and may call the stand-in's methods.
func (c *Cloud) SetFault(hook func(standin.Request) standin.Fault) { c.hook.Store(&hook) }

// requestLog is apart from the sandboxes' lock, and holds no bodies.
type requestLog struct {
	mu      sync.Mutex
	entries []logEntry
	counts  map[standin.Call]int
	window  time.Time
	used    int
}

type logEntry struct {
	unixNano int64
	call     standin.Call
	sandbox  string
}

// Requests lists every request so far, those refused by a fault or limit included.
func (c *Cloud) Requests() []standin.Request {
	c.log.mu.Lock()
	entries := c.log.entries
	c.log.mu.Unlock()
	list := make([]standin.Request, len(entries))
	for i, e := range entries {
		list[i] = standin.Request{Time: time.Unix(0, e.unixNano), Call: e.call, Sandbox: e.sandbox}
	}
	return list
}

// Count is the number of requests of these kinds or, given none, of all.
func (c *Cloud) Count(calls ...standin.Call) int {
	c.log.mu.Lock()
	defer c.log.mu.Unlock()
	if len(calls) == 0 {
		return len(c.log.entries)
	}
	n := 0
	for _, call := range calls {
		n += c.log.counts[call]
	}
	return n
}

// record logs a request, and gives how long it should have waited if it is over the limit.
func (l *requestLog) record(r standin.Request, limits standin.Switches) time.Duration {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.entries = append(l.entries, logEntry{r.Time.UnixNano(), r.Call, strings.Clone(r.Sandbox)})
	l.counts[r.Call]++
	if limits.RateLimit <= 0 {
		return 0
	}
	if !r.Time.Before(l.window) {
		l.window, l.used = r.Time.Add(cmp.Or(limits.RateWindow, time.Minute)), 0
	}
	if l.used++; l.used > limits.RateLimit {
		return l.window.Sub(r.Time)
	}
	return 0
}

// Exchange is a request being served.
type Exchange struct {
	standin.Request
	W     http.ResponseWriter
	R     *http.Request
	fault standin.Fault
}

// Refusal is an error reply in the making. Each API gives it its own form.
type Refusal struct {
	Status     int
	Code       string
	Message    string
	RetryAfter time.Duration
}

// Refuse makes a refusal. An empty code gets the provider's usual one for the status.
func Refuse(status int, code, message string) *Refusal {
	return &Refusal{Status: status, Code: code, Message: message}
}

// After asks the caller to wait before it tries again.
func (r *Refusal) After(delay time.Duration) *Refusal {
	r.RetryAfter = delay
	return r
}

// Handler answers a request itself, or gives the refusal to answer with.
type Handler func(*Exchange) *Refusal

// API is one of a provider's HTTP interfaces.
type API struct {
	// Limited subjects it to the rate limit.
	Limited bool
	Fail    func(http.ResponseWriter, *Refusal)
}

// Receive reads the whole body first: only then does net/http notice a caller leaving.
func Receive(w http.ResponseWriter, r *http.Request, call standin.Call, sandbox string) *Exchange {
	body, err := io.ReadAll(http.MaxBytesReader(w, r.Body, loopback.MaxBody))
	if err != nil {
		loopback.HangUp()
	}
	r.Body = io.NopCloser(bytes.NewReader(body))
	return &Exchange{Request: standin.Request{Time: time.Now(), Call: call, Sandbox: sandbox, Body: body}, W: w, R: r}
}

// Serve takes a request through the log, the rate limit and the fault hook to its handler.
func (c *Cloud) Serve(a API, x *Exchange, handle Handler) {
	var limits standin.Switches
	if a.Limited {
		limits = c.provider.Common()
	}
	if wait := c.log.record(x.Request, limits); wait > 0 {
		a.Fail(x.W, &Refusal{Status: http.StatusTooManyRequests, Message: "Rate limit exceeded", RetryAfter: wait})
		return
	}
	if hook := c.hook.Load(); hook != nil && *hook != nil {
		x.fault = (*hook)(x.Request)
	}
	if no := c.misbehave(x, handle); no != nil {
		a.Fail(x.W, no)
	}
}

func (c *Cloud) misbehave(x *Exchange, handle Handler) *Refusal {
	f := x.fault
	if f.Hang {
		<-x.R.Context().Done()
	}
	if f.Hang || !loopback.Sleep(x.R.Context(), f.Delay) || f.Drop {
		loopback.HangUp()
	}
	late := f.Late > 0 || f.LateUntil != nil
	if f.Status != 0 {
		switch {
		case late:
			unheard := x.unheard()
			c.Work.Go(func() {
				if c.putOff(f) {
					handle(unheard)
				}
			})
		case f.LoseReply:
			handle(x.unheard())
		}
		maps.Copy(x.W.Header(), f.Header)
		if f.Body != "" {
			x.W.WriteHeader(f.Status)
			_, _ = io.WriteString(x.W, f.Body)
			return nil
		}
		return &Refusal{f.Status, f.Code, http.StatusText(f.Status), f.RetryAfter}
	}
	if late && !c.putOff(f) {
		loopback.HangUp()
	}
	if f.LoseReply {
		handle(x.unheard())
		loopback.HangUp()
	}
	return handle(x)
}

// putOff waits for a late fault's moment. It reports false if the stand-in closed first.
func (c *Cloud) putOff(f standin.Fault) bool {
	if f.LateUntil != nil {
		select {
		case <-f.LateUntil:
		case <-c.Ctx.Done():
			return false
		}
	}
	return loopback.Sleep(c.Ctx, f.Late)
}

// unheard is the same request from a caller who has left.
func (x *Exchange) unheard() *Exchange {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	return &Exchange{Request: x.Request, W: nowhere{}, R: x.R.Clone(ctx)}
}

type nowhere struct{}

func (nowhere) Header() http.Header { return http.Header{} }

func (nowhere) Write(p []byte) (int, error) { return len(p), nil }

func (nowhere) WriteHeader(int) {}
