package e2b

import (
	"bufio"
	"context"
	"errors"
	"io"
	"net/http"

	"connectrpc.com/connect"

	"github.com/sandmeter/sandmeter/internal/providers"
	"github.com/sandmeter/sandmeter/internal/providers/e2b/envd"
	"github.com/sandmeter/sandmeter/internal/providers/httpcall"
)

const (
	// maxMessage is far above envd's 32 KiB of output an event.
	maxMessage = 1 << 20
	// The accounts, as envd takes them: Basic base64("user:") and base64("root:").
	asUser = "Basic dXNlcjo="
	asRoot = "Basic cm9vdDo="
)

// processService calls envd in any sandbox: headers say which.
type processService struct {
	start  *connect.Client[envd.StartRequest, envd.StartResponse]
	input  *connect.Client[envd.SendInputRequest, envd.Empty]
	signal *connect.Client[envd.SendSignalRequest, envd.Empty]
	update *connect.Client[envd.UpdateRequest, envd.Empty]
}

func newProcessService(caller *httpcall.Caller, sandboxURL string) processService {
	transport, service := rpcTransport{caller}, sandboxURL+"/process.Process/"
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
	resp, err := t.caller.Do("rpc", req)
	if body, wanted := req.Context().Value(streamBodyKey{}).(*streamBody); wanted && err == nil {
		// Connect's reads are larger than this buffer, and go round it.
		body.Reader, body.Closer = bufio.NewReaderSize(resp.Body, 16), resp.Body
		resp.Body = body
	}
	return resp, err
}

// streamBody is the body of a stream's reply. Whoever wants to peek at it puts
// an empty one in the request's context, since Connect gives no access to it.
type streamBody struct {
	*bufio.Reader
	io.Closer
}

type streamBodyKey struct{}

// route adds the headers that lead to a sandbox's envd. Whatever fails here, the call itself was not sent.
func (c *Client) route(ctx context.Context, call, id string, header http.Header) error {
	token, known := c.tokens.Get(id)
	if !known {
		r, err := c.get(ctx, id)
		if err != nil {
			return httpcall.Amend(err, call, true)
		}
		token = r.Token
	}
	header.Set("E2b-Sandbox-Id", id)
	header.Set("E2b-Sandbox-Port", "49983")
	if token != "" {
		header.Set("X-Access-Token", token)
	}
	return nil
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
		c.tokens.Remove(id)
	}
}

// callGuest makes a plain HTTP call to envd. r.URL is a path.
func (c *Client) callGuest(ctx context.Context, id string, r httpcall.Request) error {
	if err := c.route(ctx, r.Call, id, r.Header); err != nil {
		return err
	}
	r.URL = c.sandboxURL + r.URL
	if _, _, err := c.guest.Fetch(ctx, r); err != nil {
		return c.guestFailure(ctx, r.Call, id, err)
	}
	return nil
}

// unary makes a Connect call that answers nothing.
func unary[T any](ctx context.Context, c *Client, call, id string, method *connect.Client[T, envd.Empty], message *T) error {
	request := connect.NewRequest(message)
	if err := c.route(ctx, call, id, request.Header()); err != nil {
		return err
	}
	if _, err := method.CallUnary(ctx, request); err != nil {
		return c.guestFailure(ctx, call, id, err)
	}
	return nil
}
