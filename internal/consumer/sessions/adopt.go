package sandboxes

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
	if _, err := s.Box(ref); err != nil {
		return nil, err
	}
	b := s.backends[c.Provider]
	limit, cancel := context.WithTimeout(ctx, s.policy.AcquireTimeout)
	defer cancel()
	seen, err := providers.Retry(limit, func(limit context.Context) (providers.Sandbox, error) { return b.Get(limit, ref.ID) })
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
	sighting := s.sighting(b, seen, 0, false)

	has := s.markedUser(seen)
	if has == "" {
		if has, err = s.shelf.own(ctx, ref, c.UserID); err != nil {
			return nil, err
		}
	}
	if has != c.UserID {
		return nil, events.Errorf(events.CodeInvalidCommand, "sandbox_id %s belongs to another user", c.SandboxID)
	}
	_, err = s.records.change(ctx, c.UserID, func(tx state.Change) error { return tx.Adopt(c.Provider, sighting) })
	if err != nil {
		return nil, err
	}
	return state.Binding{Ref: ref}.Describe(), nil
}
