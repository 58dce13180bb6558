package sandboxes

import (
	"context"

	"github.com/sandmeter/sandmeter/internal/consumer/state"
	"github.com/sandmeter/sandmeter/internal/providers"
)

func (s *Service) mark(userID, token string) providers.Mark {
	return providers.Mark{Deployment: s.deployment, UserID: userID, Token: token}
}

// sighting stamps an answer that has just come.
func (s *Service) sighting(b *backend, seen providers.Sandbox, edition int, caused bool) state.Observation {
	return state.Observation{Sandbox: seen, Generation: edition, At: now(), Caused: caused, TTL: b.ttl(s.policy), Swept: b.sweep.Load().Swept}
}

// look asks the provider about a sandbox. If the answer is a surprise, it gathers what else the provider can say.
func (s *Service) look(ctx context.Context, b *backend, box *state.Sandbox) (state.Observation, error) {
	get := func(ctx context.Context) (providers.Sandbox, error) { return b.Get(ctx, box.ID) }
	seen, err := providers.Retry(ctx, get)
	if err == nil && b.Traits().KeepsHistory && seen.State != box.State && seen.State != providers.Running {
		// One answer of "gone" or "paused" can be false, and would cost a user their files.
		seen, err = providers.Retry(ctx, get)
	}
	if err != nil {
		return state.Observation{}, err
	}
	sighting := s.sighting(b, seen, box.Generation, false)
	if b.Traits().KeepsHistory && box.Surprises(seen, sighting.At) {
		// Whatever this misses, the next sweep reads.
		sighting.Runs, _ = b.History(ctx, box.ID, box.Meter.Horizon.UTC())
	}
	return sighting, nil
}

// observe asks the provider about a sandbox within limit, records the answer, and gives the sandbox as it then stands.
func (s *Service) observe(ctx, limit context.Context, b *backend, userID string, box *state.Sandbox) (*state.Sandbox, error) {
	sighting, err := s.look(limit, b, box)
	if err != nil {
		return nil, err
	}
	return s.records.changeBox(ctx, userID, box.Ref, func(tx state.Change, box *state.Sandbox) { tx.Observe(box, sighting) })
}
