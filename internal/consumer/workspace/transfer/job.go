// Package transfer moves files between one sandbox and its workspace's checkpoint.
//
// A checkpoint is a manifest, and packs that hold the files' contents. The
// sandbox lists and packs what has changed with its own find and tar. The packs
// are stored as they come, and the manifest after them. Nothing counts until the
// [Head] is swapped, so a crash at any point leaves the checkpoint before it whole.
//
// All that comes from a sandbox is its user's to forge. It is bounded and
// checked here, and only ever unpacked inside a sandbox of the same user.
package transfer

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/sandmeter/sandmeter/internal/consumer/workspace/manifest"
	"github.com/sandmeter/sandmeter/internal/consumer/workspace/objects"
	"github.com/sandmeter/sandmeter/internal/guest"
)

// MaxFiles is the most files and links that a checkpoint holds. It may hold as many folders.
const MaxFiles = 250_000

var (
	// ErrTooLarge means that the workspace is past a limit, and was not checkpointed.
	ErrTooLarge = errors.New("the workspace is too large")
	// ErrNoAnswer means that the sandbox or its provider failed.
	ErrNoAnswer = errors.New("the sandbox did not answer")
	// ErrHalfRestored means that home may hold a part of a restore, so that no command may run there until another has finished it.
	ErrHalfRestored = errors.New("a restore has not finished")
)

// Head names the latest checkpoint. The zero value is none.
type Head struct {
	Rev uint32
	// Base is the object of a whole manifest, and Delta that of the difference from it, if there is any.
	Base, Delta string
	Files       int
	Bytes       int64
}

// Stored says that an attempt's listing is in the checkpoint, and what the sandbox has seen with it.
type Stored struct{ Attempt, Seen string }

// Record is where the head is kept.
type Record interface {
	Head(ctx context.Context) (Head, error)
	// Swap replaces the head if it is still old. In the same step it keeps stored, unless that is zero.
	Swap(ctx context.Context, old, next Head, stored Stored) (swapped bool, err error)
	// Proceed is asked before each request to the sandbox, since a request wakes one that has been paused.
	Proceed(ctx context.Context) error
	// Attempts gives the head, and the attempts that may yet swap it, as of one moment.
	Attempts(ctx context.Context) (Head, []string, error)
	// Reserve waits for the memory to work on so many paths and bytes. The job holds it until it ends.
	Reserve(ctx context.Context, paths int, bytes int64) error
}

// Job is one attempt at a checkpoint or a restore. Only one at a time may work on a sandbox.
type Job struct {
	Box    guest.Box
	Store  objects.Store
	Record Record
	// Lineage is the folder of the workspace's objects. It changes when they are erased, which voids every sandbox's base.
	Lineage string
	// Attempt is random letters and digits. It names the job's listing, and begins the names of its objects.
	Attempt string
	// Stored is the last that was kept for this sandbox.
	Stored   Stored
	MaxBytes int64
	// Urgent means that an acquire waits, so the scripts do not yield the processor.
	Urgent bool
	// AskQuiet asks for [Saved.Quiet].
	AskQuiet bool
	// Delivered is the latest checkpoint of which some sandbox has everything, so that its conflicts have been reported.
	Delivered uint32

	// unheard means that an earlier restore never reported.
	unheard bool
	// These come from the scan.
	seen         manifest.Seen
	codec, stage string
	// staged means that the sandbox has files of this job's to remove.
	staged bool

	loaded *checkpoint
	mu     sync.Mutex
	// written has the objects that were begun, and their sizes. Those that a head has come to need are taken out.
	written map[string]int64
	// obsolete has the objects that the job's swaps left unneeded.
	obsolete []string
	littered bool
}

// Birth notes the files of a sandbox that nobody has used, so that they stay behind.
func (j *Job) Birth(ctx context.Context) error {
	_, err := j.run(ctx, birthScript, nil)
	return err
}

// Finish tells the sandbox what was stored and clears its staging folder. If that fails, the next job does it.
func (j *Job) Finish(ctx context.Context) {
	if j.staged {
		ctx, cancel := context.WithTimeout(ctx, 10*time.Second)
		defer cancel()
		_, _ = j.run(ctx, finishScript, nil)
		j.staged = false
	}
}

// Seen is what the sandbox has of the checkpoint, as of the job's last step.
func (j *Job) Seen() manifest.Seen { return j.seen }
