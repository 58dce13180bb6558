package sessions

import (
	"context"
	"errors"

	"github.com/sandmeter/sandmeter/internal/consumer/sandboxes"
	"github.com/sandmeter/sandmeter/internal/consumer/state"
	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/providers"
)

var errUnconfigured = errors.New("no key is set for it")

// failure is a provider's failure to deliver a working sandbox.
type failure struct {
	provider string
	// ownSandbox means that it was a sandbox which the user already had that failed.
	ownSandbox bool
	// made means that it was a new one.
	made  bool
	cause error
}

func (f *failure) Error() string { return f.provider + " gave no working sandbox: " + f.cause.Error() }

func (f *failure) Unwrap() error { return f.cause }

// providersFault reports whether the next user would be likely to meet the same failure.
func (f *failure) providersFault() bool {
	if errors.Is(f.cause, sandboxes.ErrUnusable) {
		return f.made
	}
	for _, not := range []error{errUnconfigured, sandboxes.ErrDrained, sandboxes.ErrBreakerOpen, providers.ErrInvalid} {
		if errors.Is(f.cause, not) {
			return false
		}
	}
	return true
}

func providerFailed(ctx context.Context, err error) bool {
	_, ok := errors.AsType[*failure](err)
	return ok && ctx.Err() == nil
}

func unavailable(ctx context.Context, err error) error {
	if providerFailed(ctx, err) {
		return events.Errorf(events.CodeProviderUnavailable, "%v", err)
	}
	return err
}

func workspaceUnavailable(ref state.Ref, err error) error {
	return events.Errorf(events.CodeWorkspaceUnavailable, "keep_workspace allows only %s, and %v; a session without keep_workspace gets another sandbox", ref, err)
}

// errorCode names a failure for telemetry, in our words and never the provider's.
func errorCode(err error) string {
	for _, known := range []struct {
		err  error
		code string
	}{
		{sandboxes.ErrDrained, "drained"}, {sandboxes.ErrBreakerOpen, "breaker_open"}, {errUnconfigured, "not_configured"},
		{context.DeadlineExceeded, "timeout"}, {providers.ErrAuth, "unauthorized"}, {providers.ErrQuota, "quota"},
		{providers.ErrRateLimited, "rate_limited"}, {providers.ErrInvalid, "invalid_request"},
		{providers.ErrUnrestorable, "unrestorable"}, {providers.ErrBroken, "sandbox_broken"}, {sandboxes.ErrUnusable, "sandbox_broken"},
		{providers.ErrNotRunning, "sandbox_unreachable"},
	} {
		if errors.Is(err, known.err) {
			return known.code
		}
	}
	return "unavailable"
}
