package standin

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

	"github.com/sandmeter/sandmeter/internal/stack/standin/machine"
)

func checkUsername(x *exchange) *refusal {
	if name := cmp.Or(x.query("username"), "user"); !knownAccount(name) {
		return refuse(http.StatusUnauthorized, "", fmt.Sprintf("error looking up user '%s': user: unknown user %[1]s", name))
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
		return []upload{{x.query("path"), x.Body}}, nil
	case "multipart/form-data":
	default:
		return nil, fmt.Errorf("unsupported content type: %s, expected multipart/form-data or application/octet-stream", mediaType(x))
	}
	parts, err := x.r.MultipartReader()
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
			uploads = append(uploads, upload{cmp.Or(x.query("path"), params["filename"]), content})
		}
	}
}

func (e *E2B) upload(x *exchange, sb *sandbox) *refusal {
	if no := checkUsername(x); no != nil {
		return no
	}
	uploads, err := readUploads(x)
	if err != nil {
		return refuse(http.StatusBadRequest, "", err.Error())
	}
	rows := []object{}
	for _, u := range uploads {
		name := machine.GuestPath(u.name)
		if e.options.Exec == nil && e.hasDir(sb, name) {
			return refuse(http.StatusBadRequest, "", "path is a directory: "+name)
		}
		if err := e.writeFile(sb, name, u.content, true, false); err != nil {
			return refuse(http.StatusInternalServerError, "", err.Error())
		}
		rows = append(rows, object{"name": path.Base(name), "path": name, "type": "file"})
	}
	x.w.Header().Set("Content-Type", "text/plain; charset=utf-8")
	_, _ = x.w.Write(encode(rows))
	return nil
}

func (e *E2B) download(x *exchange, sb *sandbox) *refusal {
	if no := checkUsername(x); no != nil {
		return no
	}
	name := machine.GuestPath(x.query("path"))
	missing := refuse(http.StatusNotFound, "", fmt.Sprintf("path '%s' does not exist", name))
	if e.options.Exec != nil {
		return missing
	}
	info, err := os.Stat(sb.machine.HostPath(name))
	if err != nil {
		return missing
	}
	if !info.Mode().IsRegular() {
		return refuse(http.StatusBadRequest, "", fmt.Sprintf("path '%s' is a directory", name))
	}
	f, err := os.Open(sb.machine.HostPath(name))
	if err != nil {
		return refuse(http.StatusInternalServerError, "", err.Error())
	}
	defer func() { _ = f.Close() }()
	x.w.Header().Set("Content-Disposition", mime.FormatMediaType("inline", map[string]string{"filename": path.Base(name)}))
	if x.r.Header.Get("Range") != "" || !strings.Contains(x.r.Header.Get("Accept-Encoding"), "gzip") {
		http.ServeContent(x.w, x.r, name, info.ModTime(), f)
		return nil
	}
	x.w.Header().Set("Content-Encoding", "gzip")
	x.w.Header().Set("Content-Type", cmp.Or(mime.TypeByExtension(path.Ext(name)), "application/octet-stream"))
	zipped := gzip.NewWriter(x.w)
	_, _ = io.Copy(zipped, f)
	_ = zipped.Close()
	return nil
}

func (e *E2B) onFile(act func(f file, depth int) (object, error)) unaryHandler {
	return func(x *exchange, sb *sandbox) (object, *rpcError) {
		var req struct {
			Path  string `json:"path"`
			Depth int    `json:"depth"`
		}
		if failure := unmarshal(x.Body, &req); failure != nil {
			return nil, failure
		}
		f := sb.file(req.Path)
		reply, err := object(nil), fs.ErrNotExist
		if e.options.Exec == nil {
			reply, err = act(f, max(req.Depth, 1))
		}
		switch {
		case errors.Is(err, fs.ErrNotExist):
			return nil, rpcErrorf("not_found", "file not found: lstat %s: no such file or directory", f.guest)
		case errors.Is(err, fs.ErrExist):
			return nil, rpcErrorf("already_exists", "directory already exists: %s", f.guest)
		case err != nil:
			return nil, rpcErrorf("internal", "%v", err)
		}
		return reply, nil
	}
}

func entryOf(f file) (object, error) {
	info, err := os.Lstat(f.host)
	if err != nil {
		return nil, err
	}
	entry := object{
		"name": path.Base(f.guest), "path": f.guest, "type": "FILE_TYPE_FILE", "mode": info.Mode().Perm(),
		"permissions": info.Mode().String(), "owner": "user", "group": "user", "modifiedTime": stamp(info.ModTime()),
	}
	if info.IsDir() {
		entry["type"] = "FILE_TYPE_DIRECTORY"
	}
	if info.Size() > 0 {
		entry["size"] = strconv.FormatInt(info.Size(), 10)
	}
	return entry, nil
}

func statFile(f file, _ int) (object, error) {
	entry, err := entryOf(f)
	return object{"entry": entry}, err
}

func listDir(f file, depth int) (object, error) {
	entries, err := entriesOf(f, depth)
	if len(entries) == 0 {
		return object{}, err
	}
	return object{"entries": entries}, err
}

func entriesOf(dir file, depth int) ([]object, error) {
	children, err := os.ReadDir(dir.host)
	var entries []object
	for _, child := range children {
		f := file{guest: path.Join(dir.guest, child.Name()), host: filepath.Join(dir.host, child.Name())}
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

func makeDir(f file, _ int) (object, error) {
	if _, err := os.Lstat(f.host); err == nil {
		return nil, fs.ErrExist
	}
	if err := os.MkdirAll(f.host, 0o755); err != nil {
		return nil, err
	}
	return statFile(f, 0)
}

func removeFile(f file, _ int) (object, error) { return object{}, os.RemoveAll(f.host) }
