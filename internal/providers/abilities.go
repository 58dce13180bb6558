package providers

import (
	"context"
	"io"

	"github.com/sandmeter/sandmeter/internal/events"
)

// These abilities are optional. A caller finds one by a type assertion on its [Provider].

// Restarter can reboot a running sandbox on its own disk, under the same ID.
type Restarter interface {
	// Restart ends every process, and returns once the reboot has begun; WaitReady tells when it is done.
	Restart(ctx context.Context, id string) error
}

// FileStreamer moves a file's bytes as they are, without encoding them or holding them in memory.
//
// A path is relative to the ordinary user's home, or else absolute and under
// the sandbox's $TMPDIR or /tmp: some providers refuse other roots. Both calls
// may be repeated, and may wake a paused sandbox, as Exec may.
type FileStreamer interface {
	// WriteFile replaces a file, in a folder that exists, with the size bytes
	// that content gives. After a failure the file may hold a part of them.
	WriteFile(ctx context.Context, id, path string, content io.Reader, size int64) error
	// MaxWrite is the largest size that WriteFile takes.
	MaxWrite() int64
	// ReadFile opens a file of any size, or gives ErrNoFile. The stream lives as long as ctx.
	ReadFile(ctx context.Context, id, path string) (io.ReadCloser, error)
}

// PortOpener can give an address at which a sandbox's own servers are reached.
type PortOpener interface {
	// OpenPort works whether or not anything listens yet, and may be repeated. ErrInvalid refuses
	// this port. Nothing in the answer lets its holder run a command or reach another sandbox.
	OpenPort(ctx context.Context, id string, port int) (events.PortResult, error)
}

// Reviewer can hold its settings against what the provider says, for `sandmeter doctor`.
type Reviewer interface {
	// Review changes nothing, and gives each disagreement in words. sampleID is any sandbox of the account, or "".
	Review(ctx context.Context, sampleID string) []string
}
