package e2b

import (
	"cmp"
	"encoding/json"
	"fmt"
	"slices"
	"strconv"
	"syscall"
	"time"

	"github.com/sandmeter/sandmeter/internal/stack/standin"
	"github.com/sandmeter/sandmeter/internal/stack/standin/cloud"
	"github.com/sandmeter/sandmeter/internal/stack/standin/loopback"
	"github.com/sandmeter/sandmeter/internal/stack/standin/machine"
)

type processConfig struct {
	Cmd  string            `json:"cmd"`
	Args []string          `json:"args,omitempty"`
	Envs map[string]string `json:"envs,omitempty"`
	Cwd  string            `json:"cwd,omitempty"`
}

type ptyConfig struct {
	Size machine.Size `json:"size"`
}

type startRequest struct {
	Process processConfig `json:"process"`
	PTY     *ptyConfig    `json:"pty"`
	Tag     string        `json:"tag"`
	Stdin   *bool         `json:"stdin"`
}

// jobRequest is any of the requests about a started process.
type jobRequest struct {
	Process struct {
		PID int    `json:"pid"`
		Tag string `json:"tag"`
	} `json:"process"`
	Signal json.RawMessage `json:"signal"`
	PTY    *ptyConfig      `json:"pty"`
	Input  struct {
		Stdin []byte `json:"stdin"`
		PTY   []byte `json:"pty"`
	} `json:"input"`
}

// job is a process that envd started.
type job struct {
	*machine.Process
	config processConfig
	tag    string
}

func (j *job) live() bool {
	_, ended := j.Exit()
	return !ended
}

func headerNumber(x *exchange, name string) int {
	n, _ := strconv.Atoi(x.R.Header.Get(name))
	return n
}

func connectTimeout(x *exchange) time.Duration {
	return time.Duration(headerNumber(x, "Connect-Timeout-Ms")) * time.Millisecond
}

func (e *Server) startJob(x *exchange, sb *sandbox) *rpcError {
	var req startRequest
	if failure := unframe(x.Body, &req); failure != nil {
		return failure
	}
	switches := e.switches.Get()
	dir := cmp.Or(req.Process.Cwd, switches.Workdir, machine.GuestHome)
	if !e.HasDir(sb, dir) {
		return rpcErrorf("invalid_argument", "cwd '%s' does not exist", machine.GuestPath(dir))
	}
	spec := machine.Spec{
		Argv: append([]string{req.Process.Cmd}, req.Process.Args...), Env: req.Process.Envs, Dir: dir,
		Account: account(x), Stdin: req.Stdin == nil || *req.Stdin, Follower: true, Timeout: connectTimeout(x),
	}
	if req.PTY != nil {
		spec.Terminal, spec.ForeignTerminal = &req.PTY.Size, switches.RootOwnsTerminal && spec.Account != "root"
	}
	process, listener, err := e.Start(sb, spec)
	if err != nil {
		if e.stateOf(sb) != standin.StateRunning { // a pause or kill came between the proxy and here
			x.Interrupt()
		}
		return rpcErrorf("invalid_argument", "error starting process: %v", err)
	}
	e.Mu.Lock()
	own(sb).jobs = append(e.remembered(sb), &job{process, req.Process, req.Tag})
	e.Mu.Unlock()
	return e.relayJob(x, sb, cloud.Relay{Process: process, Listener: listener}, true)
}

func (e *Server) stateOf(sb *sandbox) standin.State {
	e.Mu.Lock()
	defer e.Mu.Unlock()
	return sb.State
}

// remembered forgets, oldest first, the processes that ended too long ago. It needs the lock.
func (e *Server) remembered(sb *sandbox) []*job {
	for len(own(sb).jobs) > 0 && e.forgotten(own(sb).jobs[0]) {
		own(sb).jobs[0] = nil
		own(sb).jobs = own(sb).jobs[1:]
	}
	if len(own(sb).jobs) == cap(own(sb).jobs) { // those behind a long-lived one go when the slice would grow
		own(sb).jobs = slices.DeleteFunc(own(sb).jobs, e.forgotten)
	}
	return own(sb).jobs
}

func (e *Server) forgotten(j *job) bool {
	exit, ended := j.Exit()
	return ended && time.Since(exit.At) > cmp.Or(e.switches.Get().ExitMemory, 30*time.Second)
}

// selectJob finds a process, or with ended set one that is still remembered.
func (e *Server) selectJob(sb *sandbox, req jobRequest, ended bool) (*job, *rpcError) {
	e.Mu.Lock()
	defer e.Mu.Unlock()
	pid, tag := req.Process.PID, req.Process.Tag
	// envd 0.6.13 looks at only one of the live tagged processes.
	looked := false
	for _, j := range slices.Backward(own(sb).jobs) {
		live := j.live()
		if !live && (!ended || e.forgotten(j)) {
			continue
		}
		if tag == "" && j.PID == pid || tag != "" && j.tag == tag && (!live || !looked) {
			return j, nil
		}
		looked = looked || live && j.tag != ""
	}
	if tag != "" {
		return nil, rpcErrorf("not_found", "process with tag %s not found", tag)
	}
	return nil, rpcErrorf("not_found", "process with pid %d not found", pid)
}

