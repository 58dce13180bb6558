package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/sandmeter/sandmeter/client/shell"
	"github.com/sandmeter/sandmeter/internal/consumer"
	"github.com/sandmeter/sandmeter/internal/ops"
	"github.com/sandmeter/sandmeter/internal/providers/registry"
	"github.com/sandmeter/sandmeter/internal/stack"
)

type homeFlag struct {
	Home string `env:"SANDMETER_HOME" placeholder:"DIR" help:"Folder of the local stack's data. By default ~/.local/share/sandmeter."`
}

// up gives the running `sandmeter up`, or nil.
func (f homeFlag) up() (*stack.Running, error) {
	home, err := stack.FindHome(f.Home)
	if err != nil {
		return nil, nil //nolint:nilerr // without a home there is no `up`
	}
	return home.Up()
}

// stackFlags describe the stack that a verb may start.
type stackFlags struct {
	homeFlag
	Consumer consumer.Config `embed:""`
	Log      ops.LogConfig   `embed:""`
}

func (f stackFlags) config() (stack.Config, error) {
	home, err := stack.FindHome(f.Home)
	return stack.Config{Home: home, Consumer: f.Consumer, Log: f.Log}, err
}

type upVerb struct {
	stackFlags
	Ports    stack.Ports `embed:""`
	WebToken string      `env:"WEB_TOKEN" placeholder:"TOKEN" help:"Password of the finance page. By default it has none."`
	Verbose  bool        `short:"v" help:"Show the log, as well as writing it to its file."`
}

func (v upVerb) Run(ctx context.Context) error {
	cfg, err := v.config()
	if err != nil {
		return err
	}
	if cfg.Ports, cfg.WebToken = v.Ports, v.WebToken; v.Verbose {
		cfg.Echo = os.Stderr
	}
	fmt.Println("Starting NATS, Postgres, the consumer and the settler...")
	s, err := stack.Start(ctx, cfg)
	if err != nil {
		return err
	}
	fmt.Print(v.welcome(&s.Running))
	select {
	case <-ctx.Done():
	case err = <-s.Failed():
	}
	fmt.Println("\nPausing idle sandboxes and stopping...")
	left, stopErr := s.Stop(ctx)
	for _, sandbox := range left {
		note("%s", sandbox)
	}
	if err = errors.Join(err, stopErr); err == nil {
		fmt.Println("Stopped. The data is kept for the next `sandmeter up`.")
	}
	return err
}

func (v upVerb) welcome(r *stack.Running) string {
	var b strings.Builder
	if r.StandIns != nil {
		b.WriteString(`
Sandmeter is up, on stand-ins for MIOSA, E2B and PostHog. Nothing is billed, and nothing
is isolated: a "sandbox" is a folder on this machine, and its commands run as you.
Set MIOSA_API_KEY or E2B_API_KEY to use real providers, with a ledger of their own.
`)
	} else {
		fmt.Fprintf(&b, "\nSandmeter is up, on real sandboxes from %s. Your account is billed for them.\nThey are marked as deployment %q.\n", titles(r.Providers), r.Deployment)
		if v.Consumer.Deployment != "" {
			b.WriteString("No other deployment on the account may have that name; unset DEPLOYMENT to get a unique one.\n")
		}
	}
	fmt.Fprintf(&b, "\n  NATS_URL=%s\n  DATABASE_URL=%s\n\n  Finance page  %s\n  Metrics       %s\n  Data          %s\n  Log           %s\n",
		r.NATSURL, r.DatabaseURL, r.FinanceURL, r.MetricsURL, r.Dir, r.LogFile())
	b.WriteString("\nTry, in another terminal:\n\n")
	if v.Home != "" {
		fmt.Fprintf(&b, "  export SANDMETER_HOME=%s\n", shell.Quote(filepath.Dir(r.Dir)))
	}
	fmt.Fprintf(&b, "  sandmeter run -- uname -a\n  sandmeter shell\n  sandmeter doctor\n  . %s && settler report --by provider\n\n", shell.Quote(r.EnvFile()))
	if url := v.Consumer.NATS.URL; url != "" && url != r.NATSURL {
		b.WriteString("NATS_URL names another server. This stack ignores it; `run` and `shell` do not.\n")
	}
	return b.String() + "Press Ctrl-C to stop.\n"
}

// titles writes providers' names as prose.
func titles(providers []string) string {
	var list []string
	for _, name := range providers {
		list = append(list, registry.Title(name))
	}
	return strings.Join(list, " and ")
}

// hostVerb is the stack that run and shell start when they find none.
type hostVerb struct{}

func (hostVerb) Run(ctx context.Context) error { return stack.Host(ctx, os.Stdin, os.Stdout) }
