package standin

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
)

// Call is a kind of request.
type Call string

// The calls.
const (
	CallCreate Call = "create"
	CallGet    Call = "get"
	// CallFind is MIOSA's lookup by name. E2B has only CallList.
	CallFind Call = "find"
	CallList Call = "list"
	// CallReadiness is MIOSA's readiness and envd's health.
	CallReadiness Call = "readiness"
	// CallResume includes E2B's connect.
	CallResume Call = "resume"
	// CallPause includes MIOSA's stop.
	CallPause   Call = "pause"
	CallRenew   Call = "renew"
	CallRestart Call = "restart"
	CallUpdate  Call = "update"
	CallDestroy Call = "destroy"
	CallUsage   Call = "usage"
	CallPricing Call = "pricing"
	CallEvents  Call = "events"
	CallMetrics Call = "metrics"
	CallExec    Call = "exec"
	CallUpload  Call = "upload"
	// CallFiles is any other file call.
	CallFiles Call = "files"
	// CallTerminal opens a terminal.
	CallTerminal Call = "terminal"
	// CallAttach is MIOSA's terminal socket and envd's Connect.
	CallAttach Call = "attach"
	// CallProcess lists, signals, feeds, resizes or removes a process or terminal.
	CallProcess Call = "process"
)

// Request is a request that bore the right key.
type Request struct {
	Time time.Time
	Call Call
	// Sandbox is "" if the request names none by ID.
	Sandbox string
	// Body is given to a fault hook, and not kept in the log.
	Body []byte
}

// Fault is what goes wrong with one request. The zero value is nothing.
type Fault struct {
	// Delay comes first. If the caller leaves meanwhile, nothing is done.
	Delay time.Duration
	// Hang does nothing until the caller leaves.
	Hang bool
	// Drop closes the connection, having done nothing.
	Drop bool

	// Status is the failure to answer with. Nothing is done, unless LoseReply,
	// Late or LateUntil is set too.
	Status int
	// Code is the provider's error code; the default suits Status.
	Code       string
	RetryAfter time.Duration
	// Body, if set, is sent with Status and Header as it is, in place of the provider's form of error.
	Body   string
	Header http.Header

	// LoseReply does the work, then closes the connection or answers Status.
	LoseReply bool
	// Late and LateUntil put the work off, and do it even if the caller has left.
	// With Status, the caller is answered at once.
	Late      time.Duration
	LateUntil <-chan struct{}

	// CutStream breaks a stream, and SilenceStream leaves it open with nothing
	// more to come, once it has carried AfterBytes of output, or else in place
	// of its end. The command runs on.
	CutStream, SilenceStream bool
	AfterBytes               int
}

// SetFault installs the hook that is asked about every request, or with nil
// removes it. The hook is called concurrently, and may call the stand-in's methods.
func (c *cloud) SetFault(hook func(Request) Fault) { c.hook.Store(&hook) }

// requestLog is apart from the sandboxes' lock, and holds no bodies.
type requestLog struct {
	mu      sync.Mutex
	entries []logEntry
	counts  map[Call]int
	window  time.Time
	used    int
}

type logEntry struct {
	unixNano int64
	call     Call
	sandbox  string
}

// Requests lists every request so far, those refused by a fault or limit included.
func (c *cloud) Requests() []Request {
	c.log.mu.Lock()
	entries := c.log.entries
	c.log.mu.Unlock()
	list := make([]Request, len(entries))
	for i, e := range entries {
		list[i] = Request{Time: time.Unix(0, e.unixNano), Call: e.call, Sandbox: e.sandbox}
	}
	return list
}

