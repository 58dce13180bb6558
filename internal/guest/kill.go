package guest

import (
	"context"
	"fmt"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/guest/wire"
)

// Kill ends an attempt's whole process tree, and succeeds only once it is gone.
// An attempt that has not started never will. The first reason given is the one
// that followers report. What a command left running when it exited stays.
func (b Box) Kill(ctx context.Context, ref Ref, reason events.Status) (events.CancelStatus, error) {
	status, _, err := b.kill(ctx, ref, reason)
	return status, err
}

func (b Box) kill(ctx context.Context, ref Ref, reason events.Status) (status events.CancelStatus, ended []string, err error) {
	c := b.newBeatingCall(wire.OpKill, ref.Root)
	if err := c.args.setRef(ref); err != nil {
		return "", nil, err
	}
	return b.runKill(ctx, c, reason)
}

// KillSession ends every command and terminal with that tag, root's too. The
// tag is closed for good: a later Start with it gives ErrNotStarted.
func (b Box) KillSession(ctx context.Context, session string, reason events.Status) error {
	c := b.newBeatingCall(wire.OpKillSession, true)
	c.args.setFlag("ROOT_IF_NEEDED", true)
	if err := c.args.setSession(session); err != nil {
		return err
	}
	_, _, err := b.runKill(ctx, c, reason)
	return err
}

func (b Box) runKill(ctx context.Context, c *call, reason events.Status) (status events.CancelStatus, ended []string, err error) {
	if !stopReason(reason) {
		return "", nil, fmt.Errorf("%q is no reason to kill a command", reason)
	}
	c.args.set("REASON", string(reason))
	a, err := b.run(ctx, c)
	if err != nil {
		return "", nil, err
	}
	if a.kind == wire.Killed && len(a.fields) > 0 {
		switch status := events.CancelStatus(a.fields[0]); status {
		case events.CancelCancelled, events.CancelAlreadyEnded, events.CancelNotStarted:
			return status, a.fields[1:], nil
		}
	}
	return "", nil, a.failure("the command")
}

func stopReason(status events.Status) bool {
	switch status {
	case events.StatusCancelled, events.StatusTimedOut, events.StatusBudgetExceeded, events.StatusOutputLimit:
		return true
	}
	return false
}
