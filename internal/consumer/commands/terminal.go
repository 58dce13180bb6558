package commands

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/sandmeter/sandmeter/internal/consumer/sessions"
	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/guest"
	"github.com/sandmeter/sandmeter/internal/providers"
)

// terminalCall bounds one input, resize or close.
const terminalCall = 10 * time.Second

var errTimedOut = errors.New("timed out")

// terminal runs an interactive shell. Neither provider lets another consumer
// pick one up without losing output, so it ends with the consumer that opened it.
func (h *handler) terminal(ctx context.Context, c *events.Terminal) (result events.Result, err error) {
	if h.entry().Phase == waiting {
		if err := h.sessions.AddTerminal(ctx, c); err != nil {
			return result, err
		}
	}
	err = h.attempts(ctx, c.Target(), c.RunAs == events.AsRoot, func(attempt start, route *sessions.Route) (err error) {
		if route == nil {
			h.abandon(ctx, attempt)
			return unknown("the consumer that held this terminal stopped, so the terminal was closed")
		}
		result.Exec, err = h.runTerminal(ctx, c, attempt, route)
		return err
	})
	if errors.Is(err, errSuperseded) || errors.Is(err, errRepeat) || errors.Is(err, errDifferent) {
		return result, err
	}
	return result, errors.Join(err, h.sessions.RemoveTerminal(ctx, c))
}

func (h *handler) runTerminal(ctx context.Context, c *events.Terminal, attempt start, route *sessions.Route) (*events.ExecResult, error) {
	opening, cancel := context.WithTimeout(ctx, max(h.runner.AcquireTimeout, terminalCall))
	defer cancel()
	term, err := route.Box.OpenTerminal(opening, h.job(attempt, route, c.Process, c.Timeout()), c.Size())
	if _, refused := errors.AsType[*events.Error](err); refused || errors.Is(err, guest.ErrNotStarted) {
		return nil, err
	}
	if err != nil {
		return nil, unknown("the terminal may have opened, but could not be reached: %v", err)
	}

	open, stop := context.WithTimeoutCause(h.life.following, c.Timeout(), errTimedOut)
	defer stop()
	out, began := h.newOutput(open, events.MaxInlineOutput), time.Now()
	out.live = true
	code, streamErr := h.serveTerminal(open, term, out)
	end := guest.End{Status: events.StatusExited, ExitCode: code, Duration: time.Since(began)}

	closing, cancel := context.WithTimeout(providers.InLane(ctx, providers.Urgent), terminalCall)
	defer cancel()
	closeErr := term.Close(closing)
	// The code cannot say who ended the shell: one that is killed while it starts may exit with any.
	why, confirmed, err := h.sessions.Stopped(ctx, c.UserID, c.SessionID, attempt.Tag, attempt.Sandbox.Ref)
	if err := errors.Join(err, h.refresh(ctx)); err != nil {
		return nil, err
	}
	switch {
	case errors.Is(streamErr, errOutputLimit):
		why = events.StatusOutputLimit
	case errors.Is(context.Cause(open), errTimedOut):
		why = events.StatusTimedOut
	case h.entry().cancelledBy() != "":
		why = events.StatusCancelled
	case why == "" && streamErr == nil && code >= 0:
		why = events.StatusExited
	}
	if why == "" || streamErr != nil && closeErr != nil && !confirmed && !h.terminated(ctx, attempt) {
		return nil, unknown("the terminal's connection ended without an exit code, or its consumer is stopping")
	}
	end.Status = why
	return out.describe(end), nil
}

func (h *handler) terminated(ctx context.Context, attempt start) bool {
	callCtx, cancel := context.WithTimeout(ctx, terminalCall)
	defer cancel()
	fate, _ := h.sessions.Recover(ctx, callCtx, h.from.UserID, h.from.SessionID, attempt.Sandbox.Ref)
	return fate == sessions.Terminated
}

// serveTerminal carries input one way and output the other until the shell ends.
func (h *handler) serveTerminal(ctx context.Context, term providers.Terminal, out *output) (int, error) {
	// One subscription takes both kinds of request, which keeps them in order.
	sub, err := h.runner.JetStream.Conn().Subscribe(events.TerminalPrefix+h.from.ID+".*", func(msg *nats.Msg) {
		reply := events.TerminalReply{Error: h.terminalRequest(ctx, term, msg)}
		reply.OK = reply.Error == nil
		if body, err := events.Marshal(reply); err == nil && msg.Reply != "" {
			_ = msg.Respond(body) // the sender times out
		}
	})
	if err != nil {
		return 0, err
	}
	// Draining lets the input that ended the shell get its answer.
	defer sub.Drain() //nolint:errcheck // fails only once the connection is closed
	if err := errors.Join(sub.SetPendingLimits(1024, 4<<20), out.Output(events.Ready, 0, nil)); err != nil {
		return 0, err
	}
	return term.Stream(ctx, out)
}

func (h *handler) terminalRequest(ctx context.Context, term providers.Terminal, msg *nats.Msg) *events.Error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), terminalCall)
	defer cancel()
	var err error
	switch msg.Subject {
	case events.TerminalInputSubject(h.from.ID):
		if len(msg.Data) > 0 {
			err = term.Input(ctx, msg.Data)
		}
	case events.TerminalResizeSubject(h.from.ID):
		var size events.TerminalSize
		dec := json.NewDecoder(bytes.NewReader(msg.Data))
		dec.DisallowUnknownFields()
		if err := dec.Decode(&size); err != nil {
			return events.Errorf(events.CodeInvalidCommand, `a resize must be {"cols":N,"rows":M}: %v`, err)
		}
		if err = size.Validate(); err == nil {
			err = term.Resize(ctx, size)
		}
	default:
		return events.Errorf(events.CodeInvalidCommand, "a terminal takes requests on .input and .resize")
	}
	if refusal, ok := errors.AsType[*events.Error](err); ok || err == nil {
		return refusal
	}
	return events.Errorf(events.CodeOutcomeUnknown, "the terminal did not confirm it: %v", err)
}
