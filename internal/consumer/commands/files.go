package commands

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/sandmeter/sandmeter/internal/consumer/state"
	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/guest"
	"github.com/sandmeter/sandmeter/internal/wait"
)

const (
	// leastCallTimeout is the least time that a call on files gets, however short ACQUIRE_TIMEOUT is.
	leastCallTimeout = 20 * time.Second
	// removeTimeout allows for a large tree.
	removeTimeout = 2 * time.Minute
	// sessionLook is how often a slow call looks whether its session has ended.
	sessionLook = 2 * time.Second
)

var (
	errCallTimedOut = errors.New("the sandbox gave no answer in time")
	errSessionEnded = errors.New("its session ended")
)

// sandboxCall is one request to a sandbox, which must end when ctx does.
type sandboxCall func(ctx context.Context, box guest.Box) error

// call makes a call that ends at its deadline, or with its session. A sandbox could otherwise keep it, and the charge, going for ever.
func (h *handler) call(ctx context.Context, tag string, sandbox state.Ref, call func(context.Context) error) error {
	limit := max(h.runner.AcquireTimeout, leastCallTimeout)
	if h.op == events.OpFileRemove {
		limit = max(limit, removeTimeout)
	}
	ctx, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	defer time.AfterFunc(limit, func() { stop(errCallTimedOut) }).Stop()
	defer wait.Every(ctx, sessionLook, func(ctx context.Context) {
		if why, _, _ := h.sessions.Stopped(ctx, h.from.UserID, h.from.SessionID, tag, sandbox); why != "" {
			stop(errSessionEnded)
		}
	})()
	err := call(ctx)
	if err != nil && ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return err
}

// inspect reads up to size bytes from the sandbox, which is safe to try again. It gives the sandbox that answered.
func (h *handler) inspect(ctx context.Context, c *events.InSandbox, size int64, read sandboxCall) (*events.Sandbox, error) {
	var failed error
	for backoff := wait.Provider.Backoff(); ; {
		route, err := h.route(ctx, c, backoff.Failures()+1, failed)
		if err != nil {
			return nil, err
		}
		if err := h.awaitReadMemory(ctx, route.Binding.Provider, size); err != nil {
			return nil, err
		}
		failed = h.call(ctx, route.Tag, route.Binding.Ref, func(ctx context.Context) error { return read(ctx, route.Box) })
		if answered(failed) {
			return route.Binding.Describe(), failed
		}
		h.read.release()
		if errors.Is(failed, errCallTimedOut) {
			return nil, events.Errorf(events.CodeProviderUnavailable, "%v", failed)
		}
		if err := h.beforeRetry(ctx, backoff, failed); err != nil {
			return nil, err
		}
	}
}

// awaitReadMemory waits for the memory that a read of this size takes until its result is stored.
func (h *handler) awaitReadMemory(ctx context.Context, provider string, size int64) error {
	h.read = h.runner.reads.of(provider).grant(h.from.UserID)
	if h.read.try(resultCopies * size) {
		return nil
	}
	h.runner.metrics.limited.WithLabelValues(limitReads).Inc()
	waiting, cancel := context.WithTimeout(ctx, h.untilExpired())
	defer cancel()
	if h.read.await(waiting, resultCopies*size) == nil {
		return nil
	}
	return cmp.Or(ctx.Err(), h.startable(h.entry()), errNoRoom)
}

func (h *handler) readFile(ctx context.Context, c *events.FileRead) (result events.Result, err error) {
	length := int64(events.MaxFileChunk)
	if c.Length != nil {
		length = *c.Length
	}
	result.Sandbox, err = h.inspect(ctx, c.Target(), length, func(ctx context.Context, box guest.Box) error {
		content, size, err := box.ReadFile(ctx, c.Path, c.Offset, length)
		if err == nil {
			result.File = &events.File{Content: content, Size: size}
		}
		return err
	})
	return result, err
}

func (h *handler) listFiles(ctx context.Context, c *events.FileList) (result events.Result, err error) {
	result.Sandbox, err = h.inspect(ctx, c.Target(), events.MaxFileChunk, func(ctx context.Context, box guest.Box) error {
		files, truncated, err := box.ListFiles(ctx, c.Path)
		if err == nil {
			result.Files, result.FilesTruncated = append([]events.FileInfo{}, files...), truncated
		}
		return err
	})
	return result, err
}

const sampleTimeout = 5 * time.Second

// sample answers with null metrics whatever the sandbox or its provider does.
func (h *handler) sample(ctx context.Context, c *events.Metrics) (result events.Result, err error) {
	route, err := h.sessions.Route(ctx, c.Target(), false)
	if refusal, ok := errors.AsType[*events.Error](err); err != nil && (!ok || !refusal.Retryable) {
		return result, err
	}
	result.Metrics.Asked = true
	if err == nil {
		callCtx, cancel := context.WithTimeout(ctx, sampleTimeout)
		defer cancel()
		var sample events.Sample
		if sample, err = route.Box.Sample(callCtx); err == nil {
			result.Sandbox, result.Metrics.Sample = route.Binding.Describe(), &sample
		}
	}
	if err != nil {
		h.log().Warn("could not sample a sandbox's load", "error", err)
	}
	return result, nil
}
