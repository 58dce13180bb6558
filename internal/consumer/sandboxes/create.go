package sandboxes

import (
	"context"
	"errors"

	"github.com/sandmeter/sandmeter/internal/consumer/state"
	"github.com/sandmeter/sandmeter/internal/providers"
	"github.com/sandmeter/sandmeter/internal/wait"
)

// Create carries out a stored intent, and records what came of it.
func (p *Pool) Create(ctx, callCtx context.Context, userID, token string) (*state.Sandbox, error) {
	editIntent := func(ctx context.Context, edit func(state.Change, *state.Create)) error {
		_, err := p.records.Change(ctx, userID, func(rec state.Change) error {
			if c := rec.Create(token); c != nil {
				edit(rec, c)
			}
			return nil
		})
		return err
	}
	stopLease := wait.Every(ctx, p.policy.AckWait/3, func(ctx context.Context) {
		// A lease that cannot be extended only makes others look for the sandbox sooner.
		_ = editIntent(ctx, state.Change.ExtendCreate)
	})
	spec := providers.Spec{Mark: p.mark(userID, token), TTL: p.ttl()}
	unclear := false
	made, createErr := providers.Retry(p.Measuring(callCtx), func(callCtx context.Context) (providers.Sandbox, error) {
		if unclear {
			if found, err := p.Provider.Find(callCtx, spec.Mark); !errors.Is(err, providers.ErrNotFound) {
				return found, err
			}
			if err := editIntent(callCtx, state.Change.RepeatCreate); err != nil {
				return providers.Sandbox{}, err
			}
		}
		made, err := p.Provider.Create(callCtx, spec)
		unclear = unclear || (err != nil && !providers.Refused(err))
		return made, err
	})
	observation := p.Observation(made, 0, true)
	stopLease()

	var box *state.Sandbox
	_, err := p.records.Change(ctx, userID, func(rec state.Change) error {
		if createErr == nil {
			box = rec.CompleteCreate(token, observation)
		} else {
			rec.Abandon(token, !unclear)
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	return box, createErr
}
