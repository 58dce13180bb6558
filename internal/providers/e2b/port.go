package e2b

import (
	"context"
	"strconv"
	"time"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/providers"
	"github.com/sandmeter/sandmeter/internal/providers/httpcall"
)

var _ providers.PortOpener = (*Client)(nil)

// OpenPort implements [providers.PortOpener]. E2B has nothing to open: a sandbox's ports are all
// public, or all behind one token, which envd's own port does not accept.
func (c *Client) OpenPort(ctx context.Context, id string, port int) (events.PortResult, error) {
	const call = "port"
	if port == envdPort {
		return events.PortResult{}, c.api.Unsent(call, providers.ErrInvalid, "port_of_the_agent")
	}
	// Only connect gives the token, and it would wake a paused sandbox. Should
	// a pause come between these two calls, the sandbox runs for one second.
	r, err := c.get(ctx, id)
	if err != nil {
		return events.PortResult{}, httpcall.Amend(err, call, true)
	}
	if r.sandbox().State != providers.Running {
		return events.PortResult{}, c.api.Unsent(call, providers.ErrNotRunning, "")
	}
	if r, err = c.connect(ctx, call, id, time.Second); err != nil {
		return events.PortResult{}, err
	}
	if r.ID == "" {
		return events.PortResult{}, c.api.Garbled(call)
	}
	url, shared := c.hosts.port(id, port, r.Domain)
	opened := events.PortResult{URL: url, Headers: events.Object{}, Public: r.TrafficToken == ""}
	if shared {
		opened.Headers[headerSandbox], opened.Headers[headerPort] = id, strconv.Itoa(port)
	}
	if !opened.Public {
		opened.Headers["e2b-traffic-access-token"] = r.TrafficToken
	}
	return opened, nil
}
