package e2b

import (
	"bytes"
	"context"
	"io"
	"net/http"
	"net/url"

	"github.com/sandmeter/sandmeter/internal/providers"
	"github.com/sandmeter/sandmeter/internal/providers/httpcall"
)

var _ providers.FileStreamer = (*Client)(nil)

// Upload implements [providers.Provider]. envd makes parent folders.
func (c *Client) Upload(ctx context.Context, id, path string, content []byte) error {
	return c.WriteFile(ctx, id, path, bytes.NewReader(content), int64(len(content)))
}

// MaxWrite implements [providers.FileStreamer]. E2B states no limit, so this one is ours.
func (c *Client) MaxWrite() int64 { return 1 << 30 }

// WriteFile implements [providers.FileStreamer]. It sends a form, which every envd takes.
func (c *Client) WriteFile(ctx context.Context, id, path string, content io.Reader, size int64) error {
	request, err := c.fileRequest(ctx, "upload", id, path)
	if err != nil {
		return err
	}
	err = c.guest.SendFile(ctx, request, httpcall.File{Content: content, Size: size})
	c.forgetRefusedToken(id, err)
	return err
}

// ReadFile implements [providers.FileStreamer].
func (c *Client) ReadFile(ctx context.Context, id, path string) (io.ReadCloser, error) {
	request, err := c.fileRequest(ctx, "download", id, path)
	if err != nil {
		return nil, err
	}
	file, err := c.guest.OpenFile(ctx, request)
	c.forgetRefusedToken(id, err)
	return file, err
}

func (c *Client) fileRequest(ctx context.Context, call, id, path string) (httpcall.Request, error) {
	query, header := url.Values{"path": {path}, "username": {"user"}}, http.Header{}
	base, err := c.route(ctx, call, id, header)
	return httpcall.Request{Call: call, Method: http.MethodGet, URL: base + "/files?" + query.Encode(), Header: header}, err
}
