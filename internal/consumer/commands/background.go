package commands

import (
	"context"
	"errors"
	"time"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/guest"
	"github.com/sandmeter/sandmeter/internal/wait"
)

// ending is how a background command ended, after its result had said that it was running.
type ending struct {
	At    time.Time          `json:"at"`
	Exec  *events.ExecResult `json:"exec,omitempty"`
	Error *events.Error      `json:"error,omitempty"`
}

// followBackground stores a background command's output as it comes, and then its ending. The command's
// message stays in the queue meanwhile, so another consumer goes on if this one stops. It renews no lease and wakes no sandbox.
func (h *handler) followBackground(c *events.Exec) error {
	ctx := h.life.following
	defer h.sessions.RunsIn(ctx, h.from.UserID, h.from.SessionID, h.entry().Start.Sandbox.Ref)()
	out := h.newOutput(ctx, c.Excerpt())
	defer out.close()
	f := &follower{h: h, exec: c, attempt: h.entry().Start, out: out}
	if h.entry().ended() {
		return nil
	}
	var result events.Result
	end, err := f.awaitBackground(ctx)
	if result.Error, _ = errors.AsType[*events.Error](err); err == nil {
		result.Exec = out.describe(end)
	} else if result.Error == nil {
		return err
	}
	if _, err := h.fit(&result); err != nil {
		return err
	}
	ended := &ending{At: h.runner.Clock.Now(), Exec: result.Exec, Error: result.Error}
	return h.edit(h.life.finishing, func(e *entry) error {
		if e.Ending == nil {
			e.Ending = ended
		}
		return nil
	})
}

func (f *follower) awaitBackground(ctx context.Context) (end guest.End, err error) {
	if f.box, err = f.h.sessions.Box(f.attempt.Sandbox.Ref); err != nil {
		return end, unknown("the command started, and %v", err)
	}
	// The wait begins when the command is first found overdue, which is long after its timeout if the outage was ours.
	var overdueAt time.Time
	for backoff := wait.Provider.Backoff(); ; {
		standing, err := f.h.sessions.Standing(ctx, f.h.from.UserID, f.h.from.SessionID, f.attempt.Tag, f.attempt.Sandbox)
		if err != nil {
			return end, err
		}
		cause := errors.New("its sandbox is paused")
		if standing.Awake {
			offsets := f.out.offsets()
			if end, cause = f.attach(ctx, nil); cause == nil {
				return end, nil
			}
			if f.out.offsets() != offsets {
				backoff.Reset()
			}
		}
		if overdueAt.IsZero() && f.untilOverdue() < 0 {
			overdueAt = time.Now()
		}
		tooLong := !overdueAt.IsZero() && time.Since(overdueAt) > max(f.h.runner.AcquireTimeout, killTimeout)
		hopeless := errors.Is(cause, guest.ErrLost) || errors.Is(cause, guest.ErrNotStarted)
		switch {
		case ctx.Err() != nil:
			return end, ctx.Err()
		case errors.Is(cause, errChunkMemory):
			continue
		case standing.Killed:
			return guest.End{Status: standing.Stop, Duration: f.h.runner.Clock.Since(f.attempt.At)}, nil
		case standing.Lost:
			return end, unknown("sandbox %s was lost while the command was running", f.attempt.Sandbox)
		case hopeless, !standing.Awake && standing.Stop != "", tooLong:
			return end, unknown("the command started, but its end cannot be learnt: %v", cause)
		}
		wait.For(ctx, retryDelay(backoff, cause))
	}
}
