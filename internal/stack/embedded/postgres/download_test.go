package postgres

import (
	"archive/zip"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

// The archive holds two scripts, bin/initdb and bin/postgres, that only exit 1.
// So this covers fetching and unpacking, and not the published binaries.
func TestDownloadUnpacksOnceAndLeavesNothingElse(t *testing.T) {
	t.Parallel()
	stubs, err := os.ReadFile("testdata/stubs.txz")
	if err != nil {
		t.Fatal(err)
	}
	repository := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if !strings.HasPrefix(r.URL.Path, "/full/") || !strings.HasSuffix(r.URL.Path, ".jar") {
			http.NotFound(w, r)
			return
		}
		jar := zip.NewWriter(w)
		entry, _ := jar.Create("postgres.txz")
		_, _ = entry.Write(stubs)
		_ = jar.Close()
	}))
	defer repository.Close()

	cache := t.TempDir()
	for _, step := range []struct {
		path    string
		folders int
	}{{"/empty", 0}, {"/full", 1}, {"/empty", 1}} {
		bin, err := download(t.Context(), filepath.Join(cache, "postgres"), repository.URL+step.path)
		if err == nil {
			_, err = os.Stat(filepath.Join(bin, "initdb"))
		}
		if left, _ := os.ReadDir(cache); len(left) != step.folders || (err == nil) != (step.folders == 1) {
			t.Fatalf("from %s: got %v, and the cache holds %v", step.path, err, left)
		}
	}
}
