package e2b

import (
	"bufio"
	"context"
	"errors"
	"io"
	"net/http"
	"net/url"
	"strconv"

	"connectrpc.com/connect"

	"github.com/sandmeter/sandmeter/internal/providers"
	"github.com/sandmeter/sandmeter/internal/providers/e2b/envd"
	"github.com/sandmeter/sandmeter/internal/providers/httpcall"
)

const (
	// maxMessage is far above envd's 32 KiB of output an event.
	maxMessage = 1 << 20
	envdPort   = 49983
	// The proxy routes by these two, unless the host names both.
	headerSandbox = "E2b-Sandbox-Id"
	headerPort    = "E2b-Sandbox-Port"
	// The accounts, as envd takes them: Basic base64("user:") and base64("root:").
	asUser = "Basic dXNlcjo="
	asRoot = "Basic cm9vdDo="
)

// processService calls envd in any sandbox: an [rpc] says where, and headers say which.
type processService struct {
	start  *connect.Client[envd.StartRequest, envd.StartResponse]
	input  *connect.Client[envd.SendInputRequest, envd.Empty]
	signal *connect.Client[envd.SendSignalRequest, envd.Empty]
	update *connect.Client[envd.UpdateRequest, envd.Empty]
}

func newProcessService(caller *httpcall.Caller) processService {
	transport, service := rpcTransport{caller}, "/process.Process/"
	options := connect.WithClientOptions(
		connect.WithProtoJSON(),
		connect.WithReadMaxBytes(maxMessage),
		connect.WithAcceptCompression("gzip", nil, nil), // else envd compresses every frame
	)
	return processService{
		start:  connect.NewClient[envd.StartRequest, envd.StartResponse](transport, service+"Start", options),
		input:  connect.NewClient[envd.SendInputRequest, envd.Empty](transport, service+"SendInput", options),
		signal: connect.NewClient[envd.SendSignalRequest, envd.Empty](transport, service+"SendSignal", options),
		update: connect.NewClient[envd.UpdateRequest, envd.Empty](transport, service+"Update", options),
	}
}

// rpcTransport sends Connect's requests through our plumbing, which knows the
// proxy's refusals, and whether a request left.
type rpcTransport struct{ caller *httpcall.Caller }

func (t rpcTransport) Do(req *http.Request) (*http.Response, error) {
	// Connect fills this from the context, and envd would kill the process at that time.
	req.Header.Del("Connect-Timeout-Ms")
	call, _ := req.Context().Value(rpcKey{}).(rpc)
	target, err := url.Parse(call.url + req.URL.Path)
	if err != nil {
		return nil, t.caller.Garbled("rpc")
	}
	req.URL, req.Host = target, ""
	resp, err := t.caller.Do("rpc", req)
	if body := call.body; body != nil && err == nil {
		// Connect's reads are larger than this buffer, and go round it.
		body.Reader, body.Closer = bufio.NewReaderSize(resp.Body, 16), resp.Body
		resp.Body = body
	}
	return resp, err
}

// rpc travels in a call's context, since Connect lets a call neither choose its host nor see its reply's body.
type rpc struct {
	url string
	// body, if set, is filled in with that of the reply.
	body *streamBody
}

type rpcKey struct{}

// streamBody is the body of a stream's reply, for peeking at.
type streamBody struct {
	*bufio.Reader
	io.Closer
}

// route gives the URL of a sandbox's envd, and adds the headers that lead there.
// Whatever fails here, the call itself was not sent.
func (c *Client) route(ctx context.Context, call, id string, header http.Header) (string, error) {
	a, known := c.access.Get(id)
	if !known {
		r, err := c.get(ctx, id)
		if err != nil {
			return "", httpcall.Amend(err, call, true)
		}
		a = r.access()
	}
	header.Set(headerSandbox, id)
	header.Set(headerPort, strconv.Itoa(envdPort))
	if a.token != "" {
		header.Set("X-Access-Token", a.token)
	}
	return c.hosts.envd(id, a.domain), nil
}

// guestFailure describes a failed call to envd.
func (c *Client) guestFailure(ctx context.Context, call, id string, err error) error {
	if e, ok := errors.AsType[*providers.Error](err); ok {
		c.forgetRefusedToken(id, e)
		return httpcall.Amend(e, call, e.NoEffect)
	}
	if connect.IsWireError(err) {
		return c.guest.Fail(call, providers.ErrUnavailable, httpcall.Code(connect.CodeOf(err).String()))
	}
	return c.guest.BrokeOff(ctx, call, err)
}

// forgetRefusedToken makes the next call read the sandbox's token afresh, if err refused it.
func (c *Client) forgetRefusedToken(id string, err error) {
	if httpcall.Status(err) == http.StatusUnauthorized {
		c.access.Remove(id)
	}
}

// callGuest makes a plain HTTP call to envd. r.URL is a path.
func (c *Client) callGuest(ctx context.Context, id string, r httpcall.Request) error {
	base, err := c.route(ctx, r.Call, id, r.Header)
	if err != nil {
		return err
	}
	r.URL = base + r.URL
	if _, _, err := c.guest.Fetch(ctx, r); err != nil {
		return c.guestFailure(ctx, r.Call, id, err)
	}
	return nil
}

// unary makes a Connect call that answers nothing.
func unary[T any](ctx context.Context, c *Client, call, id string, method *connect.Client[T, envd.Empty], message *T) error {
	request := connect.NewRequest(message)
	base, err := c.route(ctx, call, id, request.Header())
	if err != nil {
		return err
	}
	if _, err := method.CallUnary(context.WithValue(ctx, rpcKey{}, rpc{url: base}), request); err != nil {
		return c.guestFailure(ctx, call, id, err)
	}
	return nil
}
