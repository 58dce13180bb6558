package miosa

import (
	"context"
	"encoding/base64"
	"errors"
	"io"
	"net/http"
	"net/url"
	"path"

	"github.com/sandmeter/sandmeter/internal/providers"
	"github.com/sandmeter/sandmeter/internal/providers/httpcall"
)

// Upload implements [providers.Provider].
func (c *Client) Upload(ctx context.Context, id, file string, content []byte) error {
	const call = "upload"
	write := func() error {
		_, err := c.on(ctx, call, http.MethodPost, id, "/files/write", struct {
			Path    string `json:"path"`
			Content string `json:"content_base64"`
		}{file, base64.StdEncoding.EncodeToString(content)})
		return err
	}
	err := write()
	// MIOSA may not make parents, and how it would say so is not documented.
	switch httpcall.Status(err) {
	case http.StatusBadRequest, http.StatusNotFound, http.StatusUnprocessableEntity,
		http.StatusInternalServerError, http.StatusBadGateway:
		if parent := path.Dir(file); parent != "." && c.mkdir(ctx, id, parent) == nil {
			err = httpcall.Amend(write(), call, false)
		}
	}
	return c.doubtNotFound(ctx, id, err)
}

func (c *Client) mkdir(ctx context.Context, id, dir string) error {
	_, err := c.on(ctx, "mkdir", http.MethodPost, id, "/fs/mkdir", struct {
		Path      string `json:"path"`
		Recursive bool   `json:"recursive"`
	}{dir, true})
	return err
}

var _ providers.FileStreamer = (*Client)(nil)

// MaxWrite implements [providers.FileStreamer]. The lowest limit that MIOSA's sources give is 10 MB.
func (c *Client) MaxWrite() int64 { return 8 << 20 }

// WriteFile implements [providers.FileStreamer].
func (c *Client) WriteFile(ctx context.Context, id, file string, content io.Reader, size int64) error {
	const call = "upload"
	if err := c.caller.CheckID(call, id); err != nil {
		return err
	}
	if size > c.MaxWrite() {
		return c.caller.Unsent(call, providers.ErrInvalid, "file_too_large")
	}
	request := c.request(call, http.MethodPost, "/sandboxes/"+id+"/files", nil)
	err := c.caller.SendFile(ctx, request, httpcall.File{Fields: map[string]string{"path": file}, Content: content, Size: size})
	return c.doubtNotFound(ctx, id, err)
}

// ReadFile implements [providers.FileStreamer].
func (c *Client) ReadFile(ctx context.Context, id, file string) (io.ReadCloser, error) {
	const call = "download"
	if err := c.caller.CheckID(call, id); err != nil {
		return nil, err
	}
	body, err := c.caller.OpenFile(ctx, c.request(call, http.MethodGet, "/sandboxes/"+id+"/fs/download?path="+url.QueryEscape(file), nil))
	refusal, ok := errors.AsType[*providers.Error](err)
	if !ok || !errors.Is(refusal, providers.ErrNotFound) {
		return body, err
	}
	// A missing file may have the code of a missing sandbox.
	r, err := c.get(ctx, call, id)
	if err != nil {
		return nil, err
	}
	if r.state() != providers.Gone {
		refusal.Kind = providers.ErrNoFile
	}
	return nil, refusal
}
