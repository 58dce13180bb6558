package miosa

import (
	"cmp"
	"context"
	"net/http"
	"net/url"
	"slices"
	"time"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/providers"
	"github.com/sandmeter/sandmeter/internal/providers/httpcall"
)

const (
	callPort = "port"
	// shareLifetime is short because a visit wakes a paused sandbox, and so starts its bill again.
	shareLifetime = time.Hour
)

// preview is MIOSA's address for one port.
type preview struct {
	ID         string          `json:"id"`
	URL        string          `json:"url"`
	Port       httpcall.Number `json:"port"`
	Visibility string          `json:"visibility"`
}

var _ providers.PortOpener = (*Client)(nil)

// OpenPort implements [providers.PortOpener], with a private preview and a token for that preview alone.
func (c *Client) OpenPort(ctx context.Context, id string, port int) (events.PortResult, error) {
	p, found := c.findPreview(ctx, id, port)
	if found && p.public() { // somebody else opened it
		return events.PortResult{URL: p.URL, Public: true}, nil
	}
	if !found {
		var err error
		if p, err = c.makePreview(ctx, id, port); err != nil {
			return events.PortResult{}, err
		}
	}
	return c.share(ctx, id, p)
}

func (p preview) public() bool { return p.Visibility == "public" }

func (c *Client) usable(p preview) bool {
	u, err := url.Parse(p.URL)
	return err == nil && (u.Scheme == "https" || u.Scheme == "http") && c.caller.CheckID(callPort, p.ID) == nil
}

// findPreview prefers a public one, since that is the truth about who can reach the port.
// A failure counts as none: at worst, the port gets a second preview.
func (c *Client) findPreview(ctx context.Context, id string, port int) (match preview, found bool) {
	body, _ := c.on(ctx, callPort, http.MethodGet, id, "/previews", nil)
	var bare []preview
	var wrapped struct{ Data, Previews []preview }
	httpcall.Decode(body, &bare)
	httpcall.Decode(body, &wrapped)
	for _, p := range slices.Concat(bare, wrapped.Data, wrapped.Previews) {
		if p.Port.Int() == port && c.usable(p) && !match.public() {
			match, found = p, true
		}
	}
	return match, found
}

func (c *Client) makePreview(ctx context.Context, id string, port int) (preview, error) {
	body, err := c.on(ctx, callPort, http.MethodPost, id, "/previews", struct {
		Port       int    `json:"port"`
		Visibility string `json:"visibility"`
	}{port, "private"})
	if err != nil {
		return preview{}, c.doubtNotFound(ctx, id, err)
	}
	var p preview
	if httpcall.Decode(body, &p); !c.usable(p) {
		return preview{}, c.caller.Garbled(callPort)
	}
	if p.public() {
		_, err := c.on(ctx, callPort, http.MethodDelete, id, "/previews/"+p.ID, nil)
		return preview{}, cmp.Or[error](err, c.caller.Fail(callPort, providers.ErrUnsupported, "no_private_previews"))
	}
	return p, nil
}

// share sends the lifetime under both names that MIOSA's sources give it.
func (c *Client) share(ctx context.Context, id string, p preview) (events.PortResult, error) {
	seconds := int(shareLifetime.Seconds())
	body, _, err := c.caller.Fetch(ctx, c.request(callPort, http.MethodPost, "/sandboxes/"+id+"/previews/"+p.ID+"/share", struct {
		TTL       int `json:"ttl_seconds"`
		ExpiresIn int `json:"expires_in_sec"`
	}{seconds, seconds}))
	if err != nil {
		return events.PortResult{}, c.doubtNotFound(ctx, id, err)
	}
	// The token stands beside "data", and the expiry may be in either place.
	var shared struct {
		Token     string        `json:"preview_token"`
		ExpiresAt httpcall.Time `json:"expires_at"`
	}
	httpcall.Decode(unwrap(body), &shared)
	httpcall.Decode(body, &shared)
	if shared.Token == "" {
		return events.PortResult{}, c.caller.Garbled(callPort)
	}
	return events.PortResult{
		URL: p.URL, Headers: events.Object{"x-miosa-preview-token": shared.Token},
		ExpiresAt: cmp.Or(shared.ExpiresAt.Time, time.Now().Add(shareLifetime).UTC().Truncate(time.Second)),
	}, nil
}
