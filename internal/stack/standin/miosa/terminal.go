package miosa

import (
	"cmp"
	"encoding/json"
	"net/http"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/gorilla/websocket"

	"github.com/sandmeter/sandmeter/internal/stack/standin"
	"github.com/sandmeter/sandmeter/internal/stack/standin/cloud"
	"github.com/sandmeter/sandmeter/internal/stack/standin/loopback"
	"github.com/sandmeter/sandmeter/internal/stack/standin/machine"
)

const terminalProtocol = "miosa-terminal-v1"

type terminal struct {
	sandbox *sandbox
	token   string
	process *machine.Process
	// first holds the output back for the first socket, which takes it.
	first *machine.Listener
}

// Terminals is the number of terminals that have not been removed.
func (m *Server) Terminals() int {
	m.Mu.Lock()
	defer m.Mu.Unlock()
	return len(m.terminals)
}

func (m *Server) openTerminal(x *exchange, sb *sandbox) *refusal {
	req := struct {
		machine.Size
		Shell   string   `json:"shell"`
		Cwd     string   `json:"cwd"`
		Command string   `json:"command"`
		Args    []string `json:"args"`
	}{Size: machine.Size{Cols: 80, Rows: 24}}
	if no := x.Decode(&req); no != nil {
		return no
	}
	if !m.HasDir(sb, req.Cwd) {
		return cloud.Refuse(http.StatusBadRequest, "INVALID_PATH", "cwd does not exist")
	}
	process, listener, err := m.Start(sb, machine.Spec{
		Argv: append([]string{cmp.Or(req.Command, req.Shell, "/bin/bash")}, req.Args...), Dir: req.Cwd, Account: "user",
		Env: map[string]string{"TERM": "xterm-256color"}, Terminal: &req.Size, EndAtExit: true,
	})
	if err != nil {
		return agentUnavailable()
	}
	id, t := loopback.RandomHex(16), &terminal{sandbox: sb, token: loopback.RandomHex(24), process: process, first: listener}
	m.Mu.Lock()
	m.terminals[id] = t
	if sb.State != standin.StateRunning {
		m.forget(id)
	}
	m.Mu.Unlock()

	switches, expiry := m.switches.Get(), time.Now().Add(5*time.Minute)
	url := "ws" + strings.TrimPrefix(m.URL(), "http") + "/sandboxes/" + sb.ID + "/terminal/stream"
	if !switches.BareTerminalURL {
		url += "?session_id=" + id
	}
	body := object{"session_id": id, "ws_url": url, "stream_auth": t.token}
	if switches.TerminalExpiryAsText {
		body["stream_auth_expires_at"] = m.Stamp(expiry)
	} else {
		body["expires_at"] = m.Skewed(expiry).Unix()
	}
	return m.bare(x, http.StatusCreated, body)
}

// forget removes a terminal and hangs it up. It needs the lock.
func (m *Server) forget(id string) {
	if t := m.terminals[id]; t != nil {
		delete(m.terminals, id)
		if t.first != nil {
			t.first.Close()
		}
		t.process.Signal(syscall.SIGHUP)
		t.process.CloseInput()
	}
}

func (m *Server) closeTerminal(x *exchange) *refusal {
	m.Mu.Lock()
	defer m.Mu.Unlock()
	id := x.R.PathValue("session")
	if t := m.terminals[id]; t == nil || t.sandbox.ID != x.Sandbox {
		return cloud.Refuse(http.StatusNotFound, "", "terminal session not found")
	}
	m.forget(id)
	x.W.WriteHeader(http.StatusNoContent)
	return nil
}

// claim checks a socket's credential, and gives its terminal or a close code.
func (m *Server) claim(x *exchange, switches Switches) (*terminal, *machine.Listener, int) {
	m.Mu.Lock()
	defer m.Mu.Unlock()
	t := m.terminals[x.Query("session_id")]
	if t == nil || t.sandbox.ID != x.Sandbox {
		return nil, nil, 4004
	}
	accepts := func(form TerminalAuth, given, wanted string) bool {
		return (switches.TerminalAuth == TerminalAuthAny || switches.TerminalAuth == form) && loopback.SameSecret(given, wanted)
	}
	switch {
	case !accepts(TerminalAuthBearer, loopback.Bearer(x.R), t.token) && !accepts(TerminalAuthKey, loopback.Bearer(x.R), m.APIKey) &&
		!accepts(TerminalAuthQuery, x.Query("token"), t.token):
		return nil, nil, 4001
	case t.sandbox.State != standin.StateRunning:
		return nil, nil, 4009
	case t.sandbox.AgentDown:
		return nil, nil, websocket.CloseInternalServerErr
	case switches.MaxTerminals > 0 && len(m.terminals) > switches.MaxTerminals:
		return nil, nil, 4013
	}
	listener := t.first
	if t.first = nil; listener == nil {
		listener = t.process.Listen()
	}
	return t, listener, 0
}

func (m *Server) attach(x *exchange) *refusal {
	if !strings.Contains(x.R.Header.Get("Sec-WebSocket-Protocol"), terminalProtocol) {
		return cloud.Refuse(http.StatusBadRequest, "", "the subprotocol "+terminalProtocol+" is required")
	}
	upgrader := websocket.Upgrader{Subprotocols: []string{terminalProtocol}}
	conn, err := upgrader.Upgrade(x.W, x.R, nil)
	if err == nil { // otherwise Upgrade has answered
		m.converse(x, conn)
	}
	return nil
}

func (m *Server) converse(x *exchange, conn *websocket.Conn) {
	var reader sync.WaitGroup
	defer reader.Wait()
	defer func() { _ = conn.Close() }()
	closeWith := func(code int) {
		_ = conn.WriteControl(websocket.CloseMessage, websocket.FormatCloseMessage(code, ""), time.Now().Add(time.Second))
	}
	switches := m.switches.Get()
	t, listener, code := m.claim(x, switches)
	if t == nil {
		closeWith(code)
		return
	}
	s, release := m.OpenStream(x, t.sandbox, func() { _ = conn.Close() })
	defer release()
	reader.Go(func() {
		defer s.Cut()
		if m.feed(conn, t); switches.CloseEndsTerminal {
			m.Mu.Lock()
			defer m.Mu.Unlock()
			m.forget(x.Query("session_id"))
		}
	})
	_ = conn.WriteJSON(object{"type": "ready"})
	output := func(chunk machine.Chunk) { _ = conn.WriteMessage(websocket.BinaryMessage, chunk.Data) }
	if !s.Follow(cloud.Relay{Process: t.process, Listener: listener, Output: output}, switches.Switches) {
		return
	}
	if exit, _ := t.process.Exit(); !switches.NoTerminalExit {
		_ = conn.WriteJSON(object{"type": "exit", "exit_code": shellStatus(exit)})
	}
	closeWith(websocket.CloseNormalClosure)
	// Closing with input unread would reset the connection, and lose the last frames.
	loopback.Sleep(s.Ctx, 5*time.Second)
}

// feed passes input and resizes on until the socket closes.
func (m *Server) feed(conn *websocket.Conn, t *terminal) {
	for {
		kind, data, err := conn.ReadMessage()
		if err != nil {
			return
		}
		var control struct {
			machine.Size
			Type string `json:"type"`
		}
		if kind == websocket.BinaryMessage {
			m.Mu.Lock()
			m.touch(t.sandbox)
			m.Mu.Unlock()
			_ = t.process.Input(data) // the exit frame tells that it has ended
		} else if json.Unmarshal(data, &control) == nil && control.Type == "resize" {
			_ = t.process.Resize(control.Size)
		}
	}
}
