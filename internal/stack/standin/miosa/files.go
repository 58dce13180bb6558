package miosa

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

	"github.com/sandmeter/sandmeter/internal/stack/standin/cloud"
	"github.com/sandmeter/sandmeter/internal/stack/standin/machine"
)

var miosaRoots = []string{"/home", "/workspace", "/tmp", "/var/log", "/var/lib", "/opt", "/usr/local"}

// checkPath keeps to MIOSA's roots. Of a sandbox's own folders, its home and its
// TMPDIR stand for two of them, and its spool for /var/tmp, which is none.
func (m *Server) checkPath(sb *sandbox, name string) *refusal {
	under := func(root string) bool { return strings.HasPrefix(machine.GuestPath(name)+"/", root+"/") }
	roots := miosaRoots
	if under(m.Dir) {
		roots = []string{sb.Machine.Home(), sb.Machine.Temp()}
	}
	if name == "" || strings.HasPrefix(name, "~") || strings.Contains(name, "\x00") ||
		slices.Contains(strings.Split(name, "/"), "..") || !slices.ContainsFunc(roots, under) {
		return cloud.Refuse(http.StatusBadRequest, "INVALID_PATH", "invalid path")
	}
	return nil
}

func (m *Server) fileError(err error) *refusal {
	switch {
	case err == nil:
		return nil
	case !errors.Is(err, fs.ErrNotExist):
		return cloud.Refuse(http.StatusBadRequest, "FILE_ERROR", err.Error())
	case m.switches.Get().MissingFileAsNotFound:
		return cloud.Refuse(http.StatusNotFound, "NOT_FOUND", "not found")
	}
	return cloud.Refuse(http.StatusNotFound, "FILE_NOT_FOUND", "file not found")
}

type miosaWrite struct {
	Path    string `json:"path"`
	Content string `json:"content"`
	Base64  []byte `json:"content_base64"`
	Append  bool   `json:"append"`
}

// read gives the content. On the oldest route a plain content is base64; on the others it is text.
func (req *miosaWrite) read(x *exchange, oldest bool) ([]byte, *refusal) {
	if file, _, err := x.R.FormFile("file"); err == nil {
		defer func() { _ = file.Close() }()
		req.Path = x.R.FormValue("path")
		content, _ := io.ReadAll(file)
		return content, nil
	}
	if no := x.Decode(req); no != nil || req.Base64 != nil && !oldest {
		return req.Base64, no
	}
	if !oldest {
		return []byte(req.Content), nil
	}
	content, err := base64.StdEncoding.DecodeString(req.Content)
	if err != nil {
		return nil, cloud.Refuse(http.StatusBadRequest, "", "content must be base64")
	}
	return content, nil
}

func (m *Server) write(x *exchange, sb *sandbox) *refusal {
	var req miosaWrite
	switches, oldest := m.switches.Get(), strings.HasSuffix(x.R.URL.Path, "/files")
	content, no := req.read(x, oldest)
	if no = cmp.Or(no, m.checkPath(sb, req.Path)); no != nil {
		return no
	}
	if len(content) > cmp.Or(switches.MaxUpload, 10_000_000) {
		return cloud.Refuse(http.StatusRequestEntityTooLarge, "FILE_TOO_LARGE", "file is too large")
	}
	if err := m.WriteFile(sb, req.Path, content, !switches.NoParents, req.Append); err != nil {
		return m.fileError(err)
	}
	name := machine.GuestPath(req.Path)
	if oldest {
		return m.wrapped(x, object{"sandbox_id": sb.ID, "path": name, "size": len(content)})
	}
	return m.bare(x, http.StatusOK, object{"success": true, "file": object{"filename": path.Base(name), "path": name, "size_bytes": len(content)}})
}

// onFile serves a call about the path in the route, the query or the body.
func (m *Server) onFile(handle func(*exchange, cloud.File) error) cloud.Handler {
	return m.inside(func(x *exchange, sb *sandbox) *refusal {
		req := struct {
			Path string `json:"path"`
		}{x.Query("path")}
		if rest := x.R.PathValue("path"); rest != "" {
			req.Path = "/" + rest
		}
		if no := x.Decode(&req); no != nil {
			return no
		}
		if no := m.checkPath(sb, req.Path); no != nil {
			return no
		}
		if m.Options.Exec != nil {
			return m.fileError(fs.ErrNotExist)
		}
		return m.fileError(handle(x, sb.File(req.Path)))
	})
}

func (m *Server) download(x *exchange, f cloud.File) error {
	content, err := os.Open(f.Host)
	if err != nil {
		return err
	}
	defer func() { _ = content.Close() }()
	x.W.Header().Set("Content-Type", "application/octet-stream")
	http.ServeContent(x.W, x.R, "", time.Time{}, content)
	return nil
}

func (m *Server) read(x *exchange, f cloud.File) error {
	content, err := os.ReadFile(f.Host)
	if err != nil {
		return err
	}
	body := object{"path": f.Guest, "content_base64": content, "encoding": "base64"}
	if utf8.Valid(content) {
		body = object{"path": f.Guest, "content": string(content)}
	}
	m.bare(x, http.StatusOK, body)
	return nil
}

func (m *Server) listDir(x *exchange, f cloud.File) error {
	entries, err := os.ReadDir(f.Host)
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
			files = append(files, object{"name": info.Name(), "type": kind, "size_bytes": info.Size(), "modified_at": cloud.Stamp(info.ModTime())})
		}
	}
	m.bare(x, http.StatusOK, object{"path": f.Guest, "files": files})
	return nil
}

func (m *Server) stat(x *exchange, f cloud.File) error {
	info, err := os.Stat(f.Host)
	if err == nil {
		m.wrapped(x, object{"is_dir": info.IsDir(), "size": info.Size(), "mode": info.Mode().Perm(), "modified_at": cloud.Stamp(info.ModTime())})
	}
	return err
}

func (m *Server) mkdir(x *exchange, f cloud.File) error { return m.done(x, os.MkdirAll(f.Host, 0o755)) }

func (m *Server) removeFile(x *exchange, f cloud.File) error {
	if _, err := os.Lstat(f.Host); err != nil {
		return err
	}
	return m.done(x, os.RemoveAll(f.Host))
}

func (m *Server) done(x *exchange, err error) error {
	if err == nil {
		m.bare(x, http.StatusOK, object{"success": true})
	}
	return err
}
