package commands

import (
	"context"
	"encoding/json"
	"fmt"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/streams"
	"github.com/sandmeter/sandmeter/internal/wait"
)

// endingDelay is how long a background command's follower is given to record an end that has just been caused.
const endingDelay = 2 * time.Second

// status says how another command stands. The wait counts from when it was stored, so a takeover does not begin it again.
func (h *handler) status(_ context.Context, c *events.GetStatus) (result events.Result, err error) {
	ctx := h.life.following // at shutdown the wait is handed over at once
	maxWait := h.runner.Clock.Until(h.storedAt().Add(c.Wait()))
	target, err := h.awaitEnd(ctx, c.TargetID, 0)
	if err == nil && target.inBackground() {
		maxWait, err = h.backgroundMaxWait(ctx, c.TargetID, target, maxWait)
	}
	if err == nil && !target.ended() {
		target, err = h.awaitEnd(ctx, c.TargetID, maxWait)
	}
	if err != nil {
		return result, err
	}

	result.Status, result.Sandbox = &events.CommandStatus{State: target.state()}, target.Start.Sandbox.Describe()
	switch {
	case target.Ending != nil:
		result.Exec, result.Status.Error = target.Ending.Exec, target.Ending.Error
	case target.ended():
		fixed, err := h.resultOf(ctx, c.TargetID, target)
		if err != nil {
			return events.Result{}, err
		}
		result.Exec, result.Status.Error = fixed.Exec, fixed.Error
	}
	return result, nil
}

// backgroundMaxWait says how long to wait for a background command's ending.
func (h *handler) backgroundMaxWait(ctx context.Context, id string, target *entry, asked time.Duration) (time.Duration, error) {
	followed, err := h.inQueue(ctx, target.Origin)
	if err != nil {
		return 0, err
	}
	if !followed {
		return 0, h.followOnce(ctx, id, target, max(asked, endingDelay))
	}
	stop, _, err := h.sessions.Stopped(ctx, target.UserID, target.SessionID, target.Start.Tag, target.Start.Sandbox.Ref)
	if stop != "" || target.cancelledBy() != "" {
		return max(asked, endingDelay), err
	}
	return asked, err
}

// followOnce follows, for a while, a background command that has no follower, such as one that an earlier release started.
func (h *handler) followOnce(ctx context.Context, id string, target *entry, maxWait time.Duration) error {
	following, cancel := context.WithTimeout(ctx, maxWait)
	defer cancel()
	standIn := &handler{
		delivery: &delivery{origin: target.Origin, op: target.Op}, runner: h.runner, sessions: h.sessions, row: opTable[target.Op],
		life: lifetimes{following: following, finishing: h.life.finishing}, name: h.name, hash: target.Hash,
		from: events.Origin{ID: id, UserID: target.UserID, SessionID: target.SessionID}, room: h.room, excerpts: h.excerpts,
	}
	if err := standIn.refresh(ctx); err != nil {
		return err
	}
	// The journal does not have its timeout, which the sandbox enforces anyway.
	err := standIn.followBackground(&events.Exec{Process: events.Process{TimeoutMS: new(events.MaxTimeout.Milliseconds())}})
	if following.Err() != nil {
		return ctx.Err()
	}
	return err
}

// awaitEnd gives the entry of one of this user's commands, once that has ended or the time is up.
func (h *handler) awaitEnd(ctx context.Context, id string, maxWait time.Duration) (*entry, error) {
	deadline := time.Now().Add(maxWait)
	for backoff := wait.Poll.UpTo(500 * time.Millisecond).Backoff(); ; {
		target, err := streams.Load[entry](ctx, h.runner.journal, id)
		if err != nil {
			return nil, err
		}
		if target == nil || target.forgotten(h.runner.Clock.Now()) {
			target = &entry{}
		}
		if target.Hash != "" && target.UserID != h.from.UserID {
			return nil, events.Errorf(events.CodeNotFound, "this user has no command with the id %s", id)
		}
		if target.ended() || time.Until(deadline) <= 0 {
			return target, nil
		}
		if !wait.For(ctx, min(backoff.Next(), time.Until(deadline))) {
			return nil, ctx.Err()
		}
	}
}

// resultOf gives the result that an entry has fixed. A large one is only in the results stream.
func (h *handler) resultOf(ctx context.Context, id string, target *entry) (result events.Result, err error) {
	body := target.Result
	if len(body) == 0 {
		msg, err := streams.RetryForever(ctx, func() (*jetstream.RawStreamMsg, error) {
			return h.runner.results.Last(ctx, events.ResultSubject(id))
		})
		if msg == nil {
			return result, err
		}
		body = msg.Data
	}
	if err := json.Unmarshal(body, &result); err != nil {
		return result, fmt.Errorf("read the result of %s: %w", id, err)
	}
	return result, nil
}
