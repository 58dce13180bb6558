package sandboxes

import (
	"context"

	"github.com/sandmeter/sandmeter/internal/consumer/state"
	"github.com/sandmeter/sandmeter/internal/providers"
)

func (j job) pause(ctx context.Context) error {
	if !j.seenLately() {
		j.lookFirst(ctx)
	}
	if !j.box.Awake() {
		return j.finish(ctx, state.Pause, nil, func(state.Change, *state.Sandbox) {})
	}
	// A consumer that was frozen past its claim must not pause what a session may hold by now.
	asked, err := j.pool.now(), j.callCtx.Err()
	if err == nil {
		err = j.pool.Provider.Pause(j.callCtx, j.box.ID)
	}
	observation := j.pool.Observation(providers.Sandbox{ID: j.box.ID, State: providers.Paused}, j.box.Generation, true)
	observation.Asked = asked
	if err == nil && j.pool.Provider.Traits().KeepsHistory {
		// Such a provider says exactly when the run ended.
		if seen, err := j.pool.Provider.Get(j.callCtx, j.box.ID); err == nil && seen.State == providers.Paused {
			observation.Sandbox = seen
		}
	}
	return j.finish(ctx, state.Pause, err, func(rec state.Change, box *state.Sandbox) {
		rec.Confirm(box, observation.Swept)
		if !rec.Observe(box, observation) {
			box.CheckAt = rec.Now
		}
	})
}

// seenLately reports whether the sandbox was seen so lately that asking again before pausing it would add little.
func (j job) seenLately() bool {
	seen := j.box.Seen
	if sweep := j.pool.Health.Sweep(); j.box.CheckAt == 0 && sweep.Swept < seen.Add(3*j.pool.policy.MeterInterval) {
		seen = max(seen, sweep.Swept)
	}
	return !j.pool.Provider.Traits().KeepsHistory && j.box.Waits[state.Pause].Untried() && j.pool.now() < seen.Add(2*j.pool.policy.MeterInterval)
}

// lookFirst records what happened to the sandbox before we stop it, since stopping it wipes the traces.
// If that fails, the times are less exact, which is no reason to leave the sandbox running.
func (j *job) lookFirst(ctx context.Context) {
	callCtx, cancel := context.WithTimeout(j.callCtx, state.CostTimeout)
	defer cancel()
	if box, err := j.pool.Observe(ctx, callCtx, j.userID, j.box); err == nil && box != nil {
		j.box = box
	}
}
