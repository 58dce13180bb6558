package miosa

import (
	"context"
	"net/http"
	"time"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/providers"
	"github.com/sandmeter/sandmeter/internal/providers/httpcall"
)

// Usage implements [providers.Provider].
func (c *Client) Usage(ctx context.Context, id string) (providers.Usage, error) {
	const call = "usage"
	body, err := c.on(ctx, call, http.MethodGet, id, "/usage", nil)
	if err != nil {
		return providers.Usage{}, c.doubtNotFound(ctx, id, err)
	}
	var reply struct {
		Cents      httpcall.Number `json:"estimated_cost_cents"`
		RuntimeSec httpcall.Number `json:"runtime_sec"`
	}
	if !httpcall.Decode(body, &reply) {
		return providers.Usage{}, c.caller.Garbled(call)
	}
	usage := providers.Usage{Runtime: reply.RuntimeSec.Duration(time.Second)}
	if micros, ok := reply.Cents.Times(int64(events.Cent)); ok {
		usage.Cost = new(events.Micros(micros))
	}
	return usage, nil
}

// History gives ErrUnsupported: MIOSA keeps no record of runs that we can read.
func (c *Client) History(context.Context, string, time.Time) ([]providers.Run, error) {
	return nil, c.caller.Unsent("history", providers.ErrUnsupported, "")
}
