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

// keptResult is the size above which a result is not kept in the journal as well as in its stream.
const keptResult = 16 << 10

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
	}
	result.ID, result.Op, result.UserID, result.SessionID = h.from.ID, shown(h.op), h.from.UserID, h.from.SessionID
	result.OK, result.Error = failure == nil, failure
	if err := h.describeSession(ctx, &result); err != nil {
		return err
	}
	lost := failure != nil && failure.Code == events.CodeOutcomeUnknown
	if lost && cancellable(h.op) {
		// It may live on, so the session's end has to kill it, even if that is a lapse.
		if err := h.sessions.NoteBackground(ctx, h.from.UserID, h.from.SessionID); err != nil {
			return err
		}
	}
	body, err := h.encode(result)
	if err != nil {
		return err
	}

	// An exec's ending comes from the sandbox, so it is true whoever brings it. Any other
	// verdict may rest on this handler's having been frozen, and counts only from the latest.
	certain := result.Exec != nil && h.op == events.OpExec && h.entry().Phase == starting
	attempts, finished := h.entry().Attempts, time.Now().UTC()
	err = h.edit(ctx, func(e *entry) error {
		switch {
		case e.Phase == done:
			return nil
		case !certain && (e.Handler != h.name || e.Attempts != attempts):
			return errSuperseded
		}
		e.Phase, e.Result, e.Finished, e.Unknown = done, body, finished, lost
		if result.Exec != nil {
			e.Status = result.Exec.Status
		}
		return nil
	})
	if err != nil {
		return err
	}
	mine := h.entry().Finished.Equal(finished)
	if mine {
		h.runner.metrics.count(result, time.Since(h.storedAt()))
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
	return nil
}

func (h *handler) encode(result events.Result) ([]byte, error) {
	body, err := events.Marshal(result)
	if limit := int(h.runner.JetStream.Conn().MaxPayload()) - headerRoom; err == nil && len(body) > limit {
		return events.Marshal(events.Result{
			ID: result.ID, Op: result.Op, UserID: result.UserID, SessionID: result.SessionID,
			Error: events.Errorf(events.CodeInternal, "the result has %d bytes, which is more than NATS takes; its max_payload must be 1 MiB or more", len(body)),
		})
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
	for patience := time.Second; ; first = false {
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
			if young := patience - time.Since(e.Finished); young > 0 && young <= patience {
				if !wait.For(ctx, young) {
					return ctx.Err()
				}
				continue
			}
		}
		_, err := h.runner.results.Append(ctx, &nats.Msg{Subject: subject, Data: e.Result, Header: nats.Header{events.HeaderDigest: {e.Hash}}}, 0)
		if err == nil || errors.Is(err, streams.ErrConflict) {
			h.runner.unpublished.Store(nil)
			break
		}
		if h.runner.unpublished.Swap(&err) == nil && ctx.Err() == nil {
			h.log().Error("results cannot be stored; they are kept until they can", "error", err)
		}
		if !wait.For(ctx, patience/2) {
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
