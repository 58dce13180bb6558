package cli

import (
	"context"
	"errors"
	"fmt"
	"log/slog"

	"github.com/nats-io/nats.go"

	"github.com/sandmeter/sandmeter/client"
	"github.com/sandmeter/sandmeter/internal/stack"
	"github.com/sandmeter/sandmeter/internal/streams"
)

// deployment is a verb's connection to wherever its commands are run.
type deployment struct {
	nc     *nats.Conn
	client *client.Client
	// stay is nil if NATS_URL named the deployment.
	stay *stack.Stay
}

// dial uses NATS_URL, else a running `up`, else the stack that commands share, which it starts if need be.
func (f stackFlags) dial(ctx context.Context, role streams.Role, options ...client.Option) (d *deployment, err error) {
	d = &deployment{}
	server := f.Consumer.NATS
	if server.URL == "" {
		cfg, err := f.config()
		if err != nil {
			return nil, err
		}
		if d.stay, err = stack.Join(ctx, cfg); err != nil {
			return nil, err
		}
		server = d.stay.NATS()
	}
	if d.nc, err = streams.Connect(server, role, slog.New(slog.DiscardHandler)); err != nil {
		d.close(ctx)
		return nil, fmt.Errorf("%w\nCheck NATS_URL, or unset it to use a stack on this machine", err)
	}
	d.client = client.New(d.nc, append(options, client.WithStartWithin(startWithin), client.WithPatience(max(startWithin, 2*f.Consumer.AcquireTimeout)))...)
	return d, nil
}

func (d *deployment) close(ctx context.Context) {
	d.nc.Close()
	if d.stay == nil {
		return
	}
	left, err := d.stay.Leave(ctx)
	for _, sandbox := range left {
		note("%s", sandbox)
	}
	if err != nil {
		note("%v", err)
	}
}

// errForbidden means that NATS's permissions refused something.
var errForbidden = errors.New("this NATS user may not do that")

// query is dial for a verb that opens no session. It gives errForbidden at once, where a refused request would only time out.
func (f stackFlags) query(ctx context.Context, role streams.Role, ask func(context.Context, *deployment) error) error {
	d, err := f.dial(ctx, role)
	if err != nil {
		return err
	}
	defer d.close(ctx)
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	d.nc.SetErrorHandler(func(_ *nats.Conn, _ *nats.Subscription, err error) {
		if errors.Is(err, nats.ErrPermissionViolation) {
			cancel(errForbidden)
		}
	})
	if err = ask(ctx, d); err != nil && errors.Is(context.Cause(ctx), errForbidden) {
		return errForbidden
	}
	return err
}
