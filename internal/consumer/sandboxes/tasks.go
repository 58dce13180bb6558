package sandboxes

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/sandmeter/sandmeter/internal/consumer/state"
	"github.com/sandmeter/sandmeter/internal/meter"
	"github.com/sandmeter/sandmeter/internal/providers"
	"github.com/sandmeter/sandmeter/internal/wait"
)

// job is a claimed chore on one sandbox. Calls to the provider end with limit; changes to the record do not.
type job struct {
	*Service
	backend *backend
	userID  string
	box     *state.Sandbox
	limit   context.Context
}

// do carries out a claimed task. A chore that fails is due again later, so its error is only logged.
func (s *Service) do(ctx context.Context, b *backend, record *state.Record, task state.Task) {
	limit, cancel := context.WithTimeout(ctx, s.policy.ClaimFor(task.TaskKind))
	defer cancel()
	j := job{s, b, record.UserID, record.Sandbox(task.Ref), limit}
	var err error
	switch task.TaskKind {
	case state.Kill:
		err = j.kill(ctx, j.box.Stops)
	case state.Renew:
		err = j.renew(ctx)
	case state.Pause:
		err = j.pause(ctx)
	case state.Destroy:
		err = j.destroy(ctx)
	case state.Find:
		err = j.find(ctx, task.ID)
	case state.Check:
		err = j.check(ctx)
	case state.Cost, state.Poll:
		err = j.readCost(ctx)
	}
	if err != nil && ctx.Err() == nil {
		s.metrics.choreFailures.WithLabelValues(b.Name(), string(task.TaskKind)).Inc()
		s.logFor(task.Ref).Warn("background work failed and will be tried again", "work", task.TaskKind, "error", err)
	}
}

// finish records a chore's outcome and gives its claim back. It passes callErr on.
func (j job) finish(ctx context.Context, chore state.TaskKind, callErr error, record func(state.Change, *state.Sandbox)) error {
	_, err := j.records.changeBox(ctx, j.userID, j.box.Ref, func(tx state.Change, box *state.Sandbox) {
		if callErr == nil {
			record(tx, box)
		} else if errors.Is(callErr, providers.ErrNotFound) || errors.Is(callErr, providers.ErrNotRunning) || errors.Is(callErr, providers.ErrBroken) {
			box.CheckAt = tx.Now
		}
		tx.Finish(box, chore, callErr == nil)
	})
	return errors.Join(callErr, err)
}

// kill ends the commands of sessions that may no longer work. It fails only if the record cannot be changed.
func (j job) kill(ctx context.Context, stops []state.Stop) error {
	way, err := j.Box(j.box.Ref)
	var done []state.Stop
	for _, stop := range stops {
		if err == nil {
			err = providers.RetryErr(j.limit, func(limit context.Context) error { return way.KillSession(limit, stop.Tag, stop.Reason) })
		}
		if err == nil {
			done = append(done, stop)
		}
	}
	if err != nil && ctx.Err() == nil {
		j.metrics.choreFailures.WithLabelValues(j.box.Provider, string(state.Kill)).Inc()
		j.logFor(j.box.Ref).Warn("could not confirm that a session's commands are killed; will try again", "error", err)
	}
	_, changeErr := j.records.changeBox(ctx, j.userID, j.box.Ref, func(tx state.Change, box *state.Sandbox) {
		box.Stops = slices.DeleteFunc(box.Stops, func(s state.Stop) bool { return slices.Contains(done, s) })
		tx.Finish(box, state.Kill, err == nil)
	})
	return changeErr
}

func (j job) renew(ctx context.Context) error {
	asked, ttl := now(), j.backend.ttl(j.policy)
	err := j.backend.Renew(j.limit, j.box.ID, ttl)
	return j.finish(ctx, state.Renew, err, func(tx state.Change, box *state.Sandbox) { tx.Renewed(box, j.box.Generation, asked, ttl) })
}

func (j job) check(ctx context.Context) error {
	sighting, lookErr := j.look(j.limit, j.backend, j.box)
	_, err := j.records.changeBox(ctx, j.userID, j.box.Ref, func(tx state.Change, box *state.Sandbox) {
		tx.Finish(box, state.Check, lookErr == nil && tx.Observe(box, sighting) && sighting.State != providers.Starting)
	})
	return errors.Join(lookErr, err)
}

// current reports whether the sandbox was seen so lately that asking again before pausing it would add little.
func (j job) current() bool {
	seen := j.box.Seen
	if sweep := j.backend.sweep.Load(); j.box.CheckAt == 0 && sweep.Swept < seen.Add(3*j.policy.MeterInterval) {
		seen = max(seen, sweep.Swept)
	}
	return !j.backend.Traits().KeepsHistory && j.box.Waits[state.Pause].Untried() && now() < seen.Add(2*j.policy.MeterInterval)
}

// lookFirst records what happened to the sandbox before we stop it, since stopping it wipes the traces.
// If that fails, the times are less exact, which is no reason to leave the sandbox running.
func (j *job) lookFirst(ctx context.Context) {
	limit, cancel := context.WithTimeout(j.limit, state.CostTimeout)
	defer cancel()
	if box, err := j.observe(ctx, limit, j.backend, j.userID, j.box); err == nil && box != nil {
		j.box = box
	}
}