func (e *Server) connectJob(x *exchange, sb *sandbox) *rpcError {
	var req jobRequest
	if failure := unframe(x.Body, &req); failure != nil {
		return failure
	}
	j, failure := e.selectJob(sb, req, true)
	if failure != nil {
		return failure
	}
	r := cloud.Relay{Process: j.Process, Listener: j.Listen()}
	if timeout := connectTimeout(x); timeout > 0 {
		r.Expired = time.After(timeout)
	}
	return e.relayJob(x, sb, r, false)
}

func (e *Server) relayJob(x *exchange, sb *sandbox, r cloud.Relay, starter bool) *rpcError {
	s, release := e.OpenStream(x, sb, x.Interrupt)
	defer release()
	send := func(kind string, event object) { x.Send(frame(0, object{"event": object{kind: event}})) }
	r.Output = func(chunk machine.Chunk) { send("data", object{string(chunk.Stream): chunk.Data}) }
	r.Keepalive = func() { send("keepalive", object{}) }
	r.Interval = cloud.Seconds(cmp.Or(headerNumber(x, "Keepalive-Ping-Interval"), 90))
	send("start", object{"pid": r.Process.PID})
	if !s.Follow(r, e.Common()) {
		x.Interrupt()
		return nil
	}
	exit, ended := r.Process.Exit()
	if !ended || starter && exit.TimedOut {
		return rpcErrorf("deadline_exceeded", "context deadline exceeded")
	}
	send("end", endEvent(exit))
	return nil
}

// endEvent leaves zero values out, as protobuf's JSON does.
func endEvent(exit machine.Exit) object {
	end := object{"exited": true, "status": fmt.Sprintf("exit status %d", exit.Code)}
	if exit.Signal != 0 {
		end = object{"status": "signal: " + exit.Signal.String()}
	}
	if exit.Code != 0 {
		end["exitCode"], end["error"] = exit.Code, end["status"]
	}
	return end
}

func (e *Server) listJobs(_ *exchange, sb *sandbox) (object, *rpcError) {
	e.Mu.Lock()
	defer e.Mu.Unlock()
	var rows []object
	for _, j := range loopback.Keep(own(sb).jobs, (*job).live) {
		row := object{"config": j.config, "pid": j.PID}
		if j.tag != "" {
			row["tag"] = j.tag
		}
		rows = append(rows, row)
	}
	if rows == nil {
		return object{}, nil
	}
	return object{"processes": rows}, nil
}

func (e *Server) onJob(act func(*job, jobRequest) *rpcError) unaryHandler {
	return func(x *exchange, sb *sandbox) (object, *rpcError) {
		var req jobRequest
		if failure := unmarshal(x.Body, &req); failure != nil {
			return nil, failure
		}
		j, failure := e.selectJob(sb, req, false)
		if failure != nil {
			return nil, failure
		}
		return object{}, act(j, req)
	}
}

func sendSignal(j *job, req jobRequest) *rpcError {
	switch string(req.Signal) {
	case "9", `"SIGNAL_SIGKILL"`:
		j.Signal(syscall.SIGKILL)
	case "15", `"SIGNAL_SIGTERM"`:
		j.Signal(syscall.SIGTERM)
	default:
		return rpcErrorf("unimplemented", "invalid signal: %s", req.Signal)
	}
	return nil
}

func sendInput(j *job, req jobRequest) *rpcError {
	data := req.Input.Stdin
	switch {
	case req.Input.PTY != nil && !j.HasTerminal():
		return rpcErrorf("internal", "error writing to tty: tty not assigned to process — input should be written to the stdin, not the tty")
	case req.Input.PTY != nil:
		data = req.Input.PTY
	case j.HasTerminal():
		return rpcErrorf("internal", "error writing to stdin: tty assigned to process — input should be written to the pty, not the stdin")
	}
	if err := j.Input(data); err != nil {
		return rpcErrorf("internal", "error writing to stdin: %v", err)
	}
	return nil
}

func closeStdin(j *job, _ jobRequest) *rpcError {
	if j.HasTerminal() {
		return rpcErrorf("internal", "cannot close stdin for a PTY process; send 0x04 instead")
	}
	j.CloseInput()
	return nil
}

func resizeJob(j *job, req jobRequest) *rpcError {
	if req.PTY == nil {
		return nil
	}
	if err := j.Resize(req.PTY.Size); err != nil {
		return rpcErrorf("internal", "error resizing tty: %v", err)
	}
	return nil
}
