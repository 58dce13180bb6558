// Package miosa is the client of MIOSA's sandbox API.
//
// MIOSA's published sources disagree on envelopes, error bodies, paging and
// stream keys, so every known form is accepted; docs/providers.md lists what is
// assumed. Credentials go only to the host of the configured base URL.
package miosa

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/gorilla/websocket"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/providers"
	"github.com/sandmeter/sandmeter/internal/providers/httpcall"
)

// maxTimeout is the longest that MIOSA lets a sandbox or a command run.
const maxTimeout = 24 * time.Hour

type shape struct{ vcpus, memoryMB int }

var sizes = map[string]shape{
	"micro": {1, 512}, "tiny": {1, 1024}, "xs": {1, 2048}, "small": {2, 4096},
	"quad": {4, 4096}, "medium": {4, 8192}, "large": {8, 16384}, "xl": {16, 32768},
}

// Client is a [providers.Provider].
type Client struct {
	caller   *httpcall.Caller
	dialer   *websocket.Dialer
	baseURL  string
	key      string
	template string
	size     string
	// shortExecs is set once MIOSA has shown that it takes no exec timeout above shortExecLimit.
	shortExecs atomic.Bool
	// envLostAt, unless 0, is the longest value of the smallest env that got through only in the shell line.
	envLostAt atomic.Int64
}

var _ providers.Provider = (*Client)(nil)

// New checks cfg and makes a client. It calls nobody. httpClient must have no
// timeout, which would cut the streams of long commands.
func New(cfg Config, httpClient *http.Client) (*Client, error) {
	key, keyErr := httpcall.Key("MIOSA_API_KEY", cfg.APIKey)
	baseURL, urlErr := httpcall.BaseURL("MIOSA_BASE_URL", cmp.Or(cfg.BaseURL, "https://api.miosa.ai/api/v1"))
	problems := []error{keyErr, urlErr}
	size := cmp.Or(strings.ToLower(strings.TrimSpace(cfg.Size)), "small")
	if _, known := sizes[size]; !known {
		names := strings.Join(slices.Sorted(maps.Keys(sizes)), ", ")
		problems = append(problems, fmt.Errorf("MIOSA_SIZE must be one of %s, got %q", names, cfg.Size))
	}
	if err := errors.Join(problems...); err != nil {
		return nil, err
	}
	return &Client{
		caller:   httpcall.New(events.MIOSA, httpClient, classify),
		dialer:   newDialer(httpClient),
		baseURL:  baseURL,
		key:      key,
		template: cmp.Or(strings.TrimSpace(cfg.TemplateID), "miosa-sandbox"),
		size:     size,
	}, nil
}

// Name implements [providers.Provider].
func (c *Client) Name() string { return events.MIOSA }

// Traits implements [providers.Provider].
func (c *Client) Traits() providers.Traits {
	size := sizes[c.size]
	return providers.Traits{VCPUs: size.vcpus, MemoryMB: size.memoryMB, MaxTTL: maxTimeout, ReportsUsage: true}
}

func (c *Client) request(call, method, path string, body any) httpcall.Request {
	header := http.Header{"Authorization": {"Bearer " + c.key}, "Accept": {"application/json"}}
	return httpcall.Request{Call: call, Method: method, URL: c.baseURL + path, Header: header, JSON: body}
}

// fetch makes a call and gives the object that it answers with.
func (c *Client) fetch(ctx context.Context, r httpcall.Request) ([]byte, error) {
	body, _, err := c.caller.Fetch(ctx, r)
	return unwrap(body), err
}

// on is fetch for a route under one sandbox.
func (c *Client) on(ctx context.Context, call, method, id, route string, body any) ([]byte, error) {
	if err := c.caller.CheckID(call, id); err != nil {
		return nil, err
	}
	return c.fetch(ctx, c.request(call, method, "/sandboxes/"+id+route, body))
}

// unwrap takes an object out of {"data":…}, if it is in one.
func unwrap(body []byte) []byte {
	var envelope struct {
		Data json.RawMessage `json:"data"`
	}
	if httpcall.Decode(body, &envelope) && bytes.HasPrefix(envelope.Data, []byte("{")) {
		return envelope.Data
	}
	return body
}
