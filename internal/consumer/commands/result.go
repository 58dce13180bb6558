package commands

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/streams"
	"github.com/sandmeter/sandmeter/internal/wait"
)

const (
	// keptResult is the size above which a result is not kept in the journal as well as in its stream.
	keptResult = 16 << 10
	// entryOverhead is about what a journal entry takes without its result, and a result's headers.
	entryOverhead = 768
)

// finish fixes the result that a handler came to, unless one is fixed already, and publishes the fixed one.
func (h *handler) finish(ctx context.Context, result events.Result, outcome error) error {
	for _, passOn := range []error{errSuperseded, errNoRoom, errDifferent, errRepeat} {
		if errors.Is(outcome, passOn) {
			return outcome
		}
	}
	failure, deliberate := errors.AsType[*events.Error](outcome)
	switch {
	case outcome == nil || deliberate:
	case errors.Is(outcome, errAnswered):
		if err := h.refresh(ctx); err != nil {
			return err
		}
		return h.publish(ctx, false)
	case errors.Is(outcome, errCancelled):
		result.Exec = &events.ExecResult{Status: events.StatusCancelled}
	case errors.Is(outcome, context.Canceled) && h.life.following.Err() != nil:
		return context.Canceled
	default:
		h.log().Error("a command failed for a reason of our own", "error", outcome)
		failure = events.Errorf(events.CodeInternal, "%v", outcome)
		if e := h.entry(); !h.row.repeatable && (e.Phase == starting || e.Refused.Name != "") {
			failure = events.Errorf(events.CodeOutcomeUnknown, "the command may have run, and then Sandmeter failed: %v", outcome)
		}
	}
	result.ID, result.Op, result.UserID, result.SessionID = h.from.ID, shown(h.op), h.from.UserID, h.from.SessionID
	result.OK, result.Error = failure == nil, failure
	if err := h.describeSession(ctx, &result); err != nil {
		return err
	}
	lost := failure != nil && failure.Code == events.CodeOutcomeUnknown
	if lost && cancellable(h.op) {
		// It may live on, so the session's end has to kill it, even if that is a lapse.
		if err := h.sessions.NoteBackground(ctx, h.from.UserID, h.from.SessionID); ctx.Err() != nil {
			return ctx.Err()
		} else if err != nil {
			h.log().Error("could not record that a command may still be running; cancel and release still end it", "error", err)
		}
	}
	body, err := h.fit(&result)
	if err != nil {
		return err
	}

	// An exec's ending comes from the sandbox, so it is true whoever brings it. Any other
	// verdict may rest on this handler's having been frozen, and counts only from the latest.
	certain := result.Exec != nil && h.op == events.OpExec && h.entry().Phase == starting
	attempts, finished := h.entry().Attempts, h.runner.Clock.Now()
	err = h.edit(ctx, func(e *entry) error {
		switch {
		case e.Phase == done:
			return nil
		case !certain && (e.Handler != h.name || e.Attempts != attempts):
			return errSuperseded
		}
		e.Phase, e.Result, e.Finished, e.Unknown = done, body, finished, lost
		if lost && e.Refused.Name != "" {
			e.Start = e.Refused // for a cancel to kill
		}
		if result.Exec != nil && h.row.process {
			e.Status = result.Exec.Status
		}
		return nil
	})
	if err != nil {
		return err
	}
	mine := h.entry().Finished.Equal(finished)
	if mine {
		h.runner.metrics.count(result, h.runner.Clock.Since(h.storedAt()))
	}
	return h.publish(ctx, mine)
}

// describeSession adds the session's sandbox and cost, if it has them.
func (h *handler) describeSession(ctx context.Context, result *events.Result) error {
	if h.command == nil || h.command.Session() == "" || result.Cost != nil {
		return nil
	}
	sandbox, cost, err := h.sessions.Usage(ctx, h.from.UserID, h.from.SessionID)
	if err != nil {
		return ctx.Err()
	}
	// The session may have moved on since; a result speaks of the sandbox that its command used.
	result.Sandbox, result.Cost = cmp.Or(result.Sandbox, h.entry().Start.Sandbox.Describe(), sandbox), cost
	if sandbox != nil && sandbox.Identity == result.Sandbox.Identity {
		result.Sandbox.CheckpointError = sandbox.CheckpointError
	}
	return nil
}

// fit encodes a result, and counts it as its user's. If they have no room for a large one,
// an exec's excerpts are shortened, and the answer to a command that only reads is a refusal.
func (h *handler) fit(result *events.Result) ([]byte, error) {
	body, err := h.encode(*result)
	if size := int64(len(body)); err == nil && size > smallCommand && !h.row.urgent {
		switch {
		case result.Exec != nil && (!h.excerpts.try(resultCopies*size) || !h.room.add(2*size)):
			shorten(result.Exec)
			body, err = h.encode(*result)
		case result.Exec == nil && !h.row.journalled && !h.room.add(2*size):
			*result = bare(*result, h.noResultRoom())
			body, err = h.encode(*result)
		}
	}
	h.storedBytes += entryOverhead + int64(len(body))
	if len(body) <= keptResult {
		h.storedBytes += int64(len(body))
	}
	return body, err
}

// bare is a result that only says why there is no more to it.
func bare(result events.Result, why *events.Error) events.Result {
	return events.Result{ID: result.ID, Op: result.Op, UserID: result.UserID, SessionID: result.SessionID, Error: why}
}

func (h *handler) encode(result events.Result) ([]byte, error) {
	body, err := events.Marshal(result)
	if limit := int(h.runner.JetStream.Conn().MaxPayload()) - headerRoom; err == nil && len(body) > limit {
		return events.Marshal(bare(result, events.Errorf(events.CodeInternal,
			"the result has %d bytes, which is more than NATS takes; its max_payload must be 1 MiB or more", len(body))))
	}
	return body, err
}

// publish stores the fixed result, unless the stream has it. A subscriber gets
// even a publish that the stream rejects, so whoever may be second looks first.
func (h *handler) publish(ctx context.Context, first bool) error {
	e, subject := h.entry(), events.ResultSubject(h.from.ID)
	if len(e.Result) == 0 {
		return nil
	}
	for maxWait := time.Second; ; first = false {
		if !first {
			stored, err := streams.RetryForever(ctx, func() (bool, error) {
				msg, err := h.runner.results.Last(ctx, subject)
				return msg != nil, err
			})
			if stored || err != nil {
				h.runner.unpublished.Store(nil)
				return err
			}
			// Whoever has only just fixed it is about to publish it.
			if young := maxWait - h.runner.Clock.Since(e.Finished); young > 0 && young <= maxWait {
				if !wait.For(ctx, young) {
					return ctx.Err()
				}
				continue
			}
		}
		endTurn := h.turn(ctx)
		_, err := h.runner.results.Append(ctx, &nats.Msg{Subject: subject, Data: e.Result, Header: nats.Header{events.HeaderDigest: {e.Hash}}}, 0)
		endTurn()
		if err == nil || errors.Is(err, streams.ErrConflict) {
			h.runner.unpublished.Store(nil)
			break
		}
		if h.runner.unpublished.Swap(&err) == nil && ctx.Err() == nil {
			h.log().Error("results cannot be stored; they are kept until they can", "error", err)
		}
		if !wait.For(ctx, maxWait/2) {
			return ctx.Err()
		}
	}
	if len(e.Result) <= keptResult {
		return nil
	}
	return h.edit(ctx, func(e *entry) error {
		e.Result = nil
		return nil
	})
}
