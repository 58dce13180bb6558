package postgres

import (
	"archive/zip"
	"bytes"
	"crypto/sha256"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

// The archive holds two scripts, bin/initdb and bin/postgres, that only exit 1.
// So this covers fetching and unpacking, and not the published binaries.
func TestDownloadIsAnnouncedVerifiedAndUnpackedOnce(t *testing.T) {
	stubs, err := os.ReadFile("testdata/stubs.txz")
	if err != nil {
		t.Fatal(err)
	}
	var jar bytes.Buffer
	files := zip.NewWriter(&jar)
	entry, _ := files.Create("postgres.txz")
	_, _ = entry.Write(stubs)
	_ = files.Close()
	mirror := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch {
		case strings.HasPrefix(r.URL.Path, "/whole/io/zonky/test/postgres/embedded-postgres-binaries-"):
			_, _ = w.Write(jar.Bytes())
		case strings.HasPrefix(r.URL.Path, "/altered/"):
			_, _ = w.Write(append(jar.Bytes(), 0))
		default:
			http.NotFound(w, r)
		}
	}))
	defer mirror.Close()

	cache := t.TempDir()
	for _, step := range []struct{ path, announces, fails string }{
		{path: "/empty", fails: "404 Not Found"},
		{path: "/altered", announces: "Downloading Postgres 17.5.0 (1 MB) from 127.0.0.1", fails: "has the SHA-256"},
		{path: "/whole/", announces: "Downloading Postgres 17.5.0 (1 MB) from 127.0.0.1"},
		{path: "/empty"},
	} {
		t.Setenv(MirrorVariable, strings.Replace(mirror.URL, "//", "//ada:s3cret@", 1)+step.path)
		var said strings.Builder
		d := newDownload()
		d.dir, d.progress, d.sha256 = filepath.Join(cache, "postgres"), &said, fmt.Sprintf("%x", sha256.Sum256(jar.Bytes()))
		bin, err := d.ensure(t.Context())
		if err == nil {
			_, err = os.Stat(filepath.Join(bin, "initdb"))
		}
		left, _ := os.ReadDir(cache)
		switch {
		case step.fails == "" && (err != nil || len(left) != 1),
			step.fails != "" && (!strings.Contains(fmt.Sprint(err), step.fails) || len(left) != 0):
			t.Fatalf("from %s: got %v, and the cache holds %v", step.path, err, left)
		case !strings.Contains(said.String(), step.announces), step.announces == "" && said.Len() > 0:
			t.Errorf("from %s: it said %q, want %q", step.path, said.String(), step.announces)
		case strings.Contains(said.String()+fmt.Sprint(err), "s3cret"):
			t.Errorf("from %s: the mirror's password was shown: %s %v", step.path, said.String(), err)
		}
	}
}

func TestThereIsARepositoryAndAChecksumWithoutAnySetting(t *testing.T) {
	t.Setenv(MirrorVariable, "")
	if d := newDownload(); !strings.HasPrefix(d.repository, "https://") || len(d.sha256) != 2*sha256.Size {
		t.Errorf("the repository is %q and the checksum %q", d.repository, d.sha256)
	}
}

func TestEachSystemIsToldItsOwnInstallCommand(t *testing.T) {
	for manager, want := range map[string]string{"dnf": "sudo dnf install postgresql-server", "apk": "sudo apk add postgresql", "other": "sudo apt install postgresql"} {
		dir := t.TempDir()
		if err := os.WriteFile(filepath.Join(dir, manager), nil, 0o755); err != nil {
			t.Fatal(err)
		}
		t.Setenv("PATH", dir)
		if got := installCommand(); got != want {
			t.Errorf("with %s: got %q, want %q", manager, got, want)
		}
	}
}
