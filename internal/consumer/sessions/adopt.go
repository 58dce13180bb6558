package sessions

import (
	"context"
	"errors"

	"github.com/sandmeter/sandmeter/internal/consumer/state"
	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/providers"
)

// Adopt makes a sandbox that was made elsewhere the user's current one at its provider, charged from now.
func (s *Service) Adopt(ctx context.Context, c *events.Adopt) (*events.Sandbox, error) {
	ref := state.Ref{Provider: c.Provider, ID: c.SandboxID}
	if _, err := s.pools.Box(ref); err != nil {
		return nil, err
	}
	pool := s.pools[c.Provider]
	callCtx, cancel := context.WithTimeout(pool.Measuring(ctx), s.policy.AcquireTimeout)
	defer cancel()
	seen, err := providers.Retry(callCtx, func(callCtx context.Context) (providers.Sandbox, error) { return pool.Provider.Get(callCtx, ref.ID) })
	switch {
	case ctx.Err() != nil:
		return nil, ctx.Err()
	case errors.Is(err, providers.ErrInvalid):
		return nil, events.Errorf(events.CodeInvalidCommand, "sandbox_id is not an ID that %s accepts: %v", c.Provider, err)
	case err != nil:
		return nil, events.Errorf(events.CodeProviderUnavailable, "%v", err)
	case seen.State == providers.Gone || seen.State == providers.Broken:
		return nil, events.Errorf(events.CodeNotFound, "%s has no usable sandbox %s", c.Provider, c.SandboxID)
	case seen.ID != ref.ID:
		// Another spelling of the same ID would be metered a second time.
		return nil, events.Errorf(events.CodeInvalidCommand, "sandbox_id must be written as %s does: %s", c.Provider, seen.ID)
	}
	observation := pool.Observation(seen, 0, false)

	has := pool.MarkedUser(seen)
	if has == "" {
		if has, err = s.store.Owners.Claim(ctx, ref, c.UserID); err != nil {
			return nil, err
		}
	}
	if has != c.UserID {
		return nil, events.Errorf(events.CodeInvalidCommand, "sandbox_id %s belongs to another user", c.SandboxID)
	}
	rec, err := s.records.Change(ctx, c.UserID, func(rec state.Change) error { return rec.Adopt(c.Provider, observation) })
	if err != nil {
		return nil, err
	}
	return state.Binding{Ref: ref, Workspace: rec.Sandbox(ref).Workspace}.Describe(), nil
}
