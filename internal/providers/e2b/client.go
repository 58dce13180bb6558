// Package e2b is the client of E2B: its control plane, and envd, the agent
// inside each sandbox.
//
// The API key goes only to the configured API URL. A sandbox's token goes to the
// configured sandbox URL or, if there is none, to the domain that came with that token.
// docs/providers.md lists what is assumed.
package e2b

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"strings"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/providers"
	"github.com/sandmeter/sandmeter/internal/providers/httpcall"
)

const (
	// maxTimeout is the longest run on any plan; the smallest plan allows an hour.
	maxTimeout   = 24 * time.Hour
	cachedTokens = 1 << 15
	failedTokens = 1 << 10
)

// Client is a [providers.Provider].
type Client struct {
	api, guest    *httpcall.Caller
	process       processService
	hosts         hosts
	key, template string
	publicPorts   bool
	// access is kept by sandbox ID. A GET recovers it.
	access *lru.Cache[string, access]
	// failedCreates counts, by Mark.Token, the creates that E2B said had failed.
	failedCreates *lru.Cache[string, int]
}

var _ providers.Provider = (*Client)(nil)

// New checks cfg and makes a client. It calls nobody. httpClient must have no
// timeout, which would cut the streams of long commands.
func New(cfg Config, httpClient *http.Client) (*Client, error) {
	key, keyErr := httpcall.Key("E2B_API_KEY", cfg.APIKey)
	hosts, hostsErr := newHosts(cfg)
	tokens, tokensErr := lru.New[string, access](cachedTokens)
	failedCreates, failedErr := lru.New[string, int](failedTokens)
	if err := errors.Join(keyErr, hostsErr, tokensErr, failedErr); err != nil {
		return nil, err
	}
	guest := httpcall.New(events.E2B, httpClient, classifyGuest)
	return &Client{
		api:           httpcall.New(events.E2B, httpClient, classifyAPI),
		guest:         guest,
		process:       newProcessService(guest),
		hosts:         hosts,
		publicPorts:   cfg.PublicPorts,
		key:           key,
		template:      cmp.Or(strings.TrimSpace(cfg.Template), "base"),
		access:        tokens,
		failedCreates: failedCreates,
	}, nil
}

// Name implements [providers.Provider].
func (c *Client) Name() string { return events.E2B }

// Traits implements [providers.Provider].
func (c *Client) Traits() providers.Traits {
	return providers.Traits{VCPUs: 2, MemoryMB: 512, MaxTTL: time.Hour, KeepsHistory: true, SelectsUser: true}
}

// Usage gives ErrUnsupported: no E2B call states a cost.
func (c *Client) Usage(context.Context, string) (providers.Usage, error) {
	return providers.Usage{}, c.api.Unsent("usage", providers.ErrUnsupported, "")
}

func (c *Client) request(call, method, path string, body any) httpcall.Request {
	header := http.Header{"X-Api-Key": {c.key}, "Accept": {"application/json"}}
	return httpcall.Request{Call: call, Method: method, URL: c.hosts.api + path, Header: header, JSON: body}
}

// on calls a route of the control plane in which {id} stands for the sandbox.
func (c *Client) on(ctx context.Context, call, method, route, id string, body any) ([]byte, error) {
	if err := c.api.CheckID(call, id); err != nil {
		return nil, err
	}
	reply, _, err := c.api.Fetch(ctx, c.request(call, method, strings.Replace(route, "{id}", id, 1), body))
	if httpcall.Status(err) == http.StatusBadRequest && (id != strings.ToLower(id) || strings.ContainsAny(id, "-_")) {
		return nil, c.api.Unsent(call, providers.ErrNotFound, "malformed_id")
	}
	return reply, err
}
