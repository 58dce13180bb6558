// Package httpcall is the HTTP plumbing that the provider clients share.
//
// A request that changes anything goes on the wire at most once, and no
// redirect is followed. A failure is a *[providers.Error] that holds nothing
// of the request, and of the reply only its status and a short code.
package httpcall

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"net/http/httptrace"
	"sync/atomic"
	"time"

	"github.com/sandmeter/sandmeter/internal/providers"
)

const (
	maxReply   = 8 << 20
	maxRefusal = 64 << 10
	// smallBody is what net/http can send in one write with the headers.
	smallBody = 4 << 10
)

// Linger is how long a finished stream is given to end, which frees its
// connection for the next call.
const Linger = 100 * time.Millisecond

// Classifier refines e, which has been filled in from the status alone, by
// what a provider's refusal says. Only it can set NoEffect.
type Classifier func(e *providers.Error, header http.Header, body []byte)

// Caller sends the requests of one provider.
type Caller struct {
	provider string
	client   http.Client
	classify Classifier
}

// New makes a Caller. The transport of client, which may be nil, must pass the
// request's context down to net/http: that is how we learn that a request never left.
func New(provider string, client *http.Client, classify Classifier) *Caller {
	c := &Caller{provider: provider, classify: classify}
	if client != nil {
		c.client = *client
	}
	// A redirect would carry our key to another host, or send a command again.
	c.client.CheckRedirect = func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }
	return c
}

// Request is one call to a provider.
type Request struct {
	// Call names the request in errors.
	Call   string
	Method string
	URL    string
	Header http.Header
	// JSON, if set, is encoded as the body. Otherwise Body is sent.
	JSON any
	Body []byte
}

// Fetch makes a call and reads its reply whole.
func (c *Caller) Fetch(ctx context.Context, r Request) ([]byte, http.Header, error) {
	resp, err := c.Open(ctx, r)
	if err != nil {
		return nil, nil, err
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(io.LimitReader(resp.Body, maxReply+1))
	if err != nil {
		return nil, nil, c.BrokeOff(ctx, r.Call, err)
	}
	if len(body) > maxReply {
		return nil, nil, c.Garbled(r.Call)
	}
	return body, resp.Header, nil
}

// Open makes a call and returns its 2xx reply, for the caller to read and close.
func (c *Caller) Open(ctx context.Context, r Request) (*http.Response, error) {
	if r.JSON != nil {
		var encoded bytes.Buffer
		encoder := json.NewEncoder(&encoded)
		encoder.SetEscapeHTML(false)
		if err := encoder.Encode(r.JSON); err != nil {
			return nil, c.unencodable(r.Call)
		}
		r.Body = encoded.Bytes()
		r.Header.Set("Content-Type", "application/json")
	}
	req, err := http.NewRequestWithContext(ctx, r.Method, r.URL, bytes.NewReader(r.Body))
	if err != nil {
		return nil, c.unencodable(r.Call)
	}
	if len(r.Body) > smallBody {
		req.Body = io.NopCloser(&forgetfulReader{r.Body})
	}
	req.Header = r.Header
	return c.Do(r.Call, req)
}

// Do is [Caller.Open] for a request built elsewhere.
func (c *Caller) Do(call string, req *http.Request) (*http.Response, error) {
	var connected atomic.Bool
	ctx := httptrace.WithClientTrace(req.Context(), &httptrace.ClientTrace{
		GotConn: func(httptrace.GotConnInfo) { connected.Store(true) },
	})
	req = req.WithContext(ctx)
	// Given a way to rewind the body, net/http sends a request with an
	// Idempotency-Key again when a kept connection breaks.
	req.GetBody = nil

	resp, err := c.client.Do(req)
	if err != nil {
		if !connected.Load() {
			return nil, c.neverConnected(call, err)
		}
		return nil, c.BrokeOff(ctx, call, err)
	}
	if resp.StatusCode/100 == 2 {
		return resp, nil
	}
	defer resp.Body.Close()
	// The status stands even if the body is cut short.
	body, _ := io.ReadAll(io.LimitReader(resp.Body, maxRefusal))
	e := c.fromStatus(call, resp)
	if c.classify(e, resp.Header, body); errors.Is(e.Kind, providers.ErrRateLimited) {
		providers.SlowDown(resp, e.RetryAfter)
	}
	return nil, e
}

// forgetfulReader lets go of its bytes once they are read. A reply points to
// its request, so thousands of open streams would otherwise each keep a script.
type forgetfulReader struct{ rest []byte }

func (f *forgetfulReader) Read(p []byte) (int, error) {
	n := copy(p, f.rest)
	if f.rest = f.rest[n:]; len(f.rest) == 0 {
		f.rest = nil
		return n, io.EOF
	}
	return n, nil
}
