package client

import (
	"errors"
	"fmt"

	"github.com/sandmeter/sandmeter/internal/events"
)

// One error for each code. errors.Is matches any *[Error] with that code, and
// errors.As gives its message and whether it is retryable.
var (
	ErrInvalidCommand       error = &Error{Code: events.CodeInvalidCommand}
	ErrExpired              error = &Error{Code: events.CodeExpired}
	ErrSessionNotFound      error = &Error{Code: events.CodeSessionNotFound}
	ErrSessionClosed        error = &Error{Code: events.CodeSessionClosed}
	ErrNotFound             error = &Error{Code: events.CodeNotFound}
	ErrProviderUnavailable  error = &Error{Code: events.CodeProviderUnavailable}
	ErrWorkspaceUnavailable error = &Error{Code: events.CodeWorkspaceUnavailable}
	ErrSandboxChanged       error = &Error{Code: events.CodeSandboxChanged}
	ErrBudgetExceeded       error = &Error{Code: events.CodeBudgetExceeded}
	ErrUserLimitExceeded    error = &Error{Code: events.CodeUserLimitExceeded}
	ErrLimitExceeded        error = &Error{Code: events.CodeLimitExceeded}
	ErrTerminateIncomplete  error = &Error{Code: events.CodeTerminateIncomplete}
	ErrOutcomeUnknown       error = &Error{Code: events.CodeOutcomeUnknown}
	ErrInternal             error = &Error{Code: events.CodeInternal}
)

// What the client itself finds.
var (
	// ErrIDInUse means that a different command has this ID, so this one does not run.
	ErrIDInUse = errors.New("a different command has already used this ID; send it under a new one")
	// ErrNoAnswer is the cause of a [NoResultError] when NATS works and the result is overdue.
	ErrNoAnswer = errors.New("no consumer answered in time; check that one is running and ready")
	// ErrFileChanged means that a file shrank while it was being copied.
	ErrFileChanged = errors.New("the file changed while it was being read")
	// ErrListTruncated comes with the first entries of a folder that has too many for one result.
	ErrListTruncated = errors.New("the folder has more entries than fit in a result")
	// ErrTerminalEnded is the answer to input for a terminal that is over.
	ErrTerminalEnded = errors.New("the terminal has ended")
)

// NoResultError means that the client stopped waiting for a command's result.
type NoResultError struct {
	ID string
	// Sent means that the command may have been stored, and so may have run or may
	// yet run: [Session.Wait] and [Session.Resume] pick it up. Otherwise this call ran nothing.
	Sent bool
	// Err is the context's error, [ErrNoAnswer], or what went wrong with NATS.
	Err error
}

func (e *NoResultError) Error() string {
	if !e.Sent {
		return fmt.Sprintf("command %s was not sent: %v", e.ID, e.Err)
	}
	return fmt.Sprintf("command %s has no result yet, and may still run: %v", e.ID, e.Err)
}

func (e *NoResultError) Unwrap() error { return e.Err }

// OutputLostError means that the stream dropped some output before it was read.
// What followed the gap was still written, and the result's Exec.OutputDir holds all of it.
type OutputLostError struct {
	Stream OutputStream
	// Offset is that of the first missing byte.
	Offset int64
	// Bytes is how many are missing in all.
	Bytes int64
}

func (e *OutputLostError) Error() string {
	return fmt.Sprintf("%d bytes of %s, the first at offset %d, are no longer in %s", e.Bytes, e.Stream, e.Offset, events.StreamOutput)
}
