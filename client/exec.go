package client

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/sandmeter/sandmeter/internal/events"
)

// Command is a command line and how to run it.
type Command struct {
	// Line runs in a bash login shell.
	Line string
	// ID is made up if it is empty. Store one of your own first, and after a restart
	// the same Command under it runs nothing twice and gives the same result.
	ID string
	// Cwd is home by default. A relative one starts there.
	Cwd string
	// Env is laid over the session's.
	Env Env
	// Timeout is 10 minutes by default, and at most 24 hours.
	Timeout time.Duration
	RunAs   RunAs
	// Stdin is up to 512 KiB of standard input, which then ends. Upload more, and redirect from that file.
	Stdin []byte
	// ExcerptBytes lowers the cap on each of the result's Stdout and Stderr, to 256 at the least. [Output] still gets all.
	ExcerptBytes int64
	// KeepRunning makes the end of the context stop only the wait, with a
	// [*NoResultError]. The command runs on, and [Session.Wait] picks it up.
	KeepRunning bool
}

// Exec runs a command and writes its output as it comes. How it ended is in the
// result's Exec: a non-zero exit, a timeout or a spent budget is not an error.
//
// When ctx ends, the command is cancelled in the sandbox and Exec waits for its
// result. If that ended it, the result comes with the context's error.
// Command.KeepRunning turns that off.
func (s *Session) Exec(ctx context.Context, cmd Command, to Output) (*Result, error) {
	return s.exec(ctx, cmd, to, false)
}

// Background starts a command and returns at once. The result has its ID for
// [Session.Wait] and [Session.Cancel], its Exec.PID, and the Exec.OutputDir that keeps its output.
func (s *Session) Background(ctx context.Context, cmd Command) (*Result, error) {
	return s.exec(ctx, cmd, Output{}, true)
}

func (s *Session) exec(ctx context.Context, cmd Command, to Output, background bool) (*Result, error) {
	command := &events.Exec{
		InSandbox: s.inSandbox(), Command: cmd.Line, Background: background, Stdin: cmd.Stdin,
		Process: events.Process{Cwd: cmd.Cwd, Env: cmd.Env, TimeoutMS: millis(cmd.Timeout), RunAs: cmd.RunAs},
	}
	command.ID = cmd.ID
	if cmd.ExcerptBytes != 0 {
		command.ExcerptBytes = &cmd.ExcerptBytes
	}
	runs := command.Timeout()
	if background {
		runs = 0
	}
	k, err := s.client.newCall(command, runs)
	if err != nil {
		return nil, err
	}
	k.out = newOutput(k, to)
	if cmd.KeepRunning {
		ctx, stop := k.out.untilWriteFails(ctx)
		defer stop()
		return k.run(ctx, ctx, func() {})
	}
	return k.follow(ctx)
}

// Resume picks up an exec that was sent earlier, by this process or another, up
// to 24 hours after it ended. From there on it is like [Session.Exec].
//
// An ID that no consumer has begun may still be in the queue, so it is waited
// for until ctx ends, and is then left as it is.
func (s *Session) Resume(ctx context.Context, commandID string, to Output) (*Result, error) {
	k, err := s.earlier(commandID, to)
	if err != nil {
		return nil, err
	}
	return k.follow(ctx)
}

// earlier is a call for a command that was sent before.
func (s *Session) earlier(commandID string, to Output) (*call, error) {
	if !events.ValidID(commandID) {
		return nil, events.Errorf(events.CodeInvalidCommand, "a command's ID is 1 to %d of A-Z, a-z, 0-9, _ and -, got %.40q", events.MaxIDLength, commandID)
	}
	k := &call{Client: s.client, id: commandID, userID: s.userID, known: true, within: events.MaxTimeout + events.DefaultStartWithin}
	k.out = newOutput(k, to)
	return k, nil
}

// follow is run for a command that ctx cancels.
func (k *call) follow(caller context.Context) (*Result, error) {
	ctx, cancel := context.WithCancel(caller)
	defer cancel()
	k.out.writeFailed = cancel
	life, end := context.WithCancelCause(context.WithoutCancel(ctx))
	defer end(nil)

	// Both run beside the call, so that a blocked writer cannot hold up a cancel.
	var beside sync.WaitGroup
	var cancelErr error
	over := make(chan struct{})
	beside.Go(func() {
		if endsFirst(ctx, over) && k.stalls(over) {
			end(errors.Join(context.Cause(ctx), errors.New("the cancel was not confirmed")))
		}
	})
	result, err := k.run(ctx, life, func() {
		beside.Go(func() {
			if !endsFirst(ctx, over) {
				return
			}
			if k.body != nil || k.worthCancelling(life) {
				cancelErr = k.sendCancel(life)
			} else {
				end(context.Cause(ctx))
			}
		})
	})
	close(over)
	if result != nil && (result.Exec == nil || result.Exec.Status != StatusRunning) {
		end(nil) // there is nothing left to cancel
	}
	beside.Wait()

	switch {
	case result == nil:
		return nil, errors.Join(err, k.out.writeErr, cancelErr)
	case result.Exec != nil && result.Exec.Status == StatusCancelled:
		return result, errors.Join(context.Cause(caller), err)
	case result.Exec != nil && result.Exec.Status == StatusRunning && k.cancelling:
		return result, errors.Join(context.Cause(caller), cancelErr)
	}
	return result, err
}

func endsFirst(ctx context.Context, over <-chan struct{}) bool {
	select {
	case <-ctx.Done():
		return true
	case <-over:
		return false
	}
}

func (c *Client) cancelWait() time.Duration { return min(c.giveUpAfter, maxCancelWait) }

// stalls reports whether output stands still for too long before the call is over.
func (k *call) stalls(over <-chan struct{}) bool {
	for {
		before := k.out.progress.Load()
		select {
		case <-over:
			return false
		case <-time.After(k.cancelWait()):
		}
		if now := k.out.progress.Load(); now == before && now%2 == 0 {
			return true
		}
	}
}

// worthCancelling is for a command that we did not send. Cancelling an ID that nobody has sent would use it up.
func (k *call) worthCancelling(ctx context.Context) bool {
	ctx, stop := context.WithTimeout(ctx, requestTimeout)
	defer stop()
	begun, _ := k.begun(ctx) // without an answer, the caller is told that it may still run
	return begun
}

// sendCancel does not wait for the cancel's own result: the target's says what happened.
func (k *call) sendCancel(ctx context.Context) error {
	k.cancelling = true
	ctx, stop := context.WithTimeout(ctx, k.cancelWait())
	defer stop()
	cancel, err := k.newCall(&events.Cancel{Header: events.Header{UserID: k.userID}, TargetID: k.id}, 0)
	if err == nil {
		_, err = k.publish(ctx, ctx, cancel.op, cancel.body)
	}
	if err != nil {
		return fmt.Errorf("cancel command %s: %w", k.id, err)
	}
	return nil
}
