package providers

import (
	"errors"
	"fmt"
	"time"
)

// The kinds of failure, for errors.Is.
var (
	// ErrNotFound: the provider answered that it has no such sandbox.
	ErrNotFound = errors.New("sandbox not found")
	// ErrNotRunning: the sandbox is paused or cannot be reached; Get tells which.
	ErrNotRunning = errors.New("sandbox not running")
	// ErrBusy: the sandbox, or this same request, is in the middle of a change.
	ErrBusy = errors.New("sandbox busy")
	// ErrBroken: this sandbox has failed for good.
	ErrBroken = errors.New("sandbox broken")
	// ErrUnrestorable: this paused sandbox cannot be resumed.
	ErrUnrestorable = errors.New("sandbox cannot be restored")
	// ErrRateLimited: too many requests; see [Error.RetryAfter].
	ErrRateLimited = errors.New("rate limited")
	// ErrQuota: the account is out of credit, blocked, or at some limit of its plan.
	ErrQuota = errors.New("account limit reached")
	// ErrAtCap is the ErrQuota of an account that runs as many sandboxes as it may.
	// It stops only creates and resumes: what is running still works, and a pause makes room.
	ErrAtCap = fmt.Errorf("%w: too many running sandboxes", ErrQuota)
	// ErrAuth: the key is wrong, or lacks the right.
	ErrAuth = errors.New("key refused")
	// ErrInvalid: the provider will never accept this request.
	ErrInvalid = errors.New("request refused")
	// ErrUnavailable: the provider failed, timed out or broke off.
	ErrUnavailable = errors.New("provider unavailable")
	// ErrAgentDown is the ErrUnavailable of a provider that is well, but got no answer from
	// inside this one sandbox. If that lasts, a [Restarter] may mend it.
	ErrAgentDown = fmt.Errorf("%w: the sandbox's agent does not answer", ErrUnavailable)
	// ErrNoFile: the sandbox is there, and has no such file.
	ErrNoFile = errors.New("no such file")
	// ErrUnsupported: the provider has no such call.
	ErrUnsupported = errors.New("not supported")
)

// ErrNeverReady is the cause of a wait for readiness that ran out of time, though the sandbox was running throughout.
var ErrNeverReady = errors.New("running, but never ready")

// Error is a failed call to a provider. It holds no key, env value or command text.
type Error struct {
	Provider string
	// Call is what was attempted, such as "create".
	Call string
	// Kind is one of the Err values of this package.
	Kind error
	// Status and Code are the provider's own, if it answered.
	Status int
	Code   string
	// NoEffect means that the request was never sent, or got a refusal which the provider's
	// source or manual gives only for a request that it did not act on. A status alone is
	// not that: a proxy can give any status after it has passed the request on.
	NoEffect bool
	// Permanent means that the provider said not to repeat the request.
	Permanent bool
	// RetryAfter is the delay that the provider asked for.
	RetryAfter time.Duration
	// Cause is the transport's or the context's error.
	Cause error
}

func (e *Error) Error() string {
	text := fmt.Sprintf("%s %s: %v", e.Provider, e.Call, e.Kind)
	switch {
	case e.Status != 0 && e.Code != "":
		text += fmt.Sprintf(" (HTTP %d %s)", e.Status, e.Code)
	case e.Status != 0:
		text += fmt.Sprintf(" (HTTP %d)", e.Status)
	case e.Code != "":
		text += " (" + e.Code + ")"
	}
	if e.Cause != nil {
		text += ": " + e.Cause.Error()
	}
	return text
}

// Unwrap gives the kind and the cause.
func (e *Error) Unwrap() []error {
	if e.Cause == nil {
		return []error{e.Kind}
	}
	return []error{e.Kind, e.Cause}
}

// RetryAfter gives the delay that the provider asked for with err, or 0.
func RetryAfter(err error) time.Duration {
	if e, ok := errors.AsType[*Error](err); ok {
		return e.RetryAfter
	}
	return 0
}

// Refused reports whether the call that gave err certainly had no effect.
func Refused(err error) bool {
	e, ok := errors.AsType[*Error](err)
	return ok && e.NoEffect
}