// Count is the number of requests of these kinds or, given none, of all.
func (c *cloud) Count(calls ...Call) int {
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
func (l *requestLog) record(r Request, limits Switches) time.Duration {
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

// exchange is a request being served.
type exchange struct {
	Request
	w     http.ResponseWriter
	r     *http.Request
	fault Fault
}

// refusal is an error reply in the making. Each API gives it its own form.
type refusal struct {
	status     int
	code       string
	message    string
	retryAfter time.Duration
}

func refuse(status int, code, message string) *refusal {
	return &refusal{status: status, code: code, message: message}
}

// after asks the caller to wait before it tries again.
func (r *refusal) after(delay time.Duration) *refusal {
	r.retryAfter = delay
	return r
}

type handler func(*exchange) *refusal

// api is one of a provider's HTTP interfaces.
type api struct {
	// limited subjects it to the rate limit.
	limited bool
	fail    func(http.ResponseWriter, *refusal)
}

const maxBody = 512 << 20

// receive reads the whole body first: only then does net/http notice a caller leaving.
func receive(w http.ResponseWriter, r *http.Request, call Call, sandbox string) *exchange {
	body, err := io.ReadAll(http.MaxBytesReader(w, r.Body, maxBody))
	if err != nil {
		hangUp()
	}
	r.Body = io.NopCloser(bytes.NewReader(body))
	return &exchange{Request: Request{Time: time.Now(), Call: call, Sandbox: sandbox, Body: body}, w: w, r: r}
}

// serve takes a request through the log, the rate limit and the fault hook to its handler.
func (c *cloud) serve(a api, x *exchange, handle handler) {
	var limits Switches
	if a.limited {
		limits = c.provider.common()
	}
	if wait := c.log.record(x.Request, limits); wait > 0 {
		a.fail(x.w, &refusal{status: http.StatusTooManyRequests, message: "Rate limit exceeded", retryAfter: wait})
		return
	}
	if hook := c.hook.Load(); hook != nil && *hook != nil {
		x.fault = (*hook)(x.Request)
	}
	if no := c.misbehave(x, handle); no != nil {
		a.fail(x.w, no)
	}
}

func (c *cloud) misbehave(x *exchange, handle handler) *refusal {
	f := x.fault
	if f.Hang {
		<-x.r.Context().Done()
	}
	if f.Hang || !sleep(x.r.Context(), f.Delay) || f.Drop {
		hangUp()
	}
	late := f.Late > 0 || f.LateUntil != nil
	if f.Status != 0 {
		switch {
		case late:
			unheard := x.unheard()
			c.work.Go(func() {
				if c.putOff(f) {
					handle(unheard)
				}
			})
		case f.LoseReply:
			handle(x.unheard())
		}
		maps.Copy(x.w.Header(), f.Header)
		if f.Body != "" {
			x.w.WriteHeader(f.Status)
			_, _ = io.WriteString(x.w, f.Body)
			return nil
		}
		return &refusal{f.Status, f.Code, http.StatusText(f.Status), f.RetryAfter}
	}
	if late && !c.putOff(f) {
		hangUp()
	}
	if f.LoseReply {
		handle(x.unheard())
		hangUp()
	}
	return handle(x)
}

// putOff waits for a late fault's moment. It reports false if the stand-in closed first.
func (c *cloud) putOff(f Fault) bool {
	if f.LateUntil != nil {
		select {
		case <-f.LateUntil:
		case <-c.ctx.Done():
			return false
		}
	}
	return sleep(c.ctx, f.Late)
}

// unheard is the same request from a caller who has left.
func (x *exchange) unheard() *exchange {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	return &exchange{Request: x.Request, w: nowhere{}, r: x.r.Clone(ctx)}
}

type nowhere struct{}

func (nowhere) Header() http.Header         { return http.Header{} }
func (nowhere) Write(p []byte) (int, error) { return len(p), nil }
func (nowhere) WriteHeader(int)             {}

// hangUp closes the connection of the request being served, with no proper end.
func hangUp() { panic(http.ErrAbortHandler) }

// sleep reports whether d passed before ctx ended.
func sleep(ctx context.Context, d time.Duration) bool {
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
