package miosa

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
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

// grant is MIOSA's answer to a request for a terminal.
type grant struct {
	SessionID  string `json:"session_id"`
	URL        string `json:"ws_url"`
	StreamAuth string `json:"stream_auth"`
}

type terminal struct {
	client               *Client
	sandboxID, sessionID string
	conn                 *socket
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
		Cwd     string   `json:"cwd"`
	}{size, "/bin/bash", []string{"-c", spec.Script}, providers.StartFolder})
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
	return t, nil
}

func (t *terminal) Stream(ctx context.Context, output io.Writer) (int, error) {
	defer context.AfterFunc(ctx, func() { _ = t.conn.Close() })()
	for {
		kind, data, err := t.conn.read()
		if err != nil {
			return -1, t.client.socketFailure(ctx, err)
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

func (t *terminal) Input(ctx context.Context, data []byte) error {
	return t.send(ctx, websocket.BinaryMessage, data)
}

func (t *terminal) Resize(ctx context.Context, size events.TerminalSize) error {
	return t.send(ctx, websocket.TextMessage, fmt.Appendf(nil, `{"type":"resize","cols":%d,"rows":%d}`, size.Cols, size.Rows))
}

func (t *terminal) send(ctx context.Context, kind int, data []byte) error {
	if !t.writing.Take(ctx) {
		return t.client.socketFailure(ctx, nil)
	}
	defer t.writing.Release()
	// Half a frame cannot be taken back, so an interrupted write ends the connection.
	defer context.AfterFunc(ctx, func() { _ = t.conn.Close() })()
	if err := t.conn.WriteMessage(kind, data); err != nil {
		return t.client.socketFailure(ctx, err)
	}
	return nil
}

// Close always deletes: closing the socket may leave the script running.
func (t *terminal) Close(ctx context.Context) error {
	goodbye := websocket.FormatCloseMessage(websocket.CloseNormalClosure, "")
	_ = t.conn.WriteControl(websocket.CloseMessage, goodbye, time.Now().Add(httpcall.Linger))
	t.conn.hangUp()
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
