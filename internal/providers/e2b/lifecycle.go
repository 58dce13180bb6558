package e2b

import (
	"context"
	"errors"
	"net/http"
	"time"

	"github.com/sandmeter/sandmeter/internal/providers"
	"github.com/sandmeter/sandmeter/internal/providers/httpcall"
)

// lastLookTimeout bounds the read before a destroy, which must not hold it up.
const lastLookTimeout = 2 * time.Second

type timeoutRequest struct {
	Seconds int `json:"timeout"`
}

// Get implements [providers.Provider]. While E2B's live store is failing, one
// answer of Gone or Paused can be false.
func (c *Client) Get(ctx context.Context, id string) (providers.Sandbox, error) {
	r, err := c.get(ctx, id)
	if errors.Is(err, providers.ErrNotFound) {
		return providers.Sandbox{ID: id, State: providers.Gone}, nil
	}
	if err != nil {
		return providers.Sandbox{}, err
	}
	return r.sandbox(), nil
}

func (c *Client) get(ctx context.Context, id string) (record, error) {
	const call = "get"
	body, err := c.on(ctx, call, http.MethodGet, "/sandboxes/{id}", id, nil)
	if err != nil {
		return record{}, err
	}
	r := c.readRecord(body)
	if r.ID == "" || r.State == "" {
		return record{}, c.api.Garbled(call)
	}
	c.access.Add(id, r.access()) // even if empty: a sandbox made elsewhere may have none
	return r, nil
}

// WaitReady implements [providers.Provider].
func (c *Client) WaitReady(ctx context.Context, id string) (providers.Sandbox, error) {
	return c.api.WaitReady(ctx, func(ctx context.Context) (providers.Sandbox, bool, error) {
		sandbox, err := c.Get(ctx, id)
		if err != nil || sandbox.State != providers.Running {
			return sandbox, false, err
		}
		// The control plane says "running" whether or not envd is listening.
		err = c.callGuest(ctx, id, httpcall.Request{Call: "health", Method: http.MethodGet, URL: "/health", Header: http.Header{}})
		if errors.Is(err, providers.ErrNotRunning) {
			return sandbox, false, nil
		}
		return sandbox, err == nil, err
	})
}

// Resume implements [providers.Provider]. E2B forgets the times of the run before.
func (c *Client) Resume(ctx context.Context, id string, ttl time.Duration) error {
	_, err := c.connect(ctx, callResume, id, ttl)
	return err
}

// connect resumes a paused sandbox. It never shortens a running one's deadline.
func (c *Client) connect(ctx context.Context, call, id string, ttl time.Duration) (record, error) {
	body, err := c.on(ctx, call, http.MethodPost, "/v2/sandboxes/{id}/connect", id, timeoutRequest{httpcall.Seconds(ttl, maxTimeout)})
	return c.readRecord(body), err
}

// Renew implements [providers.Provider]. E2B silently cuts the deadline to the
// plan's longest run; Get gives the one in force.
func (c *Client) Renew(ctx context.Context, id string, ttl time.Duration) error {
	_, err := c.on(ctx, "renew", http.MethodPost, "/sandboxes/{id}/timeout", id, timeoutRequest{httpcall.Seconds(ttl, maxTimeout)})
	return err
}

// Pause implements [providers.Provider].
func (c *Client) Pause(ctx context.Context, id string) error {
	_, err := c.on(ctx, "pause", http.MethodPost, "/sandboxes/{id}/pause", id, struct{}{})
	if httpcall.Status(err) != http.StatusConflict {
		return err
	}
	// That says "already paused", also of one that has been resumed since.
	r, getErr := c.get(ctx, id)
	if getErr != nil || r.sandbox().State == providers.Paused {
		return httpcall.Amend(getErr, "pause", true)
	}
	return err
}

// Destroy implements [providers.Provider]. It reads the sandbox first, since
// the times of its last run go with it; if that fails, they are zero.
func (c *Client) Destroy(ctx context.Context, id string) (providers.Sandbox, error) {
	maxWait := lastLookTimeout
	if deadline, ok := ctx.Deadline(); ok {
		maxWait = min(maxWait, time.Until(deadline)/2)
	}
	lookCtx, cancel := context.WithTimeout(ctx, maxWait)
	last, _ := c.get(lookCtx, id)
	cancel()

	if _, err := c.on(ctx, "destroy", http.MethodDelete, "/sandboxes/{id}", id, nil); err != nil {
		return providers.Sandbox{}, err
	}
	c.access.Remove(id)
	sandbox := last.sandbox()
	sandbox.ID, sandbox.State, sandbox.Deadline = id, providers.Gone, time.Time{}
	return sandbox, nil
}