func (j job) pause(ctx context.Context) error {
	if !j.current() {
		j.lookFirst(ctx)
	}
	if !j.box.Awake() {
		return j.finish(ctx, state.Pause, nil, func(state.Change, *state.Sandbox) {})
	}
	// A consumer that was frozen past its claim must not pause what a session may hold by now.
	asked, err := now(), j.limit.Err()
	if err == nil {
		err = j.backend.Pause(j.limit, j.box.ID)
	}
	sighting := j.sighting(j.backend, providers.Sandbox{ID: j.box.ID, State: providers.Paused}, j.box.Generation, true)
	sighting.Asked = asked
	if err == nil && j.backend.Traits().KeepsHistory {
		// Such a provider says exactly when the run ended.
		if seen, err := j.backend.Get(j.limit, j.box.ID); err == nil && seen.State == providers.Paused {
			sighting.Sandbox = seen
		}
	}
	return j.finish(ctx, state.Pause, err, func(tx state.Change, box *state.Sandbox) {
		tx.Confirm(box, sighting.Swept)
		if !tx.Observe(box, sighting) {
			box.CheckAt = tx.Now
		}
	})
}

func (j job) destroy(ctx context.Context) error {
	j.lookFirst(ctx)
	if j.box.State == providers.Gone {
		return j.finish(ctx, state.Destroy, nil, func(state.Change, *state.Sandbox) {})
	}
	if j.backend.Traits().ReportsUsage && j.box.Waits[state.Destroy].Untried() {
		if err := j.lastCost(ctx); err != nil && ctx.Err() != nil {
			return err
		}
	}
	limit, cancel := context.WithTimeout(ctx, j.policy.ClaimFor(state.Destroy))
	defer cancel()
	asked, unclear := now(), false
	seen, err := providers.Retry(limit, func(limit context.Context) (providers.Sandbox, error) {
		seen, err := j.backend.Destroy(limit, j.box.ID)
		unclear = unclear || err != nil && !providers.Refused(err) && !errors.Is(err, providers.ErrNotFound)
		return seen, err
	})
	killed := err == nil || unclear
	if errors.Is(err, providers.ErrNotFound) {
		seen, err = providers.Sandbox{ID: j.box.ID, State: providers.Gone}, nil
	}
	sighting := j.sighting(j.backend, seen, 0, killed)
	if sighting.Asked = asked; j.box.Awake() {
		// Had the look failed, it may have paused itself at any time since it was last seen.
		sighting.Asked = min(asked, j.box.Seen)
	}
	return j.finish(ctx, state.Destroy, err, func(tx state.Change, box *state.Sandbox) {
		// Nothing can overtake this answer: a destroyed sandbox has no later state.
		sighting.Generation = box.Generation
		tx.Confirm(box, sighting.Swept)
		tx.Observe(box, sighting)
		box.Killed = box.Killed || killed
	})
}

// lastCost waits for one read of the provider's counters, which may be unreadable once the sandbox is gone.
func (j job) lastCost(ctx context.Context) error {
	mine := false
	_, err := j.records.changeBox(ctx, j.userID, j.box.Ref, func(tx state.Change, box *state.Sandbox) {
		if mine = !box.Claimed(state.Cost, tx.Now); mine {
			tx.Take(box, state.Cost)
		}
	})
	if err != nil {
		return err
	}
	if mine {
		return j.readCost(ctx)
	}
	ctx, cancel := context.WithTimeout(ctx, state.CostTimeout)
	defer cancel()
	for wait.For(ctx, 25*time.Millisecond) {
		tx, err := j.records.read(ctx, j.userID)
		if err != nil {
			return err
		}
		if box := tx.Sandbox(j.box.Ref); box == nil || !box.Claimed(state.Cost, tx.Now) {
			break
		}
	}
	return nil
}

// readCost reads the provider's counters. It logs and counts its own failure.
func (j job) readCost(ctx context.Context) error {
	limit, cancel := context.WithTimeout(ctx, state.CostTimeout)
	defer cancel()
	read := meter.Span{From: now()}
	usage, readErr := j.backend.Usage(limit, j.box.ID)
	read.To = now()
	if failure := readErr; ctx.Err() == nil && (failure != nil || usage.Cost == nil) {
		if failure == nil {
			failure = errors.New("the answer holds no cost")
		}
		j.metrics.usageReadFailures.Inc()
		j.logFor(j.box.Ref).Warn("usage read failed; the sandbox is still metered by our own clock", "error", failure)
	}
	_, err := j.records.changeBox(ctx, j.userID, j.box.Ref, func(tx state.Change, box *state.Sandbox) {
		if errors.Is(readErr, providers.ErrNotFound) && box.State == providers.Gone {
			box.CostOwed = 0
		}
		tx.Finish(box, state.Cost, readErr == nil && tx.Report(box, usage, read))
	})
	return err
}

// find looks for the sandbox of a create whose answer never came.
func (j job) find(ctx context.Context, token string) error {
	seen, findErr := j.backend.Find(j.limit, j.mark(j.userID, token))
	sighting := j.sighting(j.backend, seen, 0, false)
	answered := findErr == nil || errors.Is(findErr, providers.ErrNotFound)
	_, err := j.records.change(ctx, j.userID, func(tx state.Change) error {
		if findErr == nil {
			tx.CompleteCreate(token, sighting)
		}
		tx.Missing(token, answered)
		return nil
	})
	if !answered {
		return findErr
	}
	return err
}
