package sessions

import (
	"context"
	"time"

	"github.com/sandmeter/sandmeter/internal/events"
)

// AwaitTurn holds a command back while its session's provider is limiting our rate:
// at most until the given time, and only while wanted. It reports whether it may have waited.
func (s *Service) AwaitTurn(ctx context.Context, c *events.InSandbox, until time.Time, wanted func() bool) bool {
	// Whatever is wrong with the session is for Route to say.
	worksOn := func(provider string) bool {
		rec, session, err := s.find(ctx, c.UserID, c.SessionID)
		return err == nil && rec.Refusal(session) == nil && session.Binding.Provider == provider
	}
	for name, pool := range s.pools {
		if pool.Pacer.Throttled() && worksOn(name) {
			callCtx, cancel := context.WithDeadline(ctx, until)
			pool.Pacer.AwaitTurn(callCtx, c.UserID, func() bool { return wanted() && worksOn(name) })
			cancel()
			return true
		}
	}
	return false
}
