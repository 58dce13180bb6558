package e2b

import (
	"context"
	"errors"
	"net/http"
	"strconv"

	"github.com/sandmeter/sandmeter/internal/providers"
	"github.com/sandmeter/sandmeter/internal/providers/httpcall"
)

const callCreate, callResume = "create", "resume"

// createRequest leaves autoResume off, so that only Resume starts the bill again.
type createRequest struct {
	TemplateID string   `json:"templateID"`
	TimeoutSec int      `json:"timeout"`
	AutoPause  bool     `json:"autoPause"`
	Metadata   metadata `json:"metadata"`
	Network    network  `json:"network"`
}

// network is fixed at create. Left out, it opens every port to anybody, those bound to localhost too.
type network struct {
	Public bool `json:"allowPublicTraffic"`
}

// Create implements [providers.Provider]. E2B's reply has no size and no times;
// WaitReady and Get give them.
func (c *Client) Create(ctx context.Context, spec providers.Spec) (providers.Sandbox, error) {
	token := spec.Mark.Token
	if token == "" {
		return providers.Sandbox{}, c.api.Unsent(callCreate, providers.ErrInvalid, "missing_token")
	}
	request := c.request(callCreate, http.MethodPost, "/v2/sandboxes", createRequest{
		TemplateID: c.template,
		TimeoutSec: httpcall.Seconds(spec.TTL, maxTimeout),
		AutoPause:  true,
		Metadata:   newMetadata(spec.Mark),
		Network:    network{Public: c.publicPorts},
	})
	// E2B replays a key's first answer, failures included. So a key that is known
	// to have made nothing gives way to the next of a fixed series, which any
	// other process would walk in the same order.
	key := token
	failures, _ := c.failedCreates.Get(token)
	if failures > 0 {
		key += "-" + strconv.Itoa(failures)
	}
	request.Header.Set("Idempotency-Key", key)

	body, _, err := c.api.Fetch(ctx, request)
	if refusal, ok := errors.AsType[*providers.Error](err); ok {
		if madeNothing(refusal) {
			c.failedCreates.Add(token, failures+1)
		}
		if errors.Is(refusal, providers.ErrNotFound) {
			refusal.Kind, refusal.Code = providers.ErrInvalid, "unknown_template"
		}
		return providers.Sandbox{}, refusal
	}
	r := c.readRecord(body)
	if r.ID == "" {
		return providers.Sandbox{}, c.api.Garbled(callCreate)
	}
	sandbox := r.sandbox()
	sandbox.State, sandbox.Mark = providers.Running, spec.Mark
	return sandbox, nil
}

// madeNothing reports whether e is the final answer under its key. A rate limit
// is not: an earlier request with that key may still be on its way.
func madeNothing(e *providers.Error) bool {
	switch e.Code {
	case "sandbox_capacity_unavailable", "sandbox_no_compatible_node", "sandbox_create_failed", "concurrency_limit":
		return !e.Permanent
	}
	return false
}

// readRecord gives whatever body holds of a record, and keeps its token.
func (c *Client) readRecord(body []byte) record {
	var r record
	if httpcall.Decode(body, &r); r.ID != "" && r.Token != "" {
		c.access.Add(r.ID, r.access())
	}
	return r
}

// Find implements [providers.Provider]. E2B does not list a sandbox that is still starting.
func (c *Client) Find(ctx context.Context, mark providers.Mark) (providers.Sandbox, error) {
	const call = "find"
	for cursor := ""; ; {
		page, err := c.list(ctx, call, "sandmeter_token="+escape(mark.Token), false, cursor)
		if err != nil {
			return providers.Sandbox{}, err
		}
		for _, sandbox := range page.Sandboxes {
			if sandbox.Mark.Token == mark.Token && mark.Token != "" {
				return sandbox, nil
			}
		}
		if cursor = page.Next; cursor == "" {
			return providers.Sandbox{}, c.api.Unsent(call, providers.ErrNotFound, "")
		}
	}
}
