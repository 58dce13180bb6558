package cli

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"syscall"
	"time"

	"github.com/sandmeter/sandmeter/client"
	"github.com/sandmeter/sandmeter/internal/cli/notice"
	"github.com/sandmeter/sandmeter/internal/settler/finance"
	"github.com/sandmeter/sandmeter/internal/streams"
)

const (
	// A person waits less long for a consumer than a service would.
	startWithin = time.Minute
	slowAfter   = 10 * time.Second
	// grace lets an interrupted acquire finish, so that there is a session to release.
	grace        = 5 * time.Second
	releaseLimit = 30 * time.Second
)

// work is what a verb does in its session.
type work func(context.Context, *client.Session) error

// inSession finds a stack, opens a session for do, and releases both whatever happens.
func (f sessionFlags) inSession(ctx context.Context, options client.SessionOptions, do work) error {
	var told notice.Once
	d, err := f.dial(ctx, streams.RoleAgent, client.WithObserver(func(result *client.Result) {
		for _, news := range told.Of(result) {
			note("%s", news)
		}
	}))
	if err != nil {
		return exit{exitNoStatus, err}
	}
	defer d.close(ctx)
	f.noteStandIns(d)
	session, err := acquire(ctx, d.client, f.userID(), options)
	if err != nil {
		if lost, ok := errors.AsType[*client.NoResultError](err); ok && lost.Sent {
			_, _ = release(ctx, d.client.Session(f.userID(), options.ID), grace) // otherwise it lapses
		}
		return exit{exitNoStatus, fmt.Errorf("no sandbox: %w", err)}
	}
	defer afterInterrupt(ctx, func() { note("waiting for the sandbox to confirm the end; another Ctrl-C leaves without that") })()
	if err = ctx.Err(); err == nil {
		err = do(ctx, session)
	}
	noteCost(release(ctx, session, releaseLimit))
	return err
}

func (f stackFlags) noteStandIns(d *deployment) {
	switch {
	case d.stay == nil || d.stay.StandIns == nil:
	case len(f.Consumer.Providers()) > 0:
		note("the running `sandmeter up` has stand-ins, so your keys are not used: this runs on your own machine, as you")
	default:
		note("using a stand-in sandbox: this runs on your own machine, as you, and nothing is billed")
	}
}

func noteCost(cost client.Cost, err error) {
	if err != nil {
		note("the session was not released, and costs money until it lapses: %v", err)
	} else {
		note("%s", describeCost(cost))
	}
}

func acquire(ctx context.Context, c *client.Client, userID string, options client.SessionOptions) (*client.Session, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	callCtx, cancel := context.WithCancel(context.WithoutCancel(ctx))
	defer cancel()
	defer afterInterrupt(ctx, cancel)()
	defer time.AfterFunc(slowAfter, func() {
		note("still waiting for a sandbox; `sandmeter doctor` tells whether a consumer is running")
	}).Stop()
	return c.Acquire(callCtx, userID, options)
}

// afterInterrupt calls do once ctx has been over for the grace, unless stop comes first.
func afterInterrupt(ctx context.Context, do func()) (stop func()) {
	stopped := make(chan struct{})
	unwatch := context.AfterFunc(ctx, func() {
		select {
		case <-time.After(grace):
			do()
		case <-stopped:
		}
	})
	return func() { unwatch(); close(stopped) }
}

func release(ctx context.Context, session *client.Session, limit time.Duration) (client.Cost, error) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), limit)
	defer cancel()
	return session.Release(ctx)
}

func describeCost(cost client.Cost) string {
	var parts []string
	for _, share := range cost.BySandbox {
		parts = append(parts, fmt.Sprintf("%s on %s:%s", finance.Duration(share.RunningMS), share.Provider, share.SandboxID))
	}
	if len(parts) == 0 {
		return "cost " + finance.Dollars(cost.TotalMicros)
	}
	return "cost " + finance.Dollars(cost.TotalMicros) + " for " + strings.Join(parts, " and ")
}

// ending turns how a command ended into how the program ends.
func ending(result *client.Result, err error) error {
	switch {
	case errors.Is(err, syscall.EPIPE):
		return exit{code: signalError(syscall.SIGPIPE).exitCode()}
	case err != nil:
		return exit{exitNoStatus, err}
	case result == nil || result.Exec == nil:
		return exit{exitNoStatus, errors.New("the result does not say how the command ended")}
	}
	switch exec := result.Exec; {
	case exec.ExitCode != nil:
		return exit{code: *exec.ExitCode}
	case exec.Status == client.StatusTimedOut:
		return exit{exitTimedOut, errors.New("timed out; --timeout allows more")}
	case exec.Status == client.StatusBudgetExceeded:
		return exit{exitNoStatus, errors.New("stopped at its budget or at the user's monthly limit; --budget or `sandmeter limit` allows more")}
	case exec.Status == client.StatusOutputLimit:
		return exit{exitNoStatus, errors.New("stopped after 64 MiB of output; send more than that to a file")}
	default:
		return exit{exitNoStatus, fmt.Errorf("ended as %s", exec.Status)}
	}
}
