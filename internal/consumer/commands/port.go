package commands

import (
	"context"
	"errors"
	"time"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/guest"
	"github.com/sandmeter/sandmeter/internal/providers"
)

const portTimeout = 15 * time.Second

func (h *handler) port(ctx context.Context, c *events.Port) (result events.Result, err error) {
	result.Sandbox, err = h.inspect(ctx, c.Target(), 0, func(ctx context.Context, box guest.Box) error {
		opener, offered := box.Provider.(providers.PortOpener)
		if !offered {
			return events.Errorf(events.CodeInvalidCommand, "port is not offered by %s", box.Provider.Name())
		}
		callCtx, cancel := context.WithTimeout(ctx, portTimeout)
		defer cancel()
		opened, err := opener.OpenPort(callCtx, box.ID, c.Port)
		switch {
		case errors.Is(err, providers.ErrInvalid), errors.Is(err, providers.ErrUnsupported):
			return events.Errorf(events.CodeInvalidCommand, "port %d cannot be opened: %v", c.Port, err)
		case err == nil:
			result.Port = &opened
		}
		return err
	})
	return result, err
}
