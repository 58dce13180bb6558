package commands

import (
	"cmp"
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

	// room is promised to it in the results stream and the journal, and storedBytes is what it has taken of them.
	room        *promise
	storedBytes int64
	// excerpts and read are the memory behind its result, which it holds until that is stored.
	excerpts, read *grant
}

// newHandler decodes a delivery. The error says why its command is invalid.
func (r *Runner) newHandler(life lifetimes, d *delivery) (*handler, error) {
	command, from, invalid := r.decode(d.op, d.body)
	return &handler{
		delivery: d, runner: r, sessions: r.Sessions, row: opTable[d.op], life: life,
		name: rand.Text()[:13], from: from, command: command,
		room: r.resultSpace.promise(from.UserID), excerpts: r.excerpts.grant(from.UserID),
	}, invalid
}

// handle returns nil once the message needs nothing more.
func (h *handler) handle(invalid error) error {
	ctx, r := h.life.finishing, h.runner
	if h.from.ID == "" {
		return r.deadLetter(ctx, h.delivery, events.DeadNoID, invalid)
	}
	h.hash = hashOf(h.delivery, h.command)
	defer h.freeResult()
	if err := h.refresh(ctx); err != nil {
		return err
	}
	for {
		err := h.answer(ctx, invalid)
		switch {
		case err == nil:
			return h.afterResult()
		case errors.Is(err, errDifferent):
			return r.deadLetter(ctx, h.delivery, events.DeadIDInUse, fmt.Errorf("id %s: %w", h.from.ID, err))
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

// afterResult stays with a command that runs on.
func (h *handler) afterResult() error {
	c, isExec := h.command.(*events.Exec)
	if !isExec || !h.entry().inBackground() {
		return nil
	}
	h.freeResult()
	defer h.runner.index.add(h.from.UserID, h.from.ID, h.entry().Start.At)()
	return h.followBackground(c)
}

// freeResult gives back what was held for a result.
func (h *handler) freeResult() {
	h.runner.endPromise(h.room, h.storedBytes)
	h.storedBytes = 0
	h.excerpts.release()
	if h.read != nil {
		h.read.release()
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
	}
	refusal := h.findRoom()
	if errors.Is(refusal, errNoRoom) {
		return refusal
	}
	if invalid != nil {
		code := events.DeadInvalid
		if !h.op.Known() {
			code = events.DeadUnknownOp
		}
		if err := h.runner.deadLetter(ctx, h.delivery, code, invalid); err != nil {
			return err
		}
		return h.finish(ctx, events.Result{}, invalid)
	}
	if refusal != nil {
		return h.finish(ctx, events.Result{}, refusal)
	}
	result, err := h.admit(ctx)
	return h.finish(ctx, result, err)
}

// findRoom sets room aside for the result of new work. Without any, it gives the
// command's refusal, or errNoRoom if not even that should be stored now.
func (h *handler) findRoom() error {
	switch {
	case h.row.urgent || h.entry().Hash != "" || h.room.add(smallCommand):
		return nil
	case h.runner.resultSpace.mayRefuse(h.from.UserID):
		return h.noResultRoom()
	}
	h.runner.metrics.limited.WithLabelValues(limitResults).Inc()
	return errNoRoom
}

func (h *handler) noResultRoom() *events.Error {
	h.runner.metrics.limited.WithLabelValues(limitResults).Inc()
	return events.Errorf(events.CodeLimitExceeded,
		"this user's results have taken their share of COMMAND_STORE_BYTES; each is kept for 24 hours. cancel, release and terminate still work")
}

// admit runs the command if its user has a share of MAX_RUNNING left. That is free
// again before the result is out, so that the caller's next command finds it.
func (h *handler) admit(ctx context.Context) (events.Result, error) {
	if !h.row.urgent && !h.row.uncounted {
		slot := h.runner.running.grant(h.from.UserID)
		defer slot.release()
		if !slot.try(1) {
			h.runner.metrics.limited.WithLabelValues(limitRunning).Inc()
			if h.entry().Hash != "" {
				return events.Result{}, errNoRoom
			}
			return events.Result{}, events.Errorf(events.CodeLimitExceeded,
				"this user is running their share of the %d commands that MAX_RUNNING allows a consumer", h.runner.MaxRunning)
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
		if e.Phase == waiting && e.Refused.Name == "" {
			return events.Errorf(events.CodeInternal, "%d consumers died while handling this command", e.Takeovers)
		}
		h.abandon(ctx, cmp.Or(e.Start, e.Refused))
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
	// A refused start may have run, which attempts makes sure of before it gives this verdict.
	if err := h.startable(h.entry()); err != nil && h.entry().Refused.Name == "" {
		return result, err
	}
	if h.row.process {
		defer h.runner.index.add(h.from.UserID, h.from.ID, h.runner.Clock.Now())()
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
