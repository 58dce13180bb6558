package cli

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"syscall"
	"time"

	"github.com/sandmeter/sandmeter/client"
	"github.com/sandmeter/sandmeter/internal/settler/finance"
	"github.com/sandmeter/sandmeter/internal/stack"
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

// work is what a verb does in its session. It gives the result of an exec or a terminal, if one came.
type work func(context.Context, *client.Session) (*client.Result, error)

// inSession finds a stack, opens a session for do, and releases both whatever happens.
func (f sessionFlags) inSession(ctx context.Context, do work) error {
	options, err := f.options()
	if err != nil {
		return exit{exitUsage, err}
	}
	server, leave, err := f.findStack(ctx)
	if err != nil {
		return exit{exitNoStatus, err}
	}
	defer leave()
	nc, err := streams.Connect(server, streams.RoleAgent, slog.New(slog.DiscardHandler))
	if err != nil {
		return exit{exitNoStatus, fmt.Errorf("%w\nCheck NATS_URL, or unset it to use a stack on this machine", err)}
	}
	defer nc.Close()
	c := client.New(nc, client.WithStartWithin(startWithin), client.WithPatience(max(startWithin, 2*f.Consumer.AcquireTimeout)))
	session, err := acquire(ctx, c, f.userID(), options)
	if err != nil {
		if lost, ok := errors.AsType[*client.NoResultError](err); ok && lost.Sent {
			_, _ = release(ctx, c.Session(f.userID(), options.ID), grace) // otherwise it lapses
		}
		return exit{exitNoStatus, fmt.Errorf("no sandbox: %w", err)}
	}
	noteMove(session.Sandbox())
	defer afterInterrupt(ctx, func() { note("waiting for the sandbox to confirm the end; another Ctrl-C leaves without that") })()
	var result *client.Result
	if err = ctx.Err(); err == nil {
		result, err = do(ctx, session)
	}
	if result != nil && result.Sandbox != nil && result.Sandbox.Identity != session.Sandbox().Identity {
		noteMove(result.Sandbox)
	}
	if cost, err := release(ctx, session, releaseLimit); err != nil {
		note("the session was not released, and costs money until it lapses: %v", err)
	} else {
		note("%s", describeCost(cost))
	}
	return ending(result, err)
}

func (f sessionFlags) findStack(ctx context.Context) (server streams.Config, leave func(), err error) {
	if f.Consumer.NATS.URL != "" {
		return f.Consumer.NATS, func() {}, nil
	}
	cfg, err := f.config()
	if err != nil {
		return server, nil, err
	}
	stay, err := stack.Join(ctx, cfg)
	if err != nil {
		return server, nil, err
	}
	switch {
	case stay.StandIns != nil && len(cfg.Consumer.Providers()) > 0:
		note("the running `sandmeter up` has stand-ins, so your keys are not used: this runs on your own machine, as you")
	case stay.StandIns != nil:
		note("using a stand-in sandbox: this runs on your own machine, as you, and nothing is billed")
	}
	return stay.NATS(), func() {
		left, err := stay.Leave(ctx)
		for _, sandbox := range left {
			note("%s", sandbox)
		}
		if err != nil {
			note("%v", err)
		}
	}, nil
}

func acquire(ctx context.Context, c *client.Client, userID string, options client.SessionOptions) (*client.Session, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	patient, cancel := context.WithCancel(context.WithoutCancel(ctx))
	defer cancel()
	defer afterInterrupt(ctx, cancel)()
	defer time.AfterFunc(slowAfter, func() {
		note("still waiting for a sandbox; `sandmeter doctor` tells whether a consumer is running")
	}).Stop()
	return c.Acquire(patient, userID, options)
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

// noteMove says so if the sandbox is not the one that the user would expect.
func noteMove(sandbox *client.Sandbox) {
	if sandbox.FallbackFrom != "" {
		note("%s could not deliver a sandbox, so this one is from %s", sandbox.FallbackFrom, sandbox.Provider)
	}
	if sandbox.LeftBehind != "" {
		note("this is not the sandbox where you last worked; the files of %s are not here", sandbox.LeftBehind)
	}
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
		return exit{exitNoStatus, errors.New("stopped at its budget; --budget allows more")}
	case exec.Status == client.StatusOutputLimit:
		return exit{exitNoStatus, errors.New("stopped after 64 MiB of output; send more than that to a file")}
	default:
		return exit{exitNoStatus, fmt.Errorf("ended as %s", exec.Status)}
	}
}
