package bench_test

import (
	"bytes"
	"fmt"
	"io"
	"io/fs"
	"math/rand/v2"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/sandmeter/sandmeter/internal/consumer/workspace/objects"
	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/providers/e2b"
	"github.com/sandmeter/sandmeter/internal/providers/miosa"
	"github.com/sandmeter/sandmeter/internal/test/testenv/rig"
)

// tree is a folder of files cut from Go's own sources, so that they compress as code does.
type tree struct {
	dir   string
	files int
	bytes int64
}

func newTree(b *testing.B, files, meanSize int) tree {
	t, text, random := tree{dir: filepath.Join(b.TempDir(), "tree"), files: files}, goSources(b), rand.New(rand.NewPCG(1, 2))
	for i := range files {
		size := 1 + int(random.ExpFloat64()*float64(meanSize))
		path := filepath.Join(t.dir, t.name(i))
		if i%filesPerFolder == 0 {
			must(b, os.MkdirAll(filepath.Dir(path), 0o755))
		}
		must(b, os.WriteFile(path, text[random.IntN(len(text)-size):][:size], 0o644))
		t.bytes += int64(size)
	}
	return t
}

const filesPerFolder = 20

func (tree) name(i int) string {
	return fmt.Sprintf("module-%d/package-%d/file-%d.go", i/1000, i/filesPerFolder, i)
}

func (t tree) String() string { return fmt.Sprintf("%d files, %d MB", t.files, t.bytes/1e6) }

// checkAndRemove requires a copy of the tree in a home, with as many files and bytes.
// A stand-in that had to remove it would take longer than a terminate waits.
func (t tree) checkAndRemove(b *testing.B, home string) {
	var found tree
	must(b, filepath.WalkDir(filepath.Join(home, "tree"), func(_ string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		info, err := entry.Info()
		if err == nil {
			found.files, found.bytes = found.files+1, found.bytes+info.Size()
		}
		return err
	}))
	if found.files != t.files || found.bytes != t.bytes {
		b.Fatalf("the sandbox has %d files of %d bytes, want %d of %d", found.files, found.bytes, t.files, t.bytes)
	}
	must(b, os.RemoveAll(filepath.Join(home, "tree")))
}

func goSources(b *testing.B) (text []byte) {
	root, err := exec.CommandContext(b.Context(), "go", "env", "GOROOT").Output()
	must(b, err)
	must(b, filepath.WalkDir(strings.TrimSpace(string(root))+"/src/", func(path string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() || filepath.Ext(path) != ".go" {
			return err
		}
		content, err := os.ReadFile(path)
		// Larger ones are generated tables.
		if len(content) < 100_000 {
			text = append(text, content...)
		}
		return err
	}))
	return text
}

// plainTar copies a home as one archive, with no listing, manifest or check of what arrives. It uses the
// providers' routes for raw files and the workspace store, as a checkpoint does.
type plainTar struct {
	site   *fileSite
	miosa  *miosa.Client
	e2b    *e2b.Client
	store  objects.Store
	object string
}

func newPlainTar(s *fileSite) *plainTar {
	env := map[string]string{}
	for _, setting := range s.Env() {
		name, value, _ := strings.Cut(setting, "=")
		env[name] = value
	}
	client := &http.Client{Transport: &http.Transport{}}
	s.b.Cleanup(client.CloseIdleConnections)
	from, err := miosa.New(miosa.Config{APIKey: env["MIOSA_API_KEY"], BaseURL: env["MIOSA_BASE_URL"]}, client)
	must(s.b, err)
	to, err := e2b.New(e2b.Config{APIKey: env["E2B_API_KEY"], APIURL: env["E2B_API_URL"], SandboxURL: env["E2B_SANDBOX_URL"]}, client)
	must(s.b, err)
	return &plainTar{site: s, miosa: from, e2b: to, store: objects.NewNATS(s.JS, 4<<30, 1)}
}

func (p *plainTar) save(o *owner) {
	b := p.site.b
	var size int64
	var path string
	packed := p.site.ok(o.Exec(`set -o pipefail; tar -c -b 128 . | zstd -1 -q >"$TMPDIR/home.tar.zst" && stat -c '%s %n' "$TMPDIR/home.tar.zst"`))
	_, err := fmt.Sscan(packed.Exec.Stdout, &size, &path)
	must(b, err)
	archive, err := p.miosa.ReadFile(b.Context(), o.box.ID, path)
	must(b, err)
	defer archive.Close()
	p.object = fmt.Sprintf("plain/%x", rand.Uint64())
	must(b, p.store.Put(b.Context(), p.object, archive, size))
}

// restore gives a new user's first sandbox the archive. Two parts are sent at a time.
func (p *plainTar) restore(session rig.Session) *events.Sandbox {
	const partSize = 8 << 20
	b, box := p.site.b, p.site.ok(session.Acquire(events.E2B)).Sandbox
	archive, err := p.store.Get(b.Context(), p.object)
	must(b, err)
	defer archive.Close()
	var uploads errgroup.Group
	uploads.SetLimit(2)
	for n, size := 0, partSize; size == partSize; n++ {
		part := bytes.NewBuffer(make([]byte, 0, partSize+bytes.MinRead))
		_, err := part.ReadFrom(io.LimitReader(archive, partSize))
		must(b, err)
		size = part.Len()
		uploads.Go(func() error {
			return p.e2b.WriteFile(b.Context(), box.ID, fmt.Sprintf("part-%06d", n), part, int64(part.Len()))
		})
	}
	must(b, uploads.Wait())
	p.site.ok(session.Exec("set -o pipefail; cat part-* | zstd -d -q | tar -x -b 128 && rm part-*"))
	return box
}
