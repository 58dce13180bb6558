package sandboxes

import (
	"context"

	"github.com/sandmeter/sandmeter/internal/clock"
	"github.com/sandmeter/sandmeter/internal/consumer/state"
	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/providers"
)

func (p *Pool) mark(userID, token string) providers.Mark {
	return providers.Mark{Deployment: p.deployment, UserID: userID, Token: token}
}

// MarkedUser gives the user for whom this deployment made a sandbox, or "".
func (p *Pool) MarkedUser(seen providers.Sandbox) string {
	if seen.Mark.Deployment == p.deployment && events.ValidUserID(seen.Mark.UserID) {
		return seen.Mark.UserID
	}
	return ""
}

// Measuring marks calls to the provider's control plane, whose replies then measure its clock.
func (p *Pool) Measuring(ctx context.Context) context.Context {
	return clock.Measuring(ctx, &p.ClockOffset)
}

// ClockBounds gives the measurement of the provider's clock, or nil before the first.
func (p *Pool) ClockBounds() *state.ClockBounds {
	low, high, measured := p.ClockOffset.Bounds()
	if !measured {
		return nil
	}
	return &state.ClockBounds{Low: state.Time(low.Milliseconds()), High: state.Time(high.Milliseconds())}
}

// Observation stamps an answer that has just come.
func (p *Pool) Observation(seen providers.Sandbox, generation int, caused bool) state.Observation {
	return state.Observation{Sandbox: seen, Generation: generation, At: p.now(), Clock: p.ClockBounds(), Caused: caused, TTL: p.ttl(), Swept: p.Health.Sweep().Swept}
}

// look asks the provider about a sandbox. If the answer is a surprise, it gathers what else the provider can say.
func (p *Pool) look(ctx context.Context, box *state.Sandbox) (state.Observation, error) {
	asked := p.now()
	get := func(ctx context.Context) (providers.Sandbox, error) { return p.Provider.Get(p.Measuring(ctx), box.ID) }
	seen, err := providers.Retry(ctx, get)
	if err == nil && p.Provider.Traits().KeepsHistory && seen.State != box.State && seen.State != providers.Running {
		// One answer of "gone" or "paused" can be false, and would cost a user their files.
		seen, err = providers.Retry(ctx, get)
	}
	if err != nil {
		return state.Observation{}, err
	}
	observation := p.Observation(seen, box.Generation, false)
	observation.Asked = asked
	if p.Provider.Traits().KeepsHistory && box.Surprises(seen, observation.At) {
		// Whatever this misses, the next sweep reads.
		observation.Runs, _ = p.Provider.History(ctx, box.ID, box.Clock.Theirs(box.Meter.Horizon))
	}
	return observation, nil
}

// Observe asks the provider about a sandbox within callCtx, records the answer, and gives the sandbox as it then stands.
func (p *Pool) Observe(ctx, callCtx context.Context, userID string, box *state.Sandbox) (*state.Sandbox, error) {
	observation, err := p.look(callCtx, box)
	if err != nil {
		return nil, err
	}
	return p.records.ChangeSandbox(ctx, userID, box.Ref, func(rec state.Change, box *state.Sandbox) { rec.Observe(box, observation) })
}
