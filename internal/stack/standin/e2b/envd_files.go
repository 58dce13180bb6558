package e2b

import (
	"cmp"
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"mime"
	"net/http"
	"os"
	"path"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/sandmeter/sandmeter/internal/stack/standin/cloud"
	"github.com/sandmeter/sandmeter/internal/stack/standin/loopback"
	"github.com/sandmeter/sandmeter/internal/stack/standin/machine"
)

func checkUsername(x *exchange) *refusal {
	if name := cmp.Or(x.Query("username"), "user"); !knownAccount(name) {
		return cloud.Refuse(http.StatusUnauthorized, "", fmt.Sprintf("error looking up user '%s': user: unknown user %[1]s", name))
	}
	return nil
}

type upload struct {
	name    string
	content []byte
}

func readUploads(x *exchange) ([]upload, error) {
	switch mediaType(x) {
	case "application/octet-stream":
		return []upload{{x.Query("path"), x.Body}}, nil
	case "multipart/form-data":
	default:
		return nil, fmt.Errorf("unsupported content type: %s, expected multipart/form-data or application/octet-stream", mediaType(x))
	}
	parts, err := x.R.MultipartReader()
	if err != nil {
		return nil, err
	}
	var uploads []upload
	for {
		part, err := parts.NextPart()
		if errors.Is(err, io.EOF) {
			return uploads, nil
		}
		if err != nil {
			return nil, err
		}
		content, err := io.ReadAll(part)
		if err != nil {
			return nil, err
		}
		// FileName would drop the folders.
		if _, params, _ := mime.ParseMediaType(part.Header.Get("Content-Disposition")); params["name"] == "file" {
			uploads = append(uploads, upload{cmp.Or(x.Query("path"), params["filename"]), content})
		}
	}
}

func (e *Server) upload(x *exchange, sb *sandbox) *refusal {
	if no := checkUsername(x); no != nil {
		return no
	}
	uploads, err := readUploads(x)
	if err != nil {
		return cloud.Refuse(http.StatusBadRequest, "", err.Error())
	}
	rows := []object{}
	for _, u := range uploads {
		name := machine.GuestPath(u.name)
		if e.Options.Exec == nil && e.HasDir(sb, name) {
			return cloud.Refuse(http.StatusBadRequest, "", "path is a directory: "+name)
		}
		if err := e.WriteFile(sb, name, u.content, true, false); err != nil {
			return cloud.Refuse(http.StatusInternalServerError, "", err.Error())
		}
		rows = append(rows, object{"name": path.Base(name), "path": name, "type": "file"})
	}
	x.W.Header().Set("Content-Type", "text/plain; charset=utf-8")
	_, _ = x.W.Write(loopback.Encode(rows))
	return nil
}

func (e *Server) download(x *exchange, sb *sandbox) *refusal {
	if no := checkUsername(x); no != nil {
		return no
	}
	name := machine.GuestPath(x.Query("path"))
	missing := cloud.Refuse(http.StatusNotFound, "", fmt.Sprintf("path '%s' does not exist", name))
	if e.Options.Exec != nil {
		return missing
	}
	info, err := os.Stat(sb.Machine.HostPath(name))
	if err != nil {
		return missing
	}
	if !info.Mode().IsRegular() {
		return cloud.Refuse(http.StatusBadRequest, "", fmt.Sprintf("path '%s' is a directory", name))
	}
	f, err := os.Open(sb.Machine.HostPath(name))
	if err != nil {
		return cloud.Refuse(http.StatusInternalServerError, "", err.Error())
	}
	defer func() { _ = f.Close() }()
	x.W.Header().Set("Content-Disposition", mime.FormatMediaType("inline", map[string]string{"filename": path.Base(name)}))
	if x.R.Header.Get("Range") != "" || !strings.Contains(x.R.Header.Get("Accept-Encoding"), "gzip") {
		http.ServeContent(x.W, x.R, name, info.ModTime(), f)
		return nil
	}
	x.W.Header().Set("Content-Encoding", "gzip")
	x.W.Header().Set("Content-Type", cmp.Or(mime.TypeByExtension(path.Ext(name)), "application/octet-stream"))
	zipped := gzip.NewWriter(x.W)
	_, _ = io.Copy(zipped, f)
	_ = zipped.Close()
	return nil
}

func (e *Server) onFile(act func(f cloud.File, depth int) (object, error)) unaryHandler {
	return func(x *exchange, sb *sandbox) (object, *rpcError) {
		var req struct {
			Path  string `json:"path"`
			Depth int    `json:"depth"`
		}
		if failure := unmarshal(x.Body, &req); failure != nil {
			return nil, failure
		}
		f := sb.File(req.Path)
		reply, err := object(nil), fs.ErrNotExist
		if e.Options.Exec == nil {
			reply, err = act(f, max(req.Depth, 1))
		}
		switch {
		case errors.Is(err, fs.ErrNotExist):
			return nil, rpcErrorf("not_found", "file not found: lstat %s: no such file or directory", f.Guest)
		case errors.Is(err, fs.ErrExist):
			return nil, rpcErrorf("already_exists", "directory already exists: %s", f.Guest)
		case err != nil:
			return nil, rpcErrorf("internal", "%v", err)
		}
		return reply, nil
	}
}

func entryOf(f cloud.File) (object, error) {
	info, err := os.Lstat(f.Host)
	if err != nil {
		return nil, err
	}
	entry := object{
		"name": path.Base(f.Guest), "path": f.Guest, "type": "FILE_TYPE_FILE", "mode": info.Mode().Perm(),
		"permissions": info.Mode().String(), "owner": "user", "group": "user", "modifiedTime": cloud.Stamp(info.ModTime()),
	}
	if info.IsDir() {
		entry["type"] = "FILE_TYPE_DIRECTORY"
	}
	if info.Size() > 0 {
		entry["size"] = strconv.FormatInt(info.Size(), 10)
	}
	return entry, nil
}

func statFile(f cloud.File, _ int) (object, error) {
	entry, err := entryOf(f)
	return object{"entry": entry}, err
}

func listDir(f cloud.File, depth int) (object, error) {
	entries, err := entriesOf(f, depth)
	if len(entries) == 0 {
		return object{}, err
	}
	return object{"entries": entries}, err
}

func entriesOf(dir cloud.File, depth int) ([]object, error) {
	children, err := os.ReadDir(dir.Host)
	var entries []object
	for _, child := range children {
		f := cloud.File{Guest: path.Join(dir.Guest, child.Name()), Host: filepath.Join(dir.Host, child.Name())}
		if entry, err := entryOf(f); err == nil {
			entries = append(entries, entry)
		}
		if child.IsDir() && depth > 1 {
			deeper, _ := entriesOf(f, depth-1)
			entries = append(entries, deeper...)
		}
	}
	return entries, err
}

func makeDir(f cloud.File, _ int) (object, error) {
	if _, err := os.Lstat(f.Host); err == nil {
		return nil, fs.ErrExist
	}
	if err := os.MkdirAll(f.Host, 0o755); err != nil {
		return nil, err
	}
	return statFile(f, 0)
}

func removeFile(f cloud.File, _ int) (object, error) { return object{}, os.RemoveAll(f.Host) }
