// Package providers is what the rest of Sandmeter knows about a sandbox
// provider: one interface, its errors, and the pacing and retrying of calls.
//
// A client makes each request once and reports what became of it. Whether to
// try again is decided by its caller, through [Retry].
package providers

import (
	"context"
	"io"
	"time"

	"github.com/sandmeter/sandmeter/internal/events"
)

// Provider is one sandbox service. It is safe for concurrent use, and any
// method works on any sandbox ID, whichever process created the sandbox.
// Failures are *[Error], apart from the errors of a caller's own writers.
type Provider interface {
	// Name is the provider's name in subjects, results and the ledger.
	Name() string
	Traits() Traits

	// Create asks for a sandbox and returns as soon as its ID is known; it may
	// still be Starting. Unless the error is [Refused], the sandbox may exist
	// or come to exist, and Find will show it.
	Create(ctx context.Context, spec Spec) (Sandbox, error)
	// Find looks for the sandbox of one Create, in any state but Gone.
	// ErrNotFound means that the provider answered, and has none so far.
	Find(ctx context.Context, mark Mark) (Sandbox, error)
	// Get never wakes a sandbox. One that is destroyed or unknown is no error:
	// its State is Gone.
	Get(ctx context.Context, id string) (Sandbox, error)
	// List gives one page of the account's sandboxes, ours or not, without
	// those that are Gone. The first page's cursor is "".
	List(ctx context.Context, filter Filter, cursor string) (Page, error)

	// Resume wakes a paused sandbox, to run for ttl unless renewed. Finding it
	// already running or resuming is success.
	Resume(ctx context.Context, id string, ttl time.Duration) error
	// WaitReady polls until the sandbox takes commands, and describes it. It
	// fails with ErrNotFound, ErrBroken or ErrNotRunning if it never will.
	WaitReady(ctx context.Context, id string) (Sandbox, error)
	// Renew moves the time at which the provider stops the sandbox to ttl from
	// now. It never wakes a paused one: that is ErrNotRunning or ErrNotFound,
	// and only Get tells for certain which.
	Renew(ctx context.Context, id string, ttl time.Duration) error
	// Pause asks for a pause that keeps the files. Already paused is success;
	// Get tells when it is done.
	Pause(ctx context.Context, id string) error
	// Destroy removes the sandbox and its files, and describes it as Gone.
	// ErrNotFound means that it was gone before.
	Destroy(ctx context.Context, id string) (Sandbox, error)

	// Usage reads the provider's own counters, or gives ErrUnsupported.
	Usage(ctx context.Context, id string) (Usage, error)
	// History gives the runs that ended after since, oldest first, of one
	// sandbox or, with id "", of the whole account. It may lag or miss runs.
	// It gives ErrUnsupported if the provider keeps none.
	History(ctx context.Context, id string, since time.Time) ([]Run, error)

	// Exec runs a command and streams its output until it exits. Ending ctx
	// drops the stream and leaves the command running. Unless the error is
	// [Refused], the command may have started.
	Exec(ctx context.Context, id string, command Command) (exitCode int, err error)
	// Upload replaces a file, making its parents. The path is relative to the
	// home of the sandbox's ordinary user.
	Upload(ctx context.Context, id, path string, content []byte) error
	// OpenTerminal runs a command on a pseudo-terminal. ctx bounds only the opening.
	OpenTerminal(ctx context.Context, id string, spec TerminalSpec) (Terminal, error)
}

// Traits are fixed facts about a provider as it is configured.
type Traits struct {
	// VCPUs and MemoryMB are the size to assume until the provider states one.
	VCPUs, MemoryMB int
	// MaxTTL is the longest ttl that every plan accepts.
	MaxTTL time.Duration
	// ReportsUsage and KeepsHistory say which of Usage and History are supported.
	ReportsUsage, KeepsHistory bool
	// SelectsUser means that the provider itself honours Root. Otherwise a
	// command runs as whichever account the provider likes.
	SelectsUser bool
}

