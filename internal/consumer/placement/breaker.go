package placement

import (
	"slices"
	"time"
)

const (
	// BreakerUsers is how many different users a provider must fail in a row for its breaker to open.
	BreakerUsers = 3
	// BreakerPause is how long it then stays open.
	BreakerPause = 30 * time.Second
)

// Breaker keeps new sandboxes from being asked of a provider that fails everybody.
// It counts users and not calls, so nothing that one user does can open it. It
// stops only creates: whoever has a sandbox there may still try it. The zero value is closed.
type Breaker struct {
	failed    []string
	openUntil time.Time
}

// Open reports whether creates are stopped.
func (b *Breaker) Open(now time.Time) bool { return now.Before(b.openUntil) }

// Succeeded ends a run of failures.
func (b *Breaker) Succeeded() { b.failed = nil }

// Failed counts a failure that is the provider's, and reports whether that opened the breaker.
func (b *Breaker) Failed(userID string, now time.Time) bool {
	if b.Open(now) || slices.Contains(b.failed, userID) {
		return false
	}
	if b.failed = append(b.failed, userID); len(b.failed) < BreakerUsers {
		return false
	}
	b.failed, b.openUntil = nil, now.Add(BreakerPause)
	return true
}
