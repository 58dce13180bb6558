package sandboxes

import (
	"context"
	"fmt"
	"time"

	"github.com/sandmeter/sandmeter/internal/consumer/state"
	"github.com/sandmeter/sandmeter/internal/providers"
	"github.com/sandmeter/sandmeter/internal/streams"
	"github.com/sandmeter/sandmeter/internal/wait"
)

// PauseTimeout is how long a pause is waited for once it is sent, even at shutdown. Saving
// a sandbox's memory takes about 4 s a GiB, and hanging up meanwhile can lose the sandbox.
const PauseTimeout = 75 * time.Second

func (j job) pause(ctx context.Context) error {
	if !j.seenLately() {
		j.lookFirst(ctx)
	}
	if !j.box.Awake() {
		return j.finish(ctx, state.Pause, nil, func(state.Change, *state.Sandbox) {})
	}
	// A consumer that was frozen past its claim must not pause what a session may hold by now.
	if err := j.callCtx.Err(); err != nil {
		return j.finish(ctx, state.Pause, err, nil)
	}
	sent, cancel := context.WithTimeout(context.WithoutCancel(ctx), PauseTimeout)
	defer cancel()
	stopClaim := j.keepClaim(sent, state.Pause)
	observation, err := j.sendPause(sent)
	stopClaim()

	ctx, cancel = wait.Linger(ctx, streams.CallTimeout)
	defer cancel()
	return j.finish(ctx, state.Pause, err, func(rec state.Change, box *state.Sandbox) {
		rec.Confirm(box, observation.Swept)
		if !rec.Observe(box, observation) {
			rec.CheckNow(box)
		}
	})
}

// errResumed means that a sandbox runs although its pause was answered as done. A
// provider's "already paused" can also mean that somebody has resumed it since.
var errResumed = fmt.Errorf("%w: it is running again after its pause", providers.ErrBusy)

func (j job) sendPause(callCtx context.Context) (state.Observation, error) {
	asked := j.pool.now()
	if err := j.pool.Provider.Pause(callCtx, j.box.ID); err != nil {
		return state.Observation{}, err
	}
	observation := j.pool.Observation(providers.Sandbox{ID: j.box.ID, State: providers.Paused}, j.box.Generation, true)
	observation.Asked = asked
	if !j.pool.Provider.Traits().KeepsHistory {
		return observation, nil
	}
	// Such a provider says exactly when the run ended.
	callCtx, cancel := context.WithTimeout(callCtx, state.CostTimeout)
	defer cancel()
	switch seen, err := j.pool.Provider.Get(callCtx, j.box.ID); {
	case err == nil && seen.State == providers.Running:
		return observation, errResumed
	case err == nil && seen.State == providers.Paused:
		observation.Sandbox = seen
	}
	return observation, nil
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
