package client

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/sandmeter/sandmeter/internal/events"
)

// Status says how one of the user's commands stands, after waiting up to wait, at most a minute, for its end.
// Once the result's Status.State is [CommandEnded], its Exec is the command's: for a background one, the true one.
func (c *Client) Status(ctx context.Context, userID, commandID string, wait time.Duration) (*Result, error) {
	k, err := c.newCall(&events.GetStatus{Header: c.header(userID), TargetID: commandID, WaitMS: millis(wait)}, wait)
	if err != nil {
		return nil, err
	}
	return k.run(ctx, ctx, func() {})
}

// Status is [Client.Status] for the session's user.
func (s *Session) Status(ctx context.Context, commandID string, wait time.Duration) (*Result, error) {
	return s.client.Status(ctx, s.userID, commandID, wait)
}

// Wait follows an exec that was sent earlier, in the background or not, and writes its output as it comes.
// It gives the result of the status command that saw the end, whose Exec has the true exit code.
//
// It never cancels: when ctx ends, the error is a [*NoResultError] and the command runs on.
// It does not renew the session's lease either; see [Session.KeepAlive].
func (s *Session) Wait(ctx context.Context, commandID string, to Output) (*Result, error) {
	k, err := s.earlier(commandID, to)
	if err != nil {
		return nil, err
	}
	ctx, stop := k.out.untilWriteFails(ctx)
	var asking sync.WaitGroup
	defer asking.Wait()
	defer stop()
	sub, err := k.nc.Subscribe(events.OutputSubject(k.id), k.out.offer)
	if err != nil {
		return nil, &NoResultError{ID: k.id, Sent: true, Err: err}
	}
	defer sub.Unsubscribe() //nolint:errcheck // fails only once the connection is closed
	ended := make(chan outcome, 1)
	asking.Go(func() {
		result, err := k.askUntilEnded(ctx)
		ended <- outcome{result: result, err: err}
	})

	result, err := k.out.relayUntil(ctx, ended)
	if refusal, ok := errors.AsType[*Error](err); ok {
		return nil, refusal
	}
	if errors.Is(err, ErrIDInUse) {
		return nil, events.Errorf(events.CodeNotFound, "this user has no command %s", k.id)
	}
	if lost, ok := errors.AsType[*NoResultError](err); ok {
		err = lost.Err // the caller has no use for the ID of a status command
	}
	if err != nil {
		return nil, &NoResultError{ID: k.id, Sent: true, Err: err}
	}
	err = k.out.finish(ctx, result.Exec)
	if result.Status.Error != nil {
		err = errors.Join(result.Status.Error, err)
	}
	return result, err
}

func (k *call) askUntilEnded(ctx context.Context) (*Result, error) {
	for overdue := time.Now().Add(k.within); time.Now().Before(overdue); {
		// Paced, since a consumer may answer before the wait is over.
		next := time.Now().Add(maxRetry)
		result, err := k.Status(ctx, k.userID, k.id, events.MaxStatusWait)
		refusal, refused := errors.AsType[*Error](err)
		switch {
		case refused && refusal.Retryable:
		case err != nil:
			return nil, err
		case result.Status.State == CommandEnded:
			k.owned.Store(true)
			return result, nil
		}
		if !pause(ctx, time.Until(next)) {
			return nil, context.Cause(ctx)
		}
	}
	return nil, ErrNoAnswer
}

// relayUntil passes on output until there is an outcome.
func (o *output) relayUntil(ctx context.Context, ended <-chan outcome) (*Result, error) {
	look := time.NewTimer(0)
	defer look.Stop()
	for interval := firstLook; ; look.Reset(interval) {
		var err error
		select {
		case end := <-ended:
			return end.result, end.err
		case msg := <-o.live:
			interval, err = firstLook, o.takeLive(ctx, msg)
		case <-look.C:
			interval, err = min(interval*3/2, maxLook), o.look(ctx)
		}
		if err != nil {
			return nil, err
		}
	}
}

// begun reports whether a consumer has begun the command, and gives [ErrIDInUse] if it is another user's.
func (k *call) begun(ctx context.Context) (bool, error) {
	for !k.owned.Load() {
		result, err := k.Status(ctx, k.userID, k.id, 0)
		refusal, refused := errors.AsType[*Error](err)
		switch {
		case errors.Is(err, ErrNotFound):
			return false, ErrIDInUse
		case errors.Is(err, ErrInvalidCommand): // a consumer from before the op existed cannot tell
			k.owned.Store(true)
		case refused && refusal.Retryable:
			if !pause(ctx, maxRetry) {
				return false, context.Cause(ctx)
			}
		case err != nil:
			return false, err
		case result.Status.State == CommandNotStarted:
			return false, nil
		default:
			k.owned.Store(true)
		}
	}
	return true, nil
}
