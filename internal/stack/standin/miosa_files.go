package standin

import (
	"cmp"
	"encoding/base64"
	"errors"
	"io"
	"io/fs"
	"net/http"
	"os"
	"path"
	"slices"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/sandmeter/sandmeter/internal/stack/standin/machine"
)

var miosaRoots = []string{"/home", "/workspace", "/tmp", "/var/log", "/var/lib", "/opt", "/usr/local"}

// checkPath keeps to MIOSA's roots. Of a sandbox's own folders, its home and its
// TMPDIR stand for two of them, and its spool for /var/tmp, which is none.
func (m *MIOSA) checkPath(sb *sandbox, name string) *refusal {
	under := func(root string) bool { return strings.HasPrefix(machine.GuestPath(name)+"/", root+"/") }
	roots := miosaRoots
	if under(m.dir) {
		roots = []string{sb.machine.Home(), sb.machine.Temp()}
	}
	if name == "" || strings.HasPrefix(name, "~") || strings.Contains(name, "\x00") ||
		slices.Contains(strings.Split(name, "/"), "..") || !slices.ContainsFunc(roots, under) {
		return refuse(http.StatusBadRequest, "INVALID_PATH", "invalid path")
	}
	return nil
}

func (m *MIOSA) fileError(err error) *refusal {
	switch {
	case err == nil:
		return nil
	case !errors.Is(err, fs.ErrNotExist):
		return refuse(http.StatusBadRequest, "FILE_ERROR", err.Error())
	case m.switches.get().MissingFileAsNotFound:
		return refuse(http.StatusNotFound, "NOT_FOUND", "not found")
	}
	return refuse(http.StatusNotFound, "FILE_NOT_FOUND", "file not found")
}

type miosaWrite struct {
	Path    string `json:"path"`
	Content string `json:"content"`
	Base64  []byte `json:"content_base64"`
	Append  bool   `json:"append"`
}

// read gives the content. On the oldest route a plain content is base64; on the others it is text.
func (req *miosaWrite) read(x *exchange, oldest bool) ([]byte, *refusal) {
	if file, _, err := x.r.FormFile("file"); err == nil {
		defer func() { _ = file.Close() }()
		req.Path = x.r.FormValue("path")
		content, _ := io.ReadAll(file)
		return content, nil
	}
	if no := x.decode(req); no != nil || req.Base64 != nil && !oldest {
		return req.Base64, no
	}
	if !oldest {
		return []byte(req.Content), nil
	}
	content, err := base64.StdEncoding.DecodeString(req.Content)
	if err != nil {
		return nil, refuse(http.StatusBadRequest, "", "content must be base64")
	}
	return content, nil
}

func (m *MIOSA) write(x *exchange, sb *sandbox) *refusal {
	var req miosaWrite
	switches, oldest := m.switches.get(), strings.HasSuffix(x.r.URL.Path, "/files")
	content, no := req.read(x, oldest)
	if no = cmp.Or(no, m.checkPath(sb, req.Path)); no != nil {
		return no
	}
	if len(content) > cmp.Or(switches.MaxUpload, 10_000_000) {
		return refuse(http.StatusRequestEntityTooLarge, "FILE_TOO_LARGE", "file is too large")
	}
	if err := m.writeFile(sb, req.Path, content, !switches.NoParents, req.Append); err != nil {
		return m.fileError(err)
	}
	name := machine.GuestPath(req.Path)
	if oldest {
		return m.wrapped(x, object{"sandbox_id": sb.ID, "path": name, "size": len(content)})
	}
	return m.bare(x, http.StatusOK, object{"success": true, "file": object{"filename": path.Base(name), "path": name, "size_bytes": len(content)}})
}

// file is a path under its two names.
type file struct{ guest, host string }

// onFile serves a call about the path in the route, the query or the body.
func (m *MIOSA) onFile(handle func(*exchange, file) error) handler {
	return m.inside(func(x *exchange, sb *sandbox) *refusal {
		req := struct {
			Path string `json:"path"`
		}{x.query("path")}
		if rest := x.r.PathValue("path"); rest != "" {
			req.Path = "/" + rest
		}
		if no := x.decode(&req); no != nil {
			return no
		}
		if no := m.checkPath(sb, req.Path); no != nil {
			return no
		}
		if m.options.Exec != nil {
			return m.fileError(fs.ErrNotExist)
		}
		return m.fileError(handle(x, sb.file(req.Path)))
	})
}

func (m *MIOSA) download(x *exchange, f file) error {
	content, err := os.Open(f.host)
	if err != nil {
		return err
	}
	defer func() { _ = content.Close() }()
	x.w.Header().Set("Content-Type", "application/octet-stream")
	http.ServeContent(x.w, x.r, "", time.Time{}, content)
	return nil
}

func (m *MIOSA) read(x *exchange, f file) error {
	content, err := os.ReadFile(f.host)
	if err != nil {
		return err
	}
	body := object{"path": f.guest, "content_base64": content, "encoding": "base64"}
	if utf8.Valid(content) {
		body = object{"path": f.guest, "content": string(content)}
	}
	m.bare(x, http.StatusOK, body)
	return nil
}

func (m *MIOSA) listDir(x *exchange, f file) error {
	entries, err := os.ReadDir(f.host)
	if err != nil {
		return err
	}
	files := []object{}
	for _, entry := range entries {
		if info, err := entry.Info(); err == nil {
			kind := "file"
			if info.IsDir() {
				kind = "directory"
			}
			files = append(files, object{"name": info.Name(), "type": kind, "size_bytes": info.Size(), "modified_at": stamp(info.ModTime())})
		}
	}
	m.bare(x, http.StatusOK, object{"path": f.guest, "files": files})
	return nil
}

func (m *MIOSA) stat(x *exchange, f file) error {
	info, err := os.Stat(f.host)
	if err == nil {
		m.wrapped(x, object{"is_dir": info.IsDir(), "size": info.Size(), "mode": info.Mode().Perm(), "modified_at": stamp(info.ModTime())})
	}
	return err
}

func (m *MIOSA) mkdir(x *exchange, f file) error { return m.done(x, os.MkdirAll(f.host, 0o755)) }

func (m *MIOSA) removeFile(x *exchange, f file) error {
	if _, err := os.Lstat(f.host); err != nil {
		return err
	}
	return m.done(x, os.RemoveAll(f.host))
}

func (m *MIOSA) done(x *exchange, err error) error {
	if err == nil {
		m.bare(x, http.StatusOK, object{"success": true})
	}
	return err
}
