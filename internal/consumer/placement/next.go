package placement

import "time"

// Cause is why a provider gave no working sandbox.
type Cause int

// The causes.
const (
	// Unavailable is an error or a broken connection, and whatever else has no name here.
	Unavailable Cause = iota
	Timeout
	// Unreachable: the provider says that the sandbox is not in a state to take the call.
	Unreachable
	// AgentDown: the provider is well, and gets no answer from inside the sandbox.
	AgentDown
	// Invalid: the provider refuses the request itself.
	Invalid
	// Unfit: the sandbox answers that it cannot run commands, as when its image lacks a tool.
	Unfit
	// Broken is gone, or failed for good. Unrestorable is paused for good.
	Broken
	Unrestorable

	// The rest are about the account or our own settings, and say nothing of any one sandbox.
	AtCap
	Quota
	Unauthorized
	RateLimited
	Unconfigured
	Drained
	BreakerOpen
)

// String is the cause's error_code in telemetry.
func (c Cause) String() string {
	return [...]string{
		Unavailable: "unavailable", Timeout: "timeout", Unreachable: "sandbox_unreachable", AgentDown: "unavailable",
		Invalid: "invalid_request", Unfit: "sandbox_broken", Broken: "sandbox_broken", Unrestorable: "unrestorable",
		AtCap: "quota", Quota: "quota", Unauthorized: "unauthorized", RateLimited: "rate_limited",
		Unconfigured: "not_configured", Drained: "drained", BreakerOpen: "breaker_open",
	}[c]
}

// AboutSandbox reports whether the cause may lie in the sandbox that was tried.
func (c Cause) AboutSandbox() bool { return c < AtCap }

// BeyondUse reports whether the provider has said that the sandbox will never run again.
func (c Cause) BeyondUse() bool { return c == Broken || c == Unrestorable }

// CountsForBreaker reports whether the next user is likely to meet the same failure, and to wait
// for it. made means that the sandbox was new. A cap does not count: the next pause lifts it.
func (c Cause) CountsForBreaker(made bool) bool {
	switch c {
	case Broken, Unrestorable:
		return made
	case Invalid, Unfit, AtCap, Unconfigured, Drained, BreakerOpen:
		return false
	default:
		return true
	}
}

// KeepFilesGrace is how long a failing provider is tried for a sandbox that holds
// a user's files. With nothing to lose, a session falls back in about a second.
const KeepFilesGrace = 10 * time.Second

// LastChance is how long a sandbox has to answer before something is done that cannot be
// undone: a restart, which ends its processes, or its replacement by one that is ready.
func LastChance(acquireTimeout time.Duration) time.Duration {
	return min(5*time.Second, acquireTimeout/3)
}

// Failure is one failed try at making a sandbox ready.
type Failure struct {
	Cause Cause
	// Made means that this try made the sandbox, and HasFiles that some session has held it.
	Made, HasFiles bool
	// Unresponsive means that the provider says that it runs, yet it took no command. Resumed means that this try woke it.
	Unresponsive, Resumed bool
	// FailingFor is how long it has not worked, and Acquires how many earlier acquires it has failed in that time.
	FailingFor time.Duration
	Acquires   int

	// Trying is how long this acquire has tried it, since its restart if there was one.
	Trying time.Duration
	// OutOfTime means that the provider's time for this acquire is used up. That is usually AcquireTimeout.
	OutOfTime      bool
	AcquireTimeout time.Duration

	// Kept means that keep_workspace allows no other sandbox.
	Kept bool
	// Skipped means that the provider is drained or its breaker is open.
	Skipped bool
	// CanRestart means that the provider can restart it, and that this has not been tried.
	CanRestart bool
	// SetAsideBefore means that this acquire has already set a sandbox aside here.
	SetAsideBefore bool
	// CanFallBack means that another provider is still to be tried.
	CanFallBack bool
}

// Step is what follows a failure.
type Step int

// The steps.
const (
	// MoveOn goes to the next provider. If there is none, the caller gets an error that is retryable.
	MoveOn Step = iota
	// GiveUp is MoveOn where asking this provider again is no use, so the error is not retryable.
	GiveUp
	// Retry tries the same sandbox again.
	Retry
	// Restart reboots it on its own disk, and then tries it again.
	Restart
	// Replace retires it, which keeps its files, and asks the same provider for a new one.
	Replace
	// SetAside is Replace for a sandbox that only seems to be beyond use. It stays
	// the user's unless a new one works while it still does not, which an outage cannot explain.
	SetAside
)

// Next says what to do about a failure.
func Next(f Failure) Step {
	// A new sandbox is never replaced, or this might have no end.
	mayReplace := !f.Made && !f.Kept
	maySetAside := mayReplace && !f.SetAsideBefore
	mayTryAgain := f.HasFiles && !f.OutOfTime
	passing := f.Cause == Unavailable || f.Cause == AgentDown
	switch {
	case !f.Cause.AboutSandbox():
		return MoveOn
	case f.Cause.BeyondUse() && mayReplace:
		return Replace
	case f.Cause == Unfit && maySetAside:
		return SetAside
	case f.Cause == Unfit, f.Cause.BeyondUse() && f.Kept:
		return GiveUp
	case f.Cause == AgentDown && mayTryAgain && f.CanRestart && f.Trying >= LastChance(f.AcquireTimeout):
		return Restart
	case passing && mayTryAgain && !f.Skipped && f.Trying < KeepFilesGrace:
		return Retry
	case f.stuck() && f.Kept:
		return GiveUp
	case f.stuck() && maySetAside && !f.CanFallBack && !f.Skipped:
		// With a fallback the user has a working sandbox anyway, and this one may yet recover.
		return SetAside
	}
	return MoveOn
}

// stuck reports whether the sandbox has failed for longer than a slow one would.
func (f Failure) stuck() bool {
	if f.Unresponsive {
		// The first time after a resume may be a slow wake.
		slowWake := f.Resumed && f.Acquires == 0
		return f.FailingFor >= f.AcquireTimeout*9/10 && !slowWake
	}
	// A large snapshot can take minutes to restore.
	return f.Acquires >= 2 && f.FailingFor >= 3*f.AcquireTimeout
}

// TimeFor is how long a provider has to deliver. While its breaker is open it probably
// hangs, so a session that has somewhere else to go waits no longer than its files are worth.
func TimeFor(acquireTimeout time.Duration, breakerOpen, canFallBack bool) time.Duration {
	if breakerOpen && canFallBack {
		return min(acquireTimeout, KeepFilesGrace)
	}
	return acquireTimeout
}
