package miosa

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"hash/fnv"
	"net/http"
	"net/url"
	"strconv"

	"github.com/sandmeter/sandmeter/internal/providers"
	"github.com/sandmeter/sandmeter/internal/providers/httpcall"
)

// paging is what a list says about its pages, under "meta" or "page" or at the top.
type paging struct {
	HasNext    json.RawMessage `json:"has_next_page"`
	TotalPages httpcall.Number `json:"total_pages"`
	Total      httpcall.Number `json:"total"`
	Limit      httpcall.Number `json:"limit"`
	PageSize   httpcall.Number `json:"page_size"`
}

// more says whether a page follows this one, which has rows rows, and whether that is known.
func (p paging) more(page, rows int) (more, known bool) {
	switch hasNext := string(p.HasNext); {
	case hasNext == "true", hasNext == "false":
		return hasNext == "true", true
	case p.TotalPages.Int() > 0:
		return page < p.TotalPages.Int(), true
	case p.Total.Int() > 0:
		return page*cmp.Or(p.PageSize.Int(), p.Limit.Int(), rows) < p.Total.Int(), true
	}
	return false, false
}

type listing struct {
	paging
	Meta      paging   `json:"meta"`
	Page      paging   `json:"page"`
	Data      []record `json:"data"`
	Sandboxes []record `json:"sandboxes"`
	Items     []record `json:"items"`
}

// readListing gives nil rows if body holds no list, which is not an empty one.
func readListing(body []byte) (l listing, rows []record) {
	httpcall.Decode(body, &l)
	for _, rows := range [][]record{l.Data, l.Sandboxes, l.Items} {
		if rows != nil {
			return l, rows
		}
	}
	if inner := unwrap(body); len(inner) < len(body) {
		httpcall.Decode(inner, &l)
		if l.Sandboxes != nil {
			return l, l.Sandboxes
		}
		return l, l.Items
	}
	httpcall.Decode(body, &rows)
	return l, rows
}

func (l listing) more(page, rows int) (more, known bool) {
	for _, p := range []paging{l.Meta, l.Page, l.paging} {
		if more, known := p.more(page, rows); known {
			return more, true
		}
	}
	// A list that says nothing about pages is read until one is empty or repeats.
	return rows > 0, false
}

// List implements [providers.Provider].
func (c *Client) List(ctx context.Context, filter providers.Filter, cursor string) (providers.Page, error) {
	const call = "list"
	at, err := c.caller.ParseCursor(call, cursor)
	if err != nil {
		return providers.Page{}, err
	}
	body, _, err := c.caller.Fetch(ctx, c.request(call, http.MethodGet, "/sandboxes?"+listQuery(filter, at.Page), nil))
	if errors.Is(err, providers.ErrNotFound) {
		return providers.Page{}, c.caller.Unsent(call, providers.ErrUnavailable, "no_such_route")
	}
	if err != nil {
		return providers.Page{}, err
	}
	l, rows := readListing(body)
	if rows == nil {
		return providers.Page{}, c.caller.Garbled(call)
	}

	var page providers.Page
	ids := fnv.New64a()
	for _, r := range rows {
		if r.ID == "" {
			return providers.Page{}, c.caller.Garbled(call)
		}
		ids.Write([]byte(r.ID))
		if s := r.sandbox(); s.State == providers.Running || (s.State != providers.Gone && !filter.RunningOnly) {
			page.Sandboxes = append(page.Sandboxes, s)
		}
	}
	fingerprint := strconv.FormatUint(ids.Sum64(), 36)
	more, known := l.more(at.Page, len(rows))
	switch repeated := fingerprint == at.Token; {
	case repeated && more && known:
		return providers.Page{}, c.caller.Endless(call)
	case repeated:
		return providers.Page{}, nil
	case more:
		page.Next = at.Next(fingerprint)
	}
	return page, nil
}

func listQuery(filter providers.Filter, page int) string {
	query := url.Values{"page": {strconv.Itoa(page)}, "limit": {"100"}, "page_size": {"100"}}
	if filter.UserID != "" {
		query.Set("external_user_id", filter.UserID)
	}
	if filter.RunningOnly {
		query.Set("state", "running")
	} else {
		query.Set("include_errored", "true")
	}
	return query.Encode()
}
