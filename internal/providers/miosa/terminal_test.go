package miosa_test

import (
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/gorilla/websocket"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/providers"
	"github.com/sandmeter/sandmeter/internal/providers/httpcall/scripted"
)

var removed = reply{To: "DELETE /sandboxes/a/terminal/s1", Status: 204}

func granted(url string) reply {
	return reply{To: "POST /sandboxes/a/terminal", Status: 201, Body: fmt.Sprintf(`{"session_id":"s1","ws_url":%q,"stream_auth":"ticket"}`, url)}
}

func socket(talk func(*websocket.Conn)) reply {
	return reply{To: "GET /sandboxes/a/terminal/stream", Handler: func(w http.ResponseWriter, r *http.Request) {
		upgrader := websocket.Upgrader{Subprotocols: []string{"miosa-terminal-v1"}}
		if conn, err := upgrader.Upgrade(w, r, nil); err == nil {
			talk(conn)
			_ = conn.Close()
		}
	}}
}

func TestTerminalStaysOnTheConfiguredHost(t *testing.T) {
	t.Parallel()
	elsewhere := scripted.Serve(t)
	url := strings.Replace(elsewhere.URL, "http", "ws", 1) + "/sandboxes/a/terminal/stream?session_id=given"
	client, server := setup(t, granted(url), socket(func(conn *websocket.Conn) {
		for range 2 {
			kind, data, _ := conn.ReadMessage()
			_ = conn.WriteMessage(websocket.BinaryMessage, fmt.Appendf(nil, "%d %s;", kind, data))
		}
		_ = conn.WriteMessage(websocket.BinaryMessage, []byte(conn.Subprotocol()))
		_ = conn.WriteMessage(websocket.TextMessage, []byte(`{"type":"hello"}`))
		_ = conn.WriteMessage(websocket.TextMessage, []byte(`{"type":"exit","exit_code":4}`))
	}), removed)

	ctx := t.Context()
	terminal, err := client.OpenTerminal(ctx, "a", providers.TerminalSpec{})
	if err != nil {
		t.Fatal(err)
	}
	scripted.Check(t, terminal.Input(ctx, []byte("\x03")), outcome{})
	scripted.Check(t, terminal.Resize(ctx, events.TerminalSize{Cols: 120, Rows: 40}), outcome{})
	var output strings.Builder
	code, err := terminal.Stream(ctx, &output)
	if want := "2 \x03;" + `1 {"type":"resize","cols":120,"rows":40};miosa-terminal-v1`; code != 4 || err != nil || output.String() != want {
		t.Errorf("got %d, %v, %q", code, err, output.String())
	}
	for range 2 {
		scripted.Check(t, terminal.Close(ctx), outcome{})
	}
	if dial := server.Requests()[1]; dial.Header.Get("Authorization") != "Bearer ticket" || dial.URL.Query().Get("session_id") != "given" {
		t.Errorf("dialled %v with %v", dial.URL, dial.Header)
	}
}

func TestTerminalIsRemovedIfNoCredentialWorks(t *testing.T) {
	t.Parallel()
	denied := coded(401, "invalid_token")
	client, server := setup(t, granted(""), denied, denied, denied, removed)
	_, err := client.OpenTerminal(t.Context(), "a", providers.TerminalSpec{})
	scripted.Check(t, err, outcome{Kind: providers.ErrAuth})
	if dials := server.Requests()[1:]; dials[1].URL.Query().Get("token") != "ticket" || dials[2].Header.Get("Authorization") != "Bearer "+key {
		t.Errorf("dialled %v, then with %v", dials[1].URL, dials[2].Header)
	}
}

func TestTerminalCloseWithoutExitIsNeverSuccess(t *testing.T) {
	t.Parallel()
	for code, kind := range map[int]error{
		1000: providers.ErrUnavailable, 1011: providers.ErrUnavailable, 4003: providers.ErrAuth, 4004: providers.ErrNotFound,
		4008: providers.ErrUnavailable, 4009: providers.ErrNotRunning, 4013: providers.ErrQuota,
	} {
		client, _ := setup(t, granted(""), socket(func(conn *websocket.Conn) {
			_ = conn.WriteMessage(websocket.BinaryMessage, []byte("$ "))
			_ = conn.WriteMessage(websocket.CloseMessage, websocket.FormatCloseMessage(code, scripted.Secret))
		}), coded(500, "X"), coded(404, "NOT_FOUND"))
		terminal, err := client.OpenTerminal(t.Context(), "a", providers.TerminalSpec{})
		if err != nil {
			t.Fatal(err)
		}
		_, err = terminal.Stream(t.Context(), io.Discard)
		scripted.Check(t, err, outcome{Kind: kind})
		scripted.Check(t, terminal.Close(t.Context()), scripted.Unclear)
		scripted.Check(t, terminal.Close(t.Context()), outcome{})
	}
}
