package sessions

import (
	"context"
	"errors"
	"strings"

	"github.com/sandmeter/sandmeter/internal/consumer/placement"
	"github.com/sandmeter/sandmeter/internal/consumer/sandboxes"
	"github.com/sandmeter/sandmeter/internal/consumer/state"
	"github.com/sandmeter/sandmeter/internal/consumer/store"
	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/guest"
	"github.com/sandmeter/sandmeter/internal/providers"
)

// Why a provider is not even asked.
var (
	errUnconfigured = errors.New("no key is set for it")
	errDrained      = errors.New("drained by an operator")
	errBreakerOpen  = errors.New("skipped after failed acquisitions for three users")
)

// failure is a provider's failure to deliver a working sandbox.
type failure struct {
	provider string
	err      error
	// made means that it was a new sandbox that failed.
	made bool
	// step is what [placement.Next] said of it.
	step placement.Step
}

func (f *failure) Error() string { return f.provider + " gave no working sandbox: " + f.err.Error() }

// replaced reports whether the sandbox has been retired, so that the provider would now offer another.
func (f *failure) replaced() bool {
	return f.step == placement.Replace || f.step == placement.SetAside
}

// providerFailure gives nil for success, and for any error that no other provider would mend.
func providerFailure(ctx context.Context, err error) *failure {
	if failed, ok := errors.AsType[*failure](err); ok && ctx.Err() == nil {
		return failed
	}
	return nil
}

// endsSearch reports whether an error is about the session or its record, and not about a provider.
func endsSearch(err error) bool {
	_, refused := errors.AsType[*events.Error](err)
	return refused || errors.Is(err, errOvertaken) || errors.Is(err, store.ErrBadRecord)
}

// causes is in order of precedence, since an error can be of several kinds.
var causes = []struct {
	err   error
	cause placement.Cause
}{
	{errDrained, placement.Drained}, {errBreakerOpen, placement.BreakerOpen}, {errUnconfigured, placement.Unconfigured},
	{guest.ErrUnfit, placement.Unfit}, {providers.ErrUnrestorable, placement.Unrestorable},
	{providers.ErrBroken, placement.Broken}, {sandboxes.ErrUnusable, placement.Broken},
	{context.DeadlineExceeded, placement.Timeout}, {providers.ErrAuth, placement.Unauthorized},
	{providers.ErrAtCap, placement.AtCap}, {providers.ErrQuota, placement.Quota},
	{providers.ErrRateLimited, placement.RateLimited}, {providers.ErrInvalid, placement.Invalid},
	{providers.ErrNotRunning, placement.Unreachable}, {providers.ErrAgentDown, placement.AgentDown},
}

func causeOf(err error) placement.Cause {
	for _, known := range causes {
		if errors.Is(err, known.err) {
			return known.cause
		}
	}
	return placement.Unavailable
}

// providerUnavailable is the answer once every provider has failed. It is retryable if any of them may do better.
func providerUnavailable(failures []*failure) error {
	texts, retryable := make([]string, len(failures)), false
	for i, f := range failures {
		texts[i], retryable = f.Error(), retryable || f.step != placement.GiveUp
	}
	refusal := events.Errorf(events.CodeProviderUnavailable, "%s", strings.Join(texts, "; then "))
	refusal.Retryable = retryable
	return refusal
}

// keptOrUnavailable turns a failure of the one sandbox that keep_workspace allows into its answer.
func keptOrUnavailable(ctx context.Context, ref state.Ref, err error) error {
	failed := providerFailure(ctx, err)
	if failed == nil {
		return err
	}
	refusal := events.Errorf(events.CodeWorkspaceUnavailable,
		"keep_workspace allows only %s, and %v; a session without keep_workspace gets another sandbox", ref, failed)
	refusal.Retryable = failed.step != placement.GiveUp
	return refusal
}