// Mark is what we write on a sandbox, so that it can be recognised without a record.
type Mark struct {
	Deployment string
	UserID     string
	// Token is a lower-case UUID that names one intended create.
	Token string
}

// Spec is a request for a sandbox.
type Spec struct {
	Mark Mark
	// TTL is when the provider pauses the sandbox unless it is renewed.
	TTL time.Duration
}

// State is a sandbox's state at its provider.
type State string

// The states.
const (
	// Starting is booting, resuming, or in a state that we do not know.
	Starting State = "starting"
	Running  State = "running"
	// Paused includes pausing and stopped: no longer billed, with its files kept.
	Paused State = "paused"
	// Broken has failed for good, and is not billed for running.
	Broken State = "broken"
	// Gone includes being destroyed.
	Gone State = "gone"
)

// Sandbox is a provider's description of a sandbox. What it does not say is zero.
// Its times are on the provider's own clock.
type Sandbox struct {
	ID    string
	State State
	// Mark is zero on a sandbox that no Sandmeter made.
	Mark     Mark
	Template string
	VCPUs    int
	MemoryMB int
	// FirstStarted is when the sandbox first ran.
	FirstStarted time.Time
	// RunStarted is when the latest run began, if the provider certainly resets it on resume.
	RunStarted time.Time
	// RunEnded is when the latest run ended. A provider that has lost that run, and gone back
	// to the pause before, gives that pause's time, which may be before RunStarted.
	RunEnded time.Time
	// GoneAt is when the sandbox was destroyed, whether or not it ran until then.
	GoneAt time.Time
	// Deadline is when the provider will stop a running sandbox. Some give TimeLeft until then instead.
	Deadline time.Time
	TimeLeft time.Duration
	// Runtime is the provider's final count of running time, on a sandbox that is Gone.
	Runtime *time.Duration
}

// Filter narrows a list. Callers check each sandbox's Mark themselves.
type Filter struct {
	// Deployment and UserID, set together, ask for one user's sandboxes.
	Deployment, UserID string
	// RunningOnly leaves out what is not Running.
	RunningOnly bool
}

// Page is a part of a list.
type Page struct {
	Sandboxes []Sandbox
	// Next is the cursor of the following page, or "" on the last.
	Next string
}

// Usage is a provider's own counters over a sandbox's life. Either may stall or
// reset. One that the provider did not give is nil, never zero.
type Usage struct {
	Cost    *events.Micros
	Runtime *time.Duration
}

// Run is one finished stretch of running.
type Run struct {
	SandboxID string
	Mark      Mark
	From, To  time.Time
	// Killed means that the run ended with the sandbox's destruction.
	Killed bool
}

// StartFolder is where a client asks that scripts start. Any other folder can be
// removed by a user, after which the provider would start nothing at all.
const StartFolder = "/"

// Command is a bash script to run in a sandbox, with no standard input.
type Command struct {
	// Script is given to bash -c. The kernel limits it, and each Env value, to 128 KiB.
	Script string
	Env    map[string]string
	// Root asks for the root account; see [Traits.SelectsUser].
	Root bool
	// Timeout is how long the provider must let the script run, if it insists
	// on a limit. It may still cut the stream, or kill the script, earlier.
	Timeout time.Duration
	// Stdout and Stderr get output as the provider delivers it: some lose bytes
	// that are not UTF-8, and some strip newlines. Either may be nil.
	Stdout, Stderr io.Writer
}

// TerminalSpec is a bash script to run on a pseudo-terminal.
type TerminalSpec struct {
	Script string
	Root   bool
	Size   events.TerminalSize
}

// Terminal is an open pseudo-terminal.
type Terminal interface {
	// Stream copies output until the script exits. It is called once. An error
	// means that the exit code is not known.
	Stream(ctx context.Context, output io.Writer) (exitCode int, err error)
	Input(ctx context.Context, data []byte) error
	Resize(ctx context.Context, size events.TerminalSize) error
	// Close removes the terminal at the provider and ends Stream. It may be called again.
	Close(ctx context.Context) error
}
