package miosa

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"time"

	"github.com/sandmeter/sandmeter/internal/providers"
	"github.com/sandmeter/sandmeter/internal/providers/httpcall"
)

const (
	callExec = "exec"
	// shortExecLimit is the lower of the two maximums that MIOSA's sources give.
	shortExecLimit = 300 * time.Second
)

type execRequest struct {
	Command    string            `json:"command"`
	Env        map[string]string `json:"env,omitempty"`
	Cwd        string            `json:"cwd"`
	TimeoutSec int               `json:"timeout"`
}

// exec sends one request, and copies its output to the command's writers.
func (c *Client) exec(ctx context.Context, id string, request execRequest, command providers.Command) (int, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	body, err := c.startExec(ctx, id, request, command.Timeout)
	if err != nil {
		return -1, err
	}
	defer body.Close()
	code, err := c.follow(ctx, newSSEReader(body), command)
	if err == nil {
		defer time.AfterFunc(httpcall.Linger, cancel).Stop()
		_, _ = io.Copy(io.Discard, body)
	}
	return code, err
}

func (c *Client) startExec(ctx context.Context, id string, body execRequest, timeout time.Duration) (io.ReadCloser, error) {
	open := func(limit time.Duration) (io.ReadCloser, error) {
		body.Cwd = providers.StartFolder
		body.TimeoutSec = httpcall.Seconds(cmp.Or(timeout, shortExecLimit), limit)
		request := c.request(callExec, http.MethodPost, "/sandboxes/"+id+"/exec/stream", body)
		request.Header.Set("Accept", "text/event-stream")
		request.Header.Set("Accept-Encoding", "identity") // a decompressor costs 40 KiB a stream
		resp, err := c.caller.Open(ctx, request)
		if err != nil {
			return nil, err
		}
		return resp.Body, nil
	}
	if timeout <= shortExecLimit || c.shortExecs.Load() {
		return open(shortExecLimit)
	}
	stream, err := open(maxTimeout)
	if errors.Is(err, providers.ErrInvalid) && providers.Refused(err) {
		// Nothing ran, and the timeout may be why.
		if stream, err = open(shortExecLimit); err == nil {
			c.shortExecs.Store(true)
		}
	}
	return stream, err
}

// follow copies output until the exit event. The command may have started, so
// no failure here is without effect.
func (c *Client) follow(ctx context.Context, stream *sseReader, command providers.Command) (int, error) {
	for {
		event, err := stream.next()
		if err != nil {
			return -1, c.caller.BrokeOff(ctx, callExec, err)
		}
		switch event.name {
		case "stdout", "stderr", "output":
			if err := c.deliver(event, command); err != nil {
				return -1, err
			}
		case "exit":
			return c.exitCode(callExec, event.data)
		case "error":
			return -1, c.caller.Fail(callExec, providers.ErrUnavailable, readVerdict(event.data).code)
		case "timeout":
			return -1, c.caller.Fail(callExec, providers.ErrUnavailable, "timed_out")
		}
	}
}

// deliver writes a chunk as it came: whether MIOSA stripped a newline cannot be told.
func (c *Client) deliver(event sseEvent, command providers.Command) error {
	var chunk struct{ Data, Text, Line, Stream string }
	if !httpcall.Decode(event.data, &chunk) {
		return c.caller.Garbled(callExec)
	}
	out := command.Stdout
	if event.name == "stderr" || (event.name == "output" && chunk.Stream == "stderr") {
		out = command.Stderr
	}
	text := cmp.Or(chunk.Data, chunk.Text, chunk.Line)
	if out == nil || text == "" {
		return nil
	}
	_, err := io.WriteString(out, text)
	return err
}

// exitCode reads the end of an exec or a terminal. Only a code that is stated
// and not negative is the script's: -1 is MIOSA's timeout, -2 its broken stream.
func (c *Client) exitCode(call string, data []byte) (int, error) {
	var exit struct {
		Code     httpcall.Number `json:"exit_code"`
		TimedOut bool            `json:"timed_out"`
	}
	if json.Unmarshal(data, &exit) != nil {
		return -1, c.caller.Garbled(call)
	}
	if exit.TimedOut {
		return -1, c.caller.Fail(call, providers.ErrUnavailable, "timed_out")
	}
	if _, stated := exit.Code.Times(1); !stated {
		return -1, c.caller.Fail(call, providers.ErrUnavailable, cmp.Or(readVerdict(data).code, "no_exit_code"))
	}
	return exit.Code.Int(), nil
}
