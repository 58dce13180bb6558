package e2b

import (
	"context"
	"io"
	"strings"
	"time"

	"connectrpc.com/connect"

	"github.com/sandmeter/sandmeter/internal/providers"
	"github.com/sandmeter/sandmeter/internal/providers/e2b/envd"
	"github.com/sandmeter/sandmeter/internal/providers/httpcall"
)

// keepaliveSeconds keeps a quiet stream under the idle limit of load balancers.
const keepaliveSeconds = "30"

// signals holds Linux's signal numbers by the names in envd's status.
var signals = map[string]int{
	"hangup": 1, "interrupt": 2, "quit": 3, "illegal instruction": 4, "aborted": 6, "bus error": 7,
	"floating point exception": 8, "killed": 9, "user defined signal 1": 10, "segmentation fault": 11,
	"user defined signal 2": 12, "broken pipe": 13, "alarm clock": 14, "terminated": 15,
}

// process is a started script and its stream of events.
type process struct {
	client          *Client
	call, sandboxID string
	pid             uint32
	stream          *connect.ServerStreamForClient[envd.StartResponse]
	body            *streamBody
}

// Exec implements [providers.Provider]. E2B insists on no limit, so Timeout is
// not sent. A script that a signal ends gives 128 plus its number, as in a shell.
func (c *Client) Exec(ctx context.Context, id string, command providers.Command) (int, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	p, err := c.start(ctx, "exec", id, command.Root, &envd.StartRequest{
		Process: bash(command.Script, command.Env),
		Stdin:   new(false),
	})
	if err != nil {
		return -1, err
	}
	defer p.close()
	code, err := p.follow(ctx, command.Stdout, command.Stderr)
	if err == nil {
		defer time.AfterFunc(httpcall.Linger, cancel).Stop()
		p.stream.Receive()
	}
	return code, err
}

func bash(script string, env map[string]string) *envd.Config {
	return &envd.Config{Cmd: "/bin/bash", Args: []string{"-c", script}, Envs: env, Cwd: new(providers.StartFolder)}
}

// start returns once envd has named the process. The stream lives as long as ctx.
func (c *Client) start(ctx context.Context, call, id string, root bool, message *envd.StartRequest) (*process, error) {
	if err := c.guest.CheckScript(call, message.Process.Args[1], message.Process.Envs); err != nil {
		return nil, err
	}
	request := connect.NewRequest(message)
	url, err := c.route(ctx, call, id, request.Header())
	if err != nil {
		return nil, err
	}
	request.Header().Set("Keepalive-Ping-Interval", keepaliveSeconds)
	request.Header().Set("Authorization", asUser)
	if root {
		request.Header().Set("Authorization", asRoot)
	}
	body := &streamBody{}
	stream, err := c.process.start.CallServerStream(context.WithValue(ctx, rpcKey{}, rpc{url: url, body: body}), request)
	if err != nil {
		return nil, c.guestFailure(ctx, call, id, err)
	}
	for stream.Receive() {
		event := stream.Msg().GetEvent()
		if pid := event.GetStart().GetPid(); pid != 0 {
			return &process{client: c, call: call, sandboxID: id, pid: pid, stream: stream, body: body}, nil
		}
		if event.GetData() != nil || event.GetEnd() != nil {
			_ = stream.Close()
			return nil, c.guest.Garbled(call)
		}
	}
	err = stream.Err()
	_ = stream.Close()
	// These two are how envd refuses a start. Connect uses the same codes for its
	// own troubles, such as a cut frame, so only what envd sent counts.
	if code := connect.CodeOf(err); connect.IsWireError(err) && (code == connect.CodeInvalidArgument || code == connect.CodeUnauthenticated) {
		return nil, c.guest.Unsent(call, providers.ErrInvalid, code.String())
	}
	return nil, c.guestFailure(ctx, call, id, err)
}

// receive waits for the next event while holding no buffer. Connect takes one
// from its pool before it waits, as large as any earlier event, and keeps the
// last message too: over thousands of quiet streams, most of our memory.
func (p *process) receive() bool {
	p.stream.Msg().Event = nil
	_, _ = p.body.Peek(1) // Receive meets the same error
	return p.stream.Receive()
}

func (p *process) close() { _ = p.stream.Close() }

// follow copies output until the process ends. A terminal's output goes to stdout.
func (p *process) follow(ctx context.Context, stdout, stderr io.Writer) (int, error) {
	for p.receive() {
		event := p.stream.Msg().GetEvent()
		if end := event.GetEnd(); end != nil {
			return p.exitCode(end)
		}
		data := event.GetData()
		for _, chunk := range [...]struct {
			to    io.Writer
			bytes []byte
		}{{stdout, data.GetStdout()}, {stderr, data.GetStderr()}, {stdout, data.GetPty()}} {
			if chunk.to == nil || len(chunk.bytes) == 0 {
				continue
			}
			if _, err := chunk.to.Write(chunk.bytes); err != nil {
				return -1, err
			}
		}
	}
	return -1, p.client.guestFailure(ctx, p.call, p.sandboxID, p.stream.Err())
}

func (p *process) exitCode(end *envd.Event_End) (int, error) {
	if end.GetExited() && end.GetExitCode() >= 0 {
		return int(end.GetExitCode()), nil
	}
	name := strings.TrimSuffix(strings.TrimPrefix(end.GetStatus(), "signal: "), " (core dumped)")
	if number, known := signals[name]; known {
		return 128 + number, nil
	}
	return -1, p.client.guest.Fail(p.call, providers.ErrUnavailable, "no_exit_code")
}
