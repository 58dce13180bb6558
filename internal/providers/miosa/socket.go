package miosa

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"time"

	"github.com/gorilla/websocket"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/providers"
)

// verdictWait is how long a new socket may stay silent before it counts as
// accepted. MIOSA refuses one by upgrading it and then closing it.
const verdictWait = time.Second

// closeKinds holds the meaning of MIOSA's own close codes.
var closeKinds = map[int]error{
	4001: providers.ErrAuth,
	4003: providers.ErrAuth,
	4004: providers.ErrNotFound,
	4009: providers.ErrNotRunning,
	4013: providers.ErrQuota,
}

// socket is a terminal's connection, whose first message is read ahead.
type socket struct {
	*websocket.Conn
	// first is set when firstRead closes.
	firstRead chan struct{}
	first     struct {
		kind int
		data []byte
		err  error
	}
	firstTaken bool
}

func newSocket(conn *websocket.Conn) *socket {
	conn.SetReadLimit(maxEvent)
	s := &socket{Conn: conn, firstRead: make(chan struct{})}
	go func() {
		defer close(s.firstRead)
		s.first.kind, s.first.data, s.first.err = conn.ReadMessage()
	}()
	return s
}

// refusal waits for the first sign of how the socket was received.
func (s *socket) refusal(ctx context.Context) error {
	select {
	case <-s.firstRead:
		return s.first.err
	case <-ctx.Done():
		return ctx.Err()
	case <-time.After(verdictWait):
		return nil
	}
}

func (s *socket) read() (kind int, data []byte, err error) {
	if s.firstTaken {
		return s.ReadMessage()
	}
	<-s.firstRead
	s.firstTaken = true
	return s.first.kind, s.first.data, s.first.err
}

func (s *socket) hangUp() {
	_ = s.Close()
	<-s.firstRead
}

func newDialer(client *http.Client) *websocket.Dialer {
	dialer := &websocket.Dialer{
		Proxy:            http.ProxyFromEnvironment,
		HandshakeTimeout: 15 * time.Second,
		Subprotocols:     []string{"miosa-terminal-v1"},
	}
	if client == nil {
		return dialer
	}
	if transport, ok := client.Transport.(*http.Transport); ok && transport.TLSClientConfig != nil {
		dialer.TLSClientConfig = transport.TLSClientConfig.Clone()
		dialer.TLSClientConfig.NextProtos = nil // a WebSocket needs HTTP/1.1
	}
	return dialer
}

// streamURL takes only the path and query from ws_url. The host is always the
// configured one, so a reply cannot send a credential elsewhere.
func (c *Client) streamURL(id string, g grant, size events.TerminalSize) (*url.URL, error) {
	target, err := url.Parse(c.baseURL + "/sandboxes/" + id + "/terminal/stream")
	if err != nil {
		return nil, c.caller.Garbled(callTerminal)
	}
	target.Scheme = strings.Replace(target.Scheme, "http", "ws", 1)
	query := url.Values{}
	if given, err := url.Parse(g.URL); err == nil && strings.HasPrefix(given.Path, "/") {
		target.Path, target.RawPath, query = given.Path, given.RawPath, given.Query()
	}
	for key, value := range map[string]string{
		"session_id": g.SessionID, "cols": strconv.Itoa(size.Cols), "rows": strconv.Itoa(size.Rows),
	} {
		if !query.Has(key) {
			query.Set(key, value)
		}
	}
	target.RawQuery = query.Encode()
	return target, nil
}

// attach tries each documented way to authenticate, the one seen to work first.
func (c *Client) attach(ctx context.Context, id string, g grant, size events.TerminalSize) (*socket, error) {
	target, err := c.streamURL(id, g, size)
	if err != nil {
		return nil, err
	}
	withToken := target.String() + "&token=" + url.QueryEscape(g.StreamAuth)
	var s *socket
	for _, way := range []struct{ url, bearer string }{
		{target.String(), g.StreamAuth}, {withToken, g.StreamAuth}, {target.String(), c.key},
	} {
		if way.bearer == "" {
			continue
		}
		if s, err = c.dial(ctx, way.url, way.bearer); !errors.Is(err, providers.ErrAuth) {
			break
		}
	}
	return s, err
}

func (c *Client) dial(ctx context.Context, target, bearer string) (*socket, error) {
	conn, resp, err := c.dialer.DialContext(ctx, target, http.Header{"Authorization": {"Bearer " + bearer}})
	if resp == nil {
		return nil, c.caller.BrokeOff(ctx, callTerminal, err)
	}
	defer resp.Body.Close()
	if err != nil {
		e := c.caller.Fail(callTerminal, providers.ErrUnavailable, "")
		if e.Status = resp.StatusCode; e.Status == http.StatusUnauthorized || e.Status == http.StatusForbidden {
			e.Kind = providers.ErrAuth
		}
		return nil, e
	}
	s := newSocket(conn)
	if err := s.refusal(ctx); err != nil {
		s.hangUp()
		return nil, c.socketFailure(ctx, err)
	}
	return s, nil
}

func (c *Client) socketFailure(ctx context.Context, err error) error {
	if closed, ok := errors.AsType[*websocket.CloseError](err); ok && ctx.Err() == nil {
		kind := cmp.Or(closeKinds[closed.Code], providers.ErrUnavailable)
		return c.caller.Fail(callTerminal, kind, "close_"+strconv.Itoa(closed.Code))
	}
	return c.caller.BrokeOff(ctx, callTerminal, err)
}
