package miosa

import (
	"bytes"
	"cmp"
	"fmt"
	"net/http"
	"path"
	"strings"
	"syscall"
	"time"
	"unicode/utf8"

	"github.com/sandmeter/sandmeter/internal/stack/standin/cloud"
	"github.com/sandmeter/sandmeter/internal/stack/standin/loopback"
	"github.com/sandmeter/sandmeter/internal/stack/standin/machine"
)

type miosaExec struct {
	Command    string            `json:"command"`
	Cwd        string            `json:"cwd"`
	Env        map[string]string `json:"env"`
	Timeout    int               `json:"timeout"`
	Wait       bool              `json:"wait"`
	WaitMillis int               `json:"wait_timeout_ms"`
}

func (req *miosaExec) read(x *exchange, switches Switches) *refusal {
	req.Timeout = 30
	if no := x.Decode(req); no != nil {
		return no
	}
	if switches.IgnoreCwd {
		req.Cwd = ""
	}
	if switches.DropEnv {
		req.Env = nil
	}
	for name, value := range req.Env {
		req.Env[name] = value[:cloud.Capped(len(value), switches.MaxEnvValue)]
		if req.Env[name] != value && !switches.CutEnvValues {
			return cloud.Refuse(http.StatusBadRequest, "INVALID_ENV", "a value of env is too long")
		}
	}
	if req.Command == "" {
		return cloud.Refuse(http.StatusBadRequest, "", "command is required")
	}
	if limit := cmp.Or(switches.MaxExecTimeout, 86400); req.Timeout < 1 || req.Timeout > limit {
		return cloud.Refuse(http.StatusBadRequest, "INVALID_TIMEOUT", fmt.Sprintf("timeout must be between 1 and %d seconds", limit))
	}
	return nil
}

// exec starts a command and leaves the reply to answer.
func (m *Server) exec(answer func(*exchange, *cloud.Stream, cloud.Relay, miosaExec) *refusal) cloud.Handler {
	return func(x *exchange) *refusal {
		var req miosaExec
		switches := m.switches.Get()
		if no := req.read(x, switches); no != nil {
			return no
		}
		var maxWait time.Duration
		if req.Wait {
			maxWait = time.Duration(min(cmp.Or(req.WaitMillis, 30_000), 120_000)) * time.Millisecond
		}
		sb, no := m.reach(x, maxWait)
		if no != nil {
			return no
		}
		if req.Cwd != "" && !path.IsAbs(req.Cwd) || !m.HasDir(sb, req.Cwd) {
			return cloud.Refuse(http.StatusBadRequest, "INVALID_PATH", "cwd must be an absolute path that exists")
		}
		defer m.countExec(sb, -1)
		if m.countExec(sb, 1) > 1 && switches.OneExec {
			return busy("another command is running")
		}
		if switches.HangUpKills && strings.HasPrefix(req.Command, "bash ") {
			req.Command = "exec " + req.Command // so that one signal reaches both
		}
		process, listener, err := m.Start(sb, machine.Spec{
			Argv: []string{"/bin/sh", "-c", req.Command}, Env: req.Env, Dir: req.Cwd, Account: "user", Timeout: cloud.Seconds(req.Timeout),
		})
		if err != nil {
			return agentUnavailable()
		}
		s, release := m.OpenStream(x, sb, x.Interrupt)
		defer release()
		return answer(x, s, cloud.Relay{Process: process, Listener: listener}, req)
	}
}

func (m *Server) countExec(sb *sandbox, change int) int {
	m.Mu.Lock()
	defer m.Mu.Unlock()
	own(sb).execs += change
	return own(sb).execs
}

// shellStatus is an exit as a shell reports it.
func shellStatus(exit machine.Exit) int {
	if exit.Signal != 0 {
		return 128 + int(exit.Signal)
	}
	return exit.Code
}

func exitBody(exit machine.Exit) object {
	if exit.TimedOut {
		return object{"exit_code": -1, "timed_out": true}
	}
	return object{"exit_code": shellStatus(exit)}
}

