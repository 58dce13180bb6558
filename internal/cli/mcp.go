package cli

import (
	"context"
	"errors"

	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/sandmeter/sandmeter/client"
	"github.com/sandmeter/sandmeter/internal/cli/mcpserver"
	"github.com/sandmeter/sandmeter/internal/streams"
)

type mcpVerb struct {
	sessionFlags
	StandIns bool `group:"Options" help:"Serve even on stand-ins, where a model's commands run on this machine, as you."`
}

func (mcpVerb) Help() string {
	return `It finds or starts a stack as "run" does. No sandbox is woken until a tool needs one, and --budget covers all that this process spends. In a host's configuration:

    {"mcpServers": {"sandbox": {"command": "sandmeter", "args": ["mcp", "--budget", "2"], "env": {"E2B_API_KEY": "..."}}}}`
}

func (v mcpVerb) Run(ctx context.Context) error {
	options, err := v.options()
	if err != nil {
		return exit{exitUsage, err}
	}
	if !v.StandIns && v.onStandIns() {
		return exit{exitUsage, errors.New("these sandboxes are stand-ins, so a model's commands would run on this machine, as you, with nothing to contain them\n" +
			"Set MIOSA_API_KEY or E2B_API_KEY with no `sandmeter up` on stand-ins running, or NATS_URL of a deployment; or pass --stand-ins to allow it")}
	}
	server := mcpserver.New(v.userID(), options)
	d, err := v.dial(ctx, streams.RoleAgent, client.WithObserver(server.Observe))
	if err != nil {
		return err
	}
	defer d.close(ctx)
	if !v.StandIns && d.stay != nil && d.stay.StandIns != nil {
		return exit{exitUsage, errors.New("a `sandmeter up` on stand-ins has just started; stop it, or pass --stand-ins")}
	}
	v.noteStandIns(d)
	err = server.Serve(ctx, d.client, &mcp.StdioTransport{})
	limit, cancel := context.WithTimeout(context.WithoutCancel(ctx), releaseLimit)
	defer cancel()
	noteCost(server.Release(limit))
	if ctx.Err() != nil {
		return nil // a signal is how hosts end a server
	}
	return err
}

// onStandIns says where dial would lead. Of a NATS_URL it can tell only if that is the local `up`'s.
func (f stackFlags) onStandIns() bool {
	up, _ := f.up() // dial reports a data folder that cannot be read
	switch {
	case f.Consumer.NATS.URL != "":
		return up != nil && up.StandIns != nil && up.NATS().Hosts() == f.Consumer.NATS.Hosts()
	case up != nil:
		return up.StandIns != nil
	}
	return len(f.Consumer.Providers()) == 0
}
