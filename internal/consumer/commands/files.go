package commands

import (
	"context"
	"errors"
	"time"

	"github.com/sandmeter/sandmeter/internal/consumer/sessions"
	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/guest"
)

// alter changes files, at most once.
func (h *handler) alter(ctx context.Context, c *events.InSandbox, change func(guest.Box) error) error {
	return h.attempts(ctx, c, false, func(_ start, route *sessions.Route) error {
		if route == nil {
			return unknown("the consumer that was carrying out this %s stopped; send it again under a new id if that is safe", h.op)
		}
		err := change(route.Box)
		if _, refused := errors.AsType[*events.Error](err); err == nil || refused || errors.Is(err, guest.ErrNotStarted) || ctx.Err() != nil {
			return err
		}
		return unknown("the %s may or may not have happened: %v", h.op, err)
	})
}

// inspect reads from the sandbox, which is safe to try again. It gives the sandbox that answered.
func (h *handler) inspect(ctx context.Context, c *events.InSandbox, read func(guest.Box) error) (*events.Sandbox, error) {
	var failed error
	for tries := 1; ; tries++ {
		route, err := h.route(ctx, c, tries, failed)
		if err != nil {
			return nil, err
		}
		room := h.runner.downloads[route.Binding.Provider]
		if err := room.Acquire(ctx, events.MaxFileChunk); err != nil {
			return nil, err
		}
		err = read(route.Box)
		room.Release(events.MaxFileChunk)
		if _, refused := errors.AsType[*events.Error](err); err == nil || refused {
			return route.Binding.Describe(), err
		}
		failed = err
		if err := h.beforeRetry(ctx, tries, failed); err != nil {
			return nil, err
		}
	}
}

func (h *handler) writeFile(ctx context.Context, c *events.FileWrite) (result events.Result, err error) {
	err = h.alter(ctx, c.Target(), func(box guest.Box) error {
		var mode *uint32
		if bits, given := c.Permissions(); given {
			mode = &bits
		}
		size, err := box.WriteFileMode(ctx, c.Path, c.Content, c.Offset, mode)
		if err == nil {
			result.File = &events.File{Size: size}
		}
		return err
	})
	return result, err
}

func (h *handler) removeFile(ctx context.Context, c *events.FileRemove) (events.Result, error) {
	return events.Result{}, h.alter(ctx, c.Target(), func(box guest.Box) error { return box.RemoveFile(ctx, c.Path) })
}

func (h *handler) readFile(ctx context.Context, c *events.FileRead) (result events.Result, err error) {
	length := int64(events.MaxFileChunk)
	if c.Length != nil {
		length = *c.Length
	}
	result.Sandbox, err = h.inspect(ctx, c.Target(), func(box guest.Box) error {
		content, size, err := box.ReadFile(ctx, c.Path, c.Offset, length)
		if err == nil {
			result.File = &events.File{Content: content, Size: size}
		}
		return err
	})
	return result, err
}

func (h *handler) listFiles(ctx context.Context, c *events.FileList) (result events.Result, err error) {
	result.Sandbox, err = h.inspect(ctx, c.Target(), func(box guest.Box) error {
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
