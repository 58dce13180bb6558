package miosa

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/gorilla/websocket"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/providers"
	"github.com/sandmeter/sandmeter/internal/providers/httpcall"
)

const (
	callTerminal = "terminal"
	// cleanupTimeout bounds the removal of a terminal that we could not attach to.
	cleanupTimeout = 5 * time.Second
)

// closeKinds holds the meaning of MIOSA's own close codes.
var closeKinds = map[int]error{
	4001: providers.ErrAuth,
	4003: providers.ErrAuth,
	4004: providers.ErrNotFound,
	4009: providers.ErrNotRunning,
	4013: providers.ErrQuota,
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

// grant is MIOSA's answer to a request for a terminal.
type grant struct {
	SessionID  string `json:"session_id"`
	URL        string `json:"ws_url"`
	StreamAuth string `json:"stream_auth"`
}

type terminal struct {
	client               *Client
	sandboxID, sessionID string
	conn                 *websocket.Conn
	writing              httpcall.Turn
	removed              atomic.Bool
}

// OpenTerminal implements [providers.Provider].
func (c *Client) OpenTerminal(ctx context.Context, id string, spec providers.TerminalSpec) (providers.Terminal, error) {
	if err := c.caller.CheckScript(callTerminal, spec.Script, nil); err != nil {
		return nil, err
	}
	size := events.TerminalSize{Cols: cmp.Or(spec.Size.Cols, 80), Rows: cmp.Or(spec.Size.Rows, 24)}
	body, err := c.on(ctx, callTerminal, http.MethodPost, id, "/terminal", struct {
		events.TerminalSize
		Command string   `json:"command"`
		Args    []string `json:"args"`
	}{size, "/bin/bash", []string{"-c", spec.Script}})
	if err != nil {
		return nil, err
	}
	var g grant
	if httpcall.Decode(body, &g); c.caller.CheckID(callTerminal, g.SessionID) != nil {
		return nil, c.caller.Garbled(callTerminal)
	}
	t := &terminal{client: c, sandboxID: id, sessionID: g.SessionID, writing: httpcall.NewTurn()}
	if t.conn, err = c.attach(ctx, id, g, size); err != nil {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), cleanupTimeout)
		defer cancel()
		_ = t.remove(ctx) // the failure to attach is the one to report
		return nil, err
	}
	t.conn.SetReadLimit(maxEvent)
	return t, nil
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
func (c *Client) attach(ctx context.Context, id string, g grant, size events.TerminalSize) (*websocket.Conn, error) {
	target, err := c.streamURL(id, g, size)
	if err != nil {
		return nil, err
	}
	withToken := target.String() + "&token=" + url.QueryEscape(g.StreamAuth)
	var conn *websocket.Conn
	for _, way := range []struct{ url, bearer string }{
		{target.String(), g.StreamAuth}, {withToken, g.StreamAuth}, {target.String(), c.key},
	} {
		if way.bearer == "" {
			continue
		}
		if conn, err = c.dial(ctx, way.url, way.bearer); !errors.Is(err, providers.ErrAuth) {
			break
		}
	}
	return conn, err
}

func (c *Client) dial(ctx context.Context, target, bearer string) (*websocket.Conn, error) {
	conn, resp, err := c.dialer.DialContext(ctx, target, http.Header{"Authorization": {"Bearer " + bearer}})
	if resp != nil {
		defer resp.Body.Close()
	}
	switch {
	case err == nil:
		return conn, nil
	case resp == nil:
		return nil, c.caller.BrokeOff(ctx, callTerminal, err)
	}
	e := c.caller.Fail(callTerminal, providers.ErrUnavailable, "")
	if e.Status = resp.StatusCode; e.Status == http.StatusUnauthorized || e.Status == http.StatusForbidden {
		e.Kind = providers.ErrAuth
	}
	return nil, e
}

func (t *terminal) Stream(ctx context.Context, output io.Writer) (int, error) {
	defer context.AfterFunc(ctx, func() { _ = t.conn.Close() })()
	for {
		kind, data, err := t.conn.ReadMessage()
		if err != nil {
			return -1, t.failure(ctx, err)
		}
		if kind == websocket.BinaryMessage {
			if _, err := output.Write(data); err != nil {
				return -1, err
			}
			continue
		}
		var notice struct{ Type string }
		if httpcall.Decode(data, &notice) && notice.Type == "exit" {
			return t.client.exitCode(callTerminal, data)
		}
	}
}

func (t *terminal) failure(ctx context.Context, err error) error {
	if closed, ok := errors.AsType[*websocket.CloseError](err); ok && ctx.Err() == nil {
		kind := cmp.Or(closeKinds[closed.Code], providers.ErrUnavailable)
		return t.client.caller.Fail(callTerminal, kind, "close_"+strconv.Itoa(closed.Code))
	}
	return t.client.caller.BrokeOff(ctx, callTerminal, err)
}

func (t *terminal) Input(ctx context.Context, data []byte) error {
	return t.send(ctx, websocket.BinaryMessage, data)
}

func (t *terminal) Resize(ctx context.Context, size events.TerminalSize) error {
	return t.send(ctx, websocket.TextMessage, fmt.Appendf(nil, `{"type":"resize","cols":%d,"rows":%d}`, size.Cols, size.Rows))
}

func (t *terminal) send(ctx context.Context, kind int, data []byte) error {
	if !t.writing.Take(ctx) {
		return t.failure(ctx, nil)
	}
	defer t.writing.Release()
	// Half a frame cannot be taken back, so an interrupted write ends the connection.
	defer context.AfterFunc(ctx, func() { _ = t.conn.Close() })()
	if err := t.conn.WriteMessage(kind, data); err != nil {
		return t.failure(ctx, err)
	}
	return nil
}

// Close always deletes: closing the socket may leave the script running.
func (t *terminal) Close(ctx context.Context) error {
	goodbye := websocket.FormatCloseMessage(websocket.CloseNormalClosure, "")
	_ = t.conn.WriteControl(websocket.CloseMessage, goodbye, time.Now().Add(httpcall.Linger))
	_ = t.conn.Close()
	return t.remove(ctx)
}

func (t *terminal) remove(ctx context.Context) error {
	if t.removed.Load() {
		return nil
	}
	_, err := t.client.on(ctx, "close terminal", http.MethodDelete, t.sandboxID, "/terminal/"+t.sessionID, nil)
	if err != nil && !errors.Is(err, providers.ErrNotFound) {
		return err
	}
	t.removed.Store(true)
	return nil
}
