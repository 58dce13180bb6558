package miosa

import (
	"context"
	"errors"
	"net/http"
	"time"

	"github.com/sandmeter/sandmeter/internal/providers"
	"github.com/sandmeter/sandmeter/internal/providers/httpcall"
)

// Get implements [providers.Provider].
func (c *Client) Get(ctx context.Context, id string) (providers.Sandbox, error) {
	r, err := c.get(ctx, "get", id)
	if err != nil {
		return providers.Sandbox{}, err
	}
	return r.sandbox(), nil
}

func (c *Client) get(ctx context.Context, call, id string) (record, error) {
	body, err := c.on(ctx, call, http.MethodGet, id, "", nil)
	if errors.Is(err, providers.ErrNotFound) {
		return record{ID: id, State: "destroyed"}, nil
	}
	if err != nil {
		return record{}, err
	}
	r := readRecord(body)
	if r.ID == "" || r.phase() == "" {
		return record{}, c.caller.Garbled(call)
	}
	return r, nil
}

// WaitReady implements [providers.Provider].
func (c *Client) WaitReady(ctx context.Context, id string) (providers.Sandbox, error) {
	return c.caller.WaitReady(ctx, func(ctx context.Context) (providers.Sandbox, bool, error) {
		r, err := c.get(ctx, "get", id)
		if err != nil || r.state() != providers.Running {
			return r.sandbox(), false, err
		}
		if r.Ready {
			return r.sandbox(), true, nil
		}
		// A record need not carry "ready".
		body, err := c.on(ctx, "readiness", http.MethodGet, id, "/readiness", nil)
		if errors.Is(err, providers.ErrNotFound) || errors.Is(err, providers.ErrNotRunning) {
			err = nil // the next look at the record tells
		}
		readiness := readRecord(body)
		return r.sandbox(), readiness.Ready || readiness.Status == "ready", err
	})
}

// Resume implements [providers.Provider].
func (c *Client) Resume(ctx context.Context, id string, ttl time.Duration) error {
	const call = "resume"
	body, err := c.on(ctx, call, http.MethodPost, id, "/resume", struct{}{})
	r := readRecord(body)
	if httpcall.Status(err) == http.StatusConflict && !errors.Is(err, providers.ErrUnrestorable) {
		r, err = c.afterRefusedResume(ctx, id, err)
	}
	if err != nil {
		return err
	}

	// Resume takes no timeout, and a sandbox that is still waking may refuse a new one.
	err = c.Renew(ctx, id, ttl)
	if errors.Is(err, providers.ErrNotRunning) || errors.Is(err, providers.ErrBusy) {
		if r.TimeoutSec.Int() == httpcall.Seconds(ttl, maxTimeout) {
			return nil
		}
		if _, err = c.WaitReady(ctx, id); err == nil {
			err = c.Renew(ctx, id, ttl)
		}
	}
	return httpcall.Amend(err, call, false)
}

// afterRefusedResume reads the state, since losing a race to resume is success.
func (c *Client) afterRefusedResume(ctx context.Context, id string, refusal error) (record, error) {
	const call = "resume"
	r, err := c.get(ctx, call, id)
	switch {
	case err != nil:
		return r, err
	case r.phase() == "pausing", r.phase() == "stopping":
		return r, c.caller.Unsent(call, providers.ErrBusy, r.phase())
	case r.state() == providers.Paused:
		return r, refusal
	}
	if kind := httpcall.Obstacle(r.state()); kind != nil {
		return r, c.caller.Unsent(call, kind, "")
	}
	return r, nil
}

// Renew implements [providers.Provider].
func (c *Client) Renew(ctx context.Context, id string, ttl time.Duration) error {
	const call = "renew"
	body, err := c.on(ctx, call, http.MethodPost, id, "/extend", struct {
		TimeoutSec int `json:"timeout_sec"`
	}{httpcall.Seconds(ttl, maxTimeout)})
	if err != nil {
		return err
	}
	// MIOSA may accept a new timeout for a sandbox that is not running.
	if kind := httpcall.Obstacle(readRecord(body).state()); kind != nil {
		return c.caller.Fail(call, kind, "")
	}
	return nil
}

// Pause implements [providers.Provider].
func (c *Client) Pause(ctx context.Context, id string) error {
	const call = "pause"
	_, err := c.on(ctx, call, http.MethodPost, id, "/pause", struct{}{})
	if httpcall.Status(err) != http.StatusConflict {
		return err
	}
	r, err := c.get(ctx, call, id)
	if err != nil || r.state() == providers.Paused {
		return err
	}
	if kind := httpcall.Obstacle(r.state()); kind != nil {
		return c.caller.Unsent(call, kind, "")
	}
	return c.caller.Unsent(call, providers.ErrBusy, "")
}

// Restart implements [providers.Restarter]. A reboot that stops half-way leaves
// the sandbox stopped, which Get shows as Paused, and Resume mends.
func (c *Client) Restart(ctx context.Context, id string) error {
	_, err := c.on(ctx, "restart", http.MethodPost, id, "/restart", struct{}{})
	return err
}

// Destroy implements [providers.Provider].
func (c *Client) Destroy(ctx context.Context, id string) (providers.Sandbox, error) {
	const call = "destroy"
	body, err := c.on(ctx, call, http.MethodDelete, id, "", nil)
	if errors.Is(err, providers.ErrNotRunning) {
		// Every settled state can be destroyed, so this one is changing or gone.
		kind := providers.ErrBusy
		if r, err := c.get(ctx, call, id); err == nil && r.state() == providers.Gone {
			kind = providers.ErrNotFound
		}
		err = c.caller.Unsent(call, kind, "")
	}
	if err != nil {
		return providers.Sandbox{}, err
	}
	r := readRecord(body)
	r.ID, r.State = id, "destroyed"
	return r.sandbox(), nil
}

// doubtNotFound checks a 404 from a route that also gives one for other reasons.
func (c *Client) doubtNotFound(ctx context.Context, id string, err error) error {
	refusal, ok := errors.AsType[*providers.Error](err)
	if !ok || refusal.Status != http.StatusNotFound {
		return err
	}
	if r, err := c.get(ctx, refusal.Call, id); err != nil || r.state() != providers.Gone {
		refusal.Kind = providers.ErrUnavailable
	}
	return refusal
}
