package miosa

import (
	"context"
	"errors"
	"io"
	"net/http"

	"github.com/sandmeter/sandmeter/client/shell"
	"github.com/sandmeter/sandmeter/internal/providers"
)

// These show MIOSA's replies as they came, for `sandmeter doctor --live`. The consumer uses none.

// Inspect reads a route under the base URL.
func (c *Client) Inspect(ctx context.Context, path string) ([]byte, http.Header, error) {
	return c.caller.Fetch(ctx, c.request("get", http.MethodGet, path, nil))
}

// InspectExec runs a script, and shows each event of its stream.
func (c *Client) InspectExec(ctx context.Context, id, script string, show func(event string, data []byte)) error {
	body, err := c.startExec(ctx, id, execRequest{Command: "bash -c " + shell.Quote(script)}, 0)
	if err != nil {
		return err
	}
	defer body.Close()
	for stream := newSSEReader(body); ; {
		event, err := stream.next()
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return c.caller.BrokeOff(ctx, callExec, err)
		}
		if show(event.name, event.data); event.name == "exit" {
			return nil
		}
	}
}

// InspectCreate is Create under any idempotency key, and with no second look after a refusal.
func (c *Client) InspectCreate(ctx context.Context, spec providers.Spec, key string) (id string, err error) {
	body, err := c.fetch(ctx, c.createCall(spec, key))
	if id = readRecord(body).ID; err == nil && id == "" {
		return "", c.caller.Garbled("create")
	}
	return id, err
}

// Size is that of new sandboxes, by MIOSA's name for it.
func (c *Client) Size() string { return c.size }

// ShortExecs reports whether MIOSA has refused a long exec timeout.
func (c *Client) ShortExecs() bool { return c.shortExecs.Load() }
