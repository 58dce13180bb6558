package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/sandmeter/sandmeter/internal/consumer/store"
	"github.com/sandmeter/sandmeter/internal/providers/registry"
	"github.com/sandmeter/sandmeter/internal/streams"
)

type providerVerb struct {
	homeFlag
	NATS streams.Config `embed:"" group:"NATS"`

	Status statusVerb `cmd:"" default:"1" help:"Show which providers are drained."`
	Drain  drainVerb  `cmd:"" help:"Keep new sessions away from a provider. Open sessions stay."`
	Enable enableVerb `cmd:"" help:"Let new sessions use a provider again."`
	Break  breakVerb  `cmd:"" help:"Start an outage of a stand-in of the running 'sandmeter up', to try the fallback."`
	Mend   mendVerb   `cmd:"" help:"End a stand-in's outage."`
}

type (
	statusVerb struct{}
	drainVerb  struct {
		Name string `arg:"" help:"The provider, such as miosa."`
	}
	enableVerb drainVerb
	breakVerb  drainVerb
	mendVerb   drainVerb
)

func (statusVerb) Run(ctx context.Context, p *providerVerb) error {
	return p.with(ctx, printSwitches)
}

func (v drainVerb) Run(ctx context.Context, p *providerVerb) error { return p.set(ctx, v.Name, true) }

func (v enableVerb) Run(ctx context.Context, p *providerVerb) error { return p.set(ctx, v.Name, false) }

func (v breakVerb) Run(ctx context.Context, p *providerVerb) error {
	return p.setOutage(ctx, v.Name, true)
}

func (v mendVerb) Run(ctx context.Context, p *providerVerb) error {
	return p.setOutage(ctx, v.Name, false)
}

func providerNamed(name string) (string, error) {
	if name = strings.ToLower(name); !slices.Contains(registry.Names(), name) {
		return "", fmt.Errorf("the provider must be %s, got %q", strings.Join(registry.Names(), " or "), name)
	}
	return name, nil
}

func (p *providerVerb) setOutage(ctx context.Context, name string, broken bool) error {
	name, err := providerNamed(name)
	if err != nil {
		return exit{code: exitUsage, cause: err}
	}
	up, err := p.up()
	if up == nil {
		return cmp.Or(err, errors.New("no `sandmeter up` is running, and only its stand-ins can be broken; start one, or set SANDMETER_HOME"))
	}
	limited, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	if err := up.SetOutage(limited, name, broken); err != nil {
		return err
	}
	if broken {
		fmt.Printf("Broke %s: its stand-in refuses every connection, while its sandboxes run on.\nEnd the outage with `sandmeter provider mend %[1]s`.\n", name)
		return nil
	}
	// Writing the switch again makes the consumer try the provider without waiting for its breaker.
	p.NATS = up.NATS()
	return p.with(ctx, func(ctx context.Context, js jetstream.JetStream) error {
		switches := store.OpenSwitches(js)
		sw, err := switches.Read(ctx, name)
		switch {
		case err != nil:
			return err
		case sw.Drained:
			fmt.Printf("Mended %s. It is still drained; use `sandmeter provider enable %[1]s`.\n", name)
			return nil
		}
		if err = switches.SetDrained(ctx, name, false); err == nil {
			fmt.Printf("Mended %s. New sessions can use it again within 5 s.\n", name)
		}
		return err
	})
}

func (p *providerVerb) set(ctx context.Context, name string, drained bool) error {
	name, err := providerNamed(name)
	if err != nil {
		return exit{code: exitUsage, cause: err}
	}
	return p.with(ctx, func(ctx context.Context, js jetstream.JetStream) error {
		if err := store.OpenSwitches(js).SetDrained(ctx, name, drained); err != nil {
			return err
		}
		if drained {
			fmt.Printf("Drained %s. Within 5 s, new sessions go to its fallback instead, or are refused if FALLBACKS gives it none.\n"+
				"Open sessions stay, and its sandboxes are still metered, paused and terminated.\n\n", name)
		} else {
			fmt.Printf("Enabled %s. Every consumer uses it again within 5 s.\n\n", name)
		}
		return printSwitches(ctx, js)
	})
}

// with connects as a consumer would, since the switches are in a consumer's bucket.
func (p *providerVerb) with(ctx context.Context, use func(context.Context, jetstream.JetStream) error) error {
	cfg := p.NATS
	if cfg.URL == "" {
		up, err := p.up()
		if up == nil {
			return cmp.Or(err, errors.New("set NATS_URL to the deployment's NATS, or start `sandmeter up`"))
		}
		cfg = up.NATS()
	}
	nc, err := streams.Connect(cfg, streams.RoleConsumer, slog.New(slog.DiscardHandler))
	if err != nil {
		return err
	}
	defer nc.Close()
	js, err := jetstream.New(nc)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, 2*streams.CallTimeout)
	defer cancel()
	if _, err = js.Stream(ctx, streams.BucketStream(streams.BucketIndex)); err == nil {
		err = use(ctx, js)
	}
	switch {
	case errors.Is(err, jetstream.ErrStreamNotFound):
		return fmt.Errorf("no consumer has ever used the NATS at %s; check NATS_URL, or start the consumer", cfg.Hosts())
	case err != nil && errors.Is(nc.LastError(), nats.ErrPermissionViolation):
		return errors.New("this NATS user may not use the providers' switches; use the consumer's credentials")
	}
	return err
}

func printSwitches(ctx context.Context, js jetstream.JetStream) error {
	for _, name := range registry.Names() {
		sw, err := store.OpenSwitches(js).Read(ctx, name)
		if err != nil {
			return err
		}
		state := "enabled"
		if sw.Drained {
			state = "drained"
		}
		if !sw.Changed.IsZero() {
			state += " since " + sw.Changed.UTC().Format(time.DateTime) + " UTC"
		}
		fmt.Printf("%-6s %s\n", name, state)
	}
	return nil
}
