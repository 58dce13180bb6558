package sandboxes

import (
	"context"
	"errors"

	"github.com/sandmeter/sandmeter/internal/consumer/state"
	"github.com/sandmeter/sandmeter/internal/providers"
)

// Destroy destroys a sandbox that the record has marked for it. If that fails, it stays metered and is tried again in the background.
func (p *Pool) Destroy(ctx context.Context, userID string, box *state.Sandbox) error {
	callCtx, cancel := context.WithTimeout(ctx, p.policy.ClaimFor(state.Destroy))
	defer cancel()
	return job{pool: p, userID: userID, box: box, callCtx: callCtx}.destroy(ctx)
}

func (j job) destroy(ctx context.Context) error {
	j.lookFirst(ctx)
	if j.box.State == providers.Gone {
		return j.finish(ctx, state.Destroy, nil, func(state.Change, *state.Sandbox) {})
	}
	if j.pool.Provider.Traits().ReportsUsage && j.box.Waits[state.Destroy].Untried() {
		if err := j.lastCost(ctx); err != nil && ctx.Err() != nil {
			return err
		}
	}
	callCtx, cancel := context.WithTimeout(ctx, j.pool.policy.ClaimFor(state.Destroy))
	defer cancel()
	asked, unclear := j.pool.now(), false
	seen, err := providers.Retry(callCtx, func(callCtx context.Context) (providers.Sandbox, error) {
		seen, err := j.pool.Provider.Destroy(callCtx, j.box.ID)
		unclear = unclear || (err != nil && !providers.Refused(err) && !errors.Is(err, providers.ErrNotFound))
		return seen, err
	})
	killed := err == nil || unclear
	if errors.Is(err, providers.ErrNotFound) {
		seen, err = providers.Sandbox{ID: j.box.ID, State: providers.Gone}, nil
	}
	observation := j.pool.Observation(seen, 0, killed)
	observation.Asked = asked
	if j.box.Awake() {
		// Had the look failed, it may have paused itself at any time since it was last seen.
		observation.Asked = min(asked, j.box.Seen)
	}
	return j.finish(ctx, state.Destroy, err, func(rec state.Change, box *state.Sandbox) { rec.Destroyed(box, observation, killed) })
}
