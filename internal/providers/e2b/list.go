package e2b

import (
	"bytes"
	"context"
	"errors"
	"net/http"
	"net/url"

	"github.com/sandmeter/sandmeter/internal/providers"
	"github.com/sandmeter/sandmeter/internal/providers/httpcall"
)

// List implements [providers.Provider]. A resume can move a sandbox between pages.
func (c *Client) List(ctx context.Context, filter providers.Filter, cursor string) (providers.Page, error) {
	var pairs string
	if filter.Deployment != "" && filter.UserID != "" {
		pairs = "sandmeter_deployment=" + escape(filter.Deployment) + "&sandmeter_user=" + escape(filter.UserID)
	}
	return c.list(ctx, "list", pairs, filter.RunningOnly, cursor)
}

// list gives a page of the sandboxes whose metadata has all these pairs.
func (c *Client) list(ctx context.Context, call, pairs string, runningOnly bool, cursor string) (providers.Page, error) {
	at, err := c.api.ParseCursor(call, cursor)
	if err != nil {
		return providers.Page{}, err
	}
	query := url.Values{"limit": {"100"}, "state": {"running,paused"}}
	if runningOnly {
		query.Set("state", "running")
	}
	if pairs != "" {
		query.Set("metadata", pairs)
	}
	if at.Token != "" {
		query.Set("nextToken", at.Token)
	}
	body, header, err := c.api.Fetch(ctx, c.request(call, http.MethodGet, "/v2/sandboxes?"+query.Encode(), nil))
	if errors.Is(err, providers.ErrNotFound) {
		// An empty list is 200. This says nothing about any sandbox.
		return providers.Page{}, c.api.Unsent(call, providers.ErrUnavailable, "no_such_route")
	}
	if err != nil {
		return providers.Page{}, err
	}
	rows, ok := readArray[record](body)
	if !ok {
		return providers.Page{}, c.api.Garbled(call)
	}

	var page providers.Page
	for _, r := range rows {
		if r.ID == "" {
			return providers.Page{}, c.api.Garbled(call)
		}
		if s := r.sandbox(); s.State == providers.Running || !runningOnly {
			page.Sandboxes = append(page.Sandboxes, s)
		}
	}
	if next := header.Get("X-Next-Token"); next != "" {
		if next == at.Token {
			return providers.Page{}, c.api.Endless(call)
		}
		page.Next = at.Next(next)
	}
	return page, nil
}

// readArray takes null, which is how a Go server writes an empty slice, but no other non-array.
func readArray[T any](body []byte) (rows []T, ok bool) {
	httpcall.Decode(body, &rows)
	return rows, rows != nil || string(bytes.TrimSpace(body)) == "null"
}
