package e2b

import (
	"context"
	"fmt"
	"net/http"
	"strings"

	"github.com/sandmeter/sandmeter/internal/providers"
)

// Inspect reads a route of the control plane as it comes, for `sandmeter doctor --live`.
func (c *Client) Inspect(ctx context.Context, path string) ([]byte, error) {
	body, _, err := c.api.Fetch(ctx, c.request("get", http.MethodGet, path, nil))
	return body, err
}

var _ providers.Reviewer = (*Client)(nil)

// Review implements [providers.Reviewer]. It compares the three places that name a domain.
func (c *Client) Review(ctx context.Context, sampleID string) (doubts []string) {
	h := c.hosts
	if h.configured != "" && !strings.HasSuffix(h.api, "."+h.configured) {
		doubts = append(doubts, fmt.Sprintf("E2B_DOMAIN is %s, but E2B_API_URL is %s", h.configured, h.api))
	}
	// Without a sample, or if it cannot be read, there is no domain to compare.
	r, _ := c.get(ctx, sampleID)
	if h.pinned && domainShape.MatchString(r.Domain) && !strings.HasSuffix(h.proxy, "."+r.Domain) {
		doubts = append(doubts, fmt.Sprintf("E2B says that sandbox %s is under %s, but commands go to %s (E2B_SANDBOX_URL)", sampleID, r.Domain, h.proxy))
	}
	return doubts
}
