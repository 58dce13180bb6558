package commands

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"runtime/debug"
	"time"

	"github.com/sandmeter/sandmeter/internal/consumer/sessions"
	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/providers"
	"github.com/sandmeter/sandmeter/internal/streams"
)

const (
	// A command is given up after maxCrashes handlers in a row have died within
	// survival of taking it over, or after maxTakeovers in all.
	maxCrashes   = 8
	maxTakeovers = 200
	survival     = 3 * time.Second
)

// handler handles one delivery of one command.
type handler struct {
	*delivery
	runner   *Runner
	sessions *sessions.Service
	row      opRow
	life     lifetimes
	// name tells this handler from every other, on any consumer.
	name    string
	from    events.Origin
	command events.Command // nil if invalid
	hash    string
	stored  streams.Stored[entry]
	// orphan is an earlier message for the same command that has left the queue without a result.
	orphan origin
}

// handle returns nil once the message needs nothing more.
func (r *Runner) handle(life lifetimes, d *delivery) error {
	ctx := life.finishing
	command, from, invalid := events.DecodeCommand(d.op, d.body)
	if from.ID == "" {
		return r.deadLetter(ctx, d, invalid.Error())
	}
	h := &handler{delivery: d, runner: r, sessions: r.Sessions, row: opTable[d.op], life: life, name: rand.Text()[:13], from: from, command: command, hash: hashOf(d, command)}
	if err := h.refresh(ctx); err != nil {
		return err
	}
	for {
		err := h.answer(ctx, invalid)
		switch {
		case errors.Is(err, errDifferent):
			return r.deadLetter(ctx, d, fmt.Sprintf("id %s: %v", from.ID, err))
		case !errors.Is(err, errRepeat):
			return err
		}
		// A repeat has nothing to do, unless the first message was lost with the result still owed.
		if err := h.refresh(ctx); err != nil {
			return err
		}
		first := h.entry().Origin
		if queued, err := h.inQueue(ctx, first); queued || err != nil {
			return err
		}
		h.orphan = first
	}
}

// hashOf ignores how a valid command was spelt: the order of its fields, and white space.
func hashOf(d *delivery, command events.Command) string {
	body := d.body
	if command != nil {
		if canonical, err := events.Marshal(command); err == nil {
			body = canonical
		}
	}
	return events.Digest(d.op, body)
}

func (h *handler) inQueue(ctx context.Context, o origin) (bool, error) {
	return streams.RetryForever(ctx, func() (bool, error) {
		msg, err := h.runner.queue.Next(ctx, events.CommandPrefix+">", o.Seq-1)
		return msg != nil && msg.Sequence == o.Seq && msg.Time.UnixNano() == o.Stored, err
	})
}

func (h *handler) storedAt() time.Time { return time.Unix(0, h.Stored) }

func (h *handler) log() *slog.Logger {
	return h.runner.Log.With("command_id", h.from.ID, "op", shown(h.op), "session_id", h.from.SessionID)
}

// answer sees to it that the command has its result, and that the result is stored.
func (h *handler) answer(ctx context.Context, invalid error) error {
	e := h.entry()
	switch {
	case e.Hash != "" && e.Hash != h.hash:
		return errDifferent
	case e.Hash != "" && e.Origin != h.origin && e.Origin != h.orphan:
		return errRepeat
	case e.Phase == done:
		return h.publish(ctx, false)
	case invalid != nil:
		if err := h.runner.deadLetter(ctx, h.delivery, invalid.Error()); err != nil {
			return err
		}
		return h.finish(ctx, events.Result{}, invalid)
	}
	result, err := h.admit(ctx)
	return h.finish(ctx, result, err)
}

// admit runs the command if this consumer has room for it. The room is free
// again before the result is out, so that the caller's next command finds it.
func (h *handler) admit(ctx context.Context) (events.Result, error) {
	if !h.row.urgent && !h.row.uncounted {
		defer h.runner.running.Add(-1)
		if h.runner.running.Add(1) > int64(h.runner.MaxRunning) {
			if h.entry().Hash != "" {
				return events.Result{}, errNoRoom
			}
			return events.Result{}, events.Errorf(events.CodeLimitExceeded, "this consumer is running %d commands, which is its MAX_RUNNING", h.runner.MaxRunning)
		}
	}
	if h.entry().Hash == "" && h.count == 1 {
		return h.dispatch(ctx)
	}
	if err := h.takeOver(ctx); err != nil {
		return events.Result{}, err
	}
	survived := time.AfterFunc(survival, func() { h.forgiveCrashes(ctx) })
	result, err := h.dispatch(ctx)
	if survived.Stop() && errors.Is(err, context.Canceled) {
		h.forgiveCrashes(ctx) // handed over, which is no crash
	}
	return result, err
}

// takeOver makes this the command's handler, after an earlier one died, stalled or handed it over.
func (h *handler) takeOver(ctx context.Context) error {
	err := h.edit(ctx, func(e *entry) error {
		switch {
		case e.Phase == done:
			return errAnswered
		case e.Origin == h.origin && e.Deliveries > h.count:
			return errSuperseded // this delivery lay in a frozen consumer's buffer
		case e.Handler != h.name:
			e.Crashes++
			e.Takeovers++
		}
		e.Origin, e.Handler, e.Deliveries = h.origin, h.name, h.count
		return nil
	})
	if err != nil {
		return err
	}
	h.runner.metrics.takeovers.Inc()
	if e := h.entry(); e.Crashes > maxCrashes || e.Takeovers > maxTakeovers {
		h.log().Error("giving up on a command whose handlers keep dying", "takeovers", e.Takeovers)
		if e.Phase == waiting {
			return events.Errorf(events.CodeInternal, "%d consumers died while handling this command", e.Takeovers)
		}
		h.abandon(ctx, e.Start)
		return unknown("%d consumers died while handling this command", e.Takeovers)
	}
	return nil
}

// forgiveCrashes runs beside the handler, so it keeps clear of its state. If it fails, the count only stays a little high.
func (h *handler) forgiveCrashes(ctx context.Context) {
	_, _ = streams.Change(ctx, h.runner.journal, h.from.ID, func(e *entry) error {
		if e.Handler == h.name {
			e.Crashes = 0
		}
		return nil
	})
}

func unknown(format string, args ...any) error {
	return events.Errorf(events.CodeOutcomeUnknown, format, args...)
}

// dispatch carries the command out. An *events.Error becomes its result.
func (h *handler) dispatch(ctx context.Context) (result events.Result, err error) {
	defer func() {
		if p := recover(); p != nil {
			h.log().Error("a command's handler panicked", "panic", p, "stack", string(debug.Stack()))
			err = errors.New("its handler panicked")
		}
	}()
	if err := h.startable(h.entry()); err != nil {
		return result, err
	}
	if h.row.urgent {
		ctx = providers.InLane(ctx, providers.Urgent)
	}
	if h.row.needsSession {
		defer h.sessions.Keep(h.life.following, h.from.UserID, h.from.SessionID)()
	}
	if h.row.journalled && h.row.repeatable {
		if _, err := h.claim(ctx, start{}); err != nil {
			return result, err
		}
	}
	return h.row.handle(h, ctx)
}