func (m *Server) collect(x *exchange, s *cloud.Stream, r cloud.Relay, _ miosaExec) *refusal {
	const limit = 10_000_000
	switches, output := m.switches.Get(), map[machine.Stream][]byte{}
	r.Output = func(chunk machine.Chunk) {
		kept := output[chunk.Stream]
		output[chunk.Stream] = append(kept, chunk.Data[:min(len(chunk.Data), limit-len(kept))]...)
	}
	if !s.Follow(r, switches.Switches) {
		x.Interrupt()
		return nil
	}
	exit, _ := r.Process.Exit()
	if exit.TimedOut && switches.ExecTimeout504 {
		return cloud.Refuse(http.StatusGatewayTimeout, "EXEC_TIMEOUT", "command timed out")
	}
	body := exitBody(exit)
	body["stdout"], body["stderr"] = string(output[machine.Stdout]), string(output[machine.Stderr])
	body["sandbox_id"], body["duration_ms"] = x.Sandbox, exit.At.Sub(x.Time).Milliseconds()
	return m.wrapped(x, body)
}

func (m *Server) streamEvents(x *exchange, s *cloud.Stream, r cloud.Relay, req miosaExec) *refusal {
	events := &eventWriter{x: x, switches: m.switches.Get(), held: map[machine.Stream][]byte{}}
	x.W.Header().Set("Content-Type", "text/event-stream")
	x.Send(nil)
	r.Output, r.Interval = events.output, 10*time.Second
	r.Keepalive = func() { x.Send([]byte(": running\n\n")) }
	if !s.Follow(r, events.switches.Switches) {
		if events.switches.HangUpKills {
			r.Process.Signal(syscall.SIGKILL)
		}
		x.Interrupt()
		return nil
	}
	for _, stream := range []machine.Stream{machine.Stdout, machine.Stderr} {
		if rest := events.held[stream]; len(rest) > 0 {
			events.text(stream, rest)
		}
	}
	exit, _ := r.Process.Exit()
	exit.TimedOut = exit.TimedOut || events.switches.StreamEnd == EndTimedOut
	switch end := events.switches.StreamEnd; {
	case end == EndNothing:
	case end == EndBroken:
		events.send("exit", object{"exit_code": -2, "error": miosaError(agentUnavailable())})
	case end == EndErrorEvent:
		events.send("error", object{"ok": false, "error": miosaError(agentUnavailable())})
	case exit.TimedOut && events.switches.OutputEvents:
		events.send("timeout", object{"timeout_seconds": req.Timeout})
	default:
		events.send("exit", exitBody(exit))
	}
	return nil
}

// eventWriter turns output into server-sent events.
type eventWriter struct {
	x        *exchange
	switches Switches
	// held is an unfinished line, or an unfinished character.
	held map[machine.Stream][]byte
}

func (e *eventWriter) send(name string, data object) {
	e.x.Send(fmt.Appendf(nil, "event: %s\ndata: %s\n\n", name, loopback.Encode(data)))
}

// text loses bytes that are not UTF-8: JSON encoding makes each one U+FFFD.
func (e *eventWriter) text(stream machine.Stream, text []byte) {
	name, data := string(stream), object{cmp.Or(e.switches.StreamKey, "line"): string(text)}
	if e.switches.OutputEvents {
		name, data["stream"] = "output", stream
	}
	e.send(name, data)
}

func (e *eventWriter) output(chunk machine.Chunk) {
	data := e.held[chunk.Stream]
	data = append(data, chunk.Data...)
	if e.switches.StripNewlines {
		for line, rest, found := bytes.Cut(data, []byte("\n")); found; line, rest, found = bytes.Cut(data, []byte("\n")) {
			e.text(chunk.Stream, line)
			data = rest
		}
	} else if n := wholeRunes(data); n > 0 {
		e.text(chunk.Stream, data[:n])
		data = data[n:]
	}
	e.held[chunk.Stream] = data
}

// wholeRunes is the length of data without a last character that more bytes could complete.
func wholeRunes(data []byte) int {
	for i := max(len(data)-utf8.UTFMax+1, 0); i < len(data); i++ {
		if !utf8.FullRune(data[i:]) {
			return i
		}
	}
	return len(data)
}
