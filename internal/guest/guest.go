// Package guest runs commands, terminals and file operations inside a sandbox,
// in the same way on every provider. It sends small bash programs through
// [providers.Provider.Exec] and reads their frames.
//
// One attempt at a command runs at most once. It is claimed in the sandbox's
// spool, runs under a supervisor that outlives any stream, and can be followed
// again from any offset. An error is of one of four kinds:
//
//   - [ErrNotStarted]: the attempt has not run, and never will.
//   - [ErrLost]: its outcome can never be known.
//   - *[events.Error]: the user's mistake; nothing ran.
//   - Any other: nothing is known yet, so ask again.
//
// The spool is the user's to tamper with, so nothing read from it is trusted
// further than that user's own result. docs/guest.md describes its format.
package guest

import (
	"errors"
	"time"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/providers"
)

var (
	// ErrNotStarted means that an attempt has not run and now never will, or
	// that a failed provider certainly changed nothing.
	ErrNotStarted = errors.New("not started")
	// ErrLost means that a command's outcome can never be known.
	ErrLost = errors.New("outcome lost")
	// ErrUnfit means that a sandbox answered, and cannot work as it is: its
	// image lacks a tool, or its home or spool cannot be mended.
	ErrUnfit = errors.New("the sandbox cannot run commands")
	// ErrSilent means that a stream was dropped because nothing came on it.
	ErrSilent = errors.New("the sandbox went silent")
)

// DefaultSilence is the default of [Box.Silence].
const DefaultSilence = 15 * time.Second

// Box is one running sandbox. It holds no state, and is safe for concurrent use.
type Box struct {
	Provider providers.Provider
	ID       string
	// Silence is how long a command's stream may carry no frame before it is
	// dropped. It works down to a second. Operations that send no heartbeats,
	// such as Probe, get at least DefaultSilence.
	Silence time.Duration
}

// Ref names one attempt at a command.
type Ref struct {
	// ID is the command's ID, and names its output folder.
	ID string
	// Attempt is 1 to 100 of [a-z0-9-]. With ID it names the claim.
	Attempt string
	// Epoch is [Facts.Epoch] as it was known before the start. It names the one
	// spool in which the attempt is claimed and looked for. Unless that spool
	// still has this epoch, a missing claim is ErrLost instead of ErrNotStarted.
	Epoch string
	Root  bool
}

// Job is a command or a terminal to start.
type Job struct {
	Ref
	// Session is the tag for [Box.KillSession]: up to 200 of [a-z0-9-].
	Session      string
	Command, Cwd string
	Env          events.Env
	// Stdin is a command's whole standard input.
	Stdin []byte
	// Timeout is enforced in the sandbox. It defaults to events.DefaultExecTimeout.
	Timeout    time.Duration
	Background bool
}

// Offsets count the bytes of each stream that the caller already has.
type Offsets struct{ Stdout, Stderr int64 }

// Sink takes what a command does. Time spent in it does not count as silence.
type Sink interface {
	// Started is called on every attach that finds the command started.
	Started(pid int, dir string)
	// Output gets contiguous parts of at most 256 KiB, valid only during the
	// call. Its error ends the stream, and is returned wrapped.
	Output(stream events.OutputStream, offset int64, data []byte) error
}

// End is how a command ended or, for a background command, that it started.
type End struct {
	Status events.Status
	// ExitCode is zero unless Status is events.StatusExited.
	ExitCode int
	PID      int
	// Dir holds stdout, stderr and, once the command has ended, exit_code.
	Dir      string
	Duration time.Duration
}

func (b Box) silence() time.Duration {
	if b.Silence <= 0 {
		return DefaultSilence
	}
	return b.Silence
}
