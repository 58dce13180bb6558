package miosa

import (
	"context"
	"errors"
	"net/http"
	"net/url"
	"strings"

	"github.com/sandmeter/sandmeter/internal/providers"
	"github.com/sandmeter/sandmeter/internal/providers/httpcall"
)

type createRequest struct {
	Name       string `json:"name"`
	TemplateID string `json:"template_id"`
	Size       string `json:"size"`
	// Runtime is named because an account's default may become SOMA, which keeps no files.
	Runtime    string `json:"runtime_profile"`
	Persistent bool   `json:"persistent"`
	TimeoutSec int    `json:"timeout_sec"`
	// IdleTimeoutSec is sent as 0, off: a long command may not count as
	// activity, and the default differs between accounts.
	IdleTimeoutSec int      `json:"idle_timeout_sec"`
	ExternalUserID string   `json:"external_user_id"`
	Metadata       metadata `json:"metadata"`
	// Without these two, a user's sandbox inherits the account's secrets.
	NoEnv       bool `json:"no_env"`
	SkipProfile bool `json:"skip_agent_runtime_profile"`
}

// name is unique at MIOSA, so one token cannot make two sandboxes even where
// the idempotency key is forgotten.
func name(mark providers.Mark) string { return "sm-" + strings.ReplaceAll(mark.Token, "-", "") }

// Create implements [providers.Provider].
func (c *Client) Create(ctx context.Context, spec providers.Spec) (providers.Sandbox, error) {
	const call = "create"
	if spec.Mark.Token == "" {
		return providers.Sandbox{}, c.caller.Unsent(call, providers.ErrInvalid, "missing_token")
	}
	body, err := c.fetch(ctx, c.createCall(spec, spec.Mark.Token))
	if refusal, ok := errors.AsType[*providers.Error](err); ok {
		return c.afterRefusedCreate(ctx, spec.Mark, refusal)
	}
	r := readRecord(body)
	if r.ID == "" {
		return providers.Sandbox{}, c.caller.Garbled(call)
	}
	r.Metadata = metadata(spec.Mark)
	return r.sandbox(), nil
}

func (c *Client) createCall(spec providers.Spec, idempotencyKey string) httpcall.Request {
	request := c.request("create", http.MethodPost, "/sandboxes", createRequest{
		Name:           name(spec.Mark),
		TemplateID:     c.template,
		Size:           c.size,
		Runtime:        "standard",
		Persistent:     true,
		TimeoutSec:     httpcall.Seconds(spec.TTL, maxTimeout),
		ExternalUserID: spec.Mark.UserID,
		Metadata:       metadata(spec.Mark),
		NoEnv:          true,
		SkipProfile:    true,
	})
	request.Header.Set("Idempotency-Key", idempotencyKey)
	return request
}

// afterRefusedCreate looks for the sandbox if the refusal could mean a duplicate
// name, for which MIOSA documents no status or code.
func (c *Client) afterRefusedCreate(ctx context.Context, mark providers.Mark, refusal *providers.Error) (providers.Sandbox, error) {
	if errors.Is(refusal, providers.ErrNotFound) {
		refusal.Kind = providers.ErrInvalid // the template or the base URL
	}
	conflict := refusal.Status == http.StatusConflict
	if !conflict && refusal.Status != http.StatusUnprocessableEntity {
		return providers.Sandbox{}, refusal
	}
	r, err := c.byName(ctx, mark)
	switch {
	case err == nil && r.state() != providers.Gone:
		return r.sandbox(), nil
	case err == nil:
		// The token is spent: its sandbox has come and gone.
		refusal.Kind, refusal.NoEffect, refusal.Permanent = providers.ErrInvalid, false, true
	case !errors.Is(err, providers.ErrNotFound):
		return providers.Sandbox{}, httpcall.Amend(err, refusal.Call, false)
	case conflict:
		// An earlier request with this token may still be on its way.
		refusal.NoEffect = false
		if errors.Is(refusal, providers.ErrNotRunning) {
			refusal.Kind = providers.ErrUnavailable
		}
	}
	return providers.Sandbox{}, refusal
}

// Find implements [providers.Provider].
func (c *Client) Find(ctx context.Context, mark providers.Mark) (providers.Sandbox, error) {
	r, err := c.byName(ctx, mark)
	if err != nil {
		return providers.Sandbox{}, err
	}
	if r.state() == providers.Gone {
		return providers.Sandbox{}, c.caller.Unsent("find", providers.ErrNotFound, "")
	}
	return r.sandbox(), nil
}

func (c *Client) byName(ctx context.Context, mark providers.Mark) (record, error) {
	const call = "find"
	body, err := c.fetch(ctx, c.request(call, http.MethodGet, "/sandboxes/by-name/"+url.PathEscape(name(mark)), nil))
	if err != nil {
		return record{}, err
	}
	r := readRecord(body)
	switch {
	case r.ID == "":
		return record{}, c.caller.Garbled(call)
	case r.Metadata.Token != "" && r.Metadata.Token != mark.Token:
		return record{}, c.caller.Unsent(call, providers.ErrNotFound, "")
	}
	r.Metadata = metadata(mark)
	return r, nil
}
