package miosa

import (
	"context"
	"encoding/base64"
	"net/http"
	"path"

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
