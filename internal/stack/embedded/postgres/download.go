package postgres

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"os"
	"path/filepath"

	embedded "github.com/fergusstrange/embedded-postgres"
)

// Data written by a downloaded server needs this version for ever.
const (
	downloadVersion = embedded.V17
	downloadMajor   = "17"
)

// downloadDir is where a downloaded Postgres is kept. Root's own cache would be
// closed to the user that has to run it.
func downloadDir() string {
	cache, err := os.UserCacheDir()
	if err != nil || os.Geteuid() == 0 {
		cache = "/var/cache"
	}
	return filepath.Join(cache, "sandmeter", "postgres-"+downloadMajor)
}

// download unpacks Postgres into dir unless it is there, and returns its bin
// folder. An empty repository is the library's default.
func download(ctx context.Context, dir, repository string) (string, error) {
	bin := filepath.Join(dir, "bin")
	if _, err := os.Stat(filepath.Join(bin, "postgres")); err == nil {
		return bin, nil
	}
	// The library cannot be cancelled. If we give up, the fetch ends by itself or with the process.
	done := make(chan error, 1)
	go func() { done <- fetch(dir, repository) }()
	select {
	case <-ctx.Done():
		return "", ctx.Err()
	case err := <-done:
		if err != nil {
			return "", fmt.Errorf("download Postgres %s: %w", downloadMajor, err)
		}
		return bin, nil
	}
}

func fetch(dir, repository string) error {
	if err := os.MkdirAll(filepath.Dir(dir), 0o755); err != nil {
		return err
	}
	scratch, err := os.MkdirTemp(filepath.Dir(dir), "download-")
	if err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(scratch) }()
	unpacked := filepath.Join(scratch, "binaries")
	// The library only downloads on the way to starting a server, which it would leave
	// behind if we were killed. An encoding that initdb refuses stops it after unpacking.
	cfg := embedded.DefaultConfig().Version(downloadVersion).Port(0).Encoding("none").Logger(io.Discard).
		CachePath(scratch).RuntimePath(filepath.Join(scratch, "runtime")).BinariesPath(unpacked)
	if repository != "" {
		cfg = cfg.BinaryRepositoryURL(repository)
	}
	stopped := embedded.NewDatabase(cfg).Start()
	if _, err := os.Stat(filepath.Join(unpacked, "bin", "postgres")); err != nil {
		return cmp.Or(stopped, err)
	}
	if err := os.Rename(unpacked, dir); err != nil && !os.IsExist(err) {
		return err
	}
	return nil
}
