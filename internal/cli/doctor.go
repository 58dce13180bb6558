package cli

import (
	"context"
	"os"

	"github.com/sandmeter/sandmeter/internal/cli/doctor"
	"github.com/sandmeter/sandmeter/internal/consumer"
)

type doctorVerb struct {
	Live bool `help:"Also try a short-lived sandbox at each provider, and report how it behaves. Each is billed for a minute or two."`
	homeFlag
	DatabaseURL string          `env:"DATABASE_URL" placeholder:"URL" help:"Postgres database that holds the ledger."`
	Consumer    consumer.Config `embed:""`
}

func (v doctorVerb) Run(ctx context.Context) error {
	cfg := doctor.Config{Consumer: v.Consumer, DatabaseURL: v.DatabaseURL, Live: v.Live}
	var err error
	if cfg.Up, err = v.up(); err != nil && v.Consumer.NATS.URL == "" && v.DatabaseURL == "" {
		return err
	}
	if v.Live {
		defer context.AfterFunc(ctx, func() { note("destroying what was made; another Ctrl-C would leave it behind") })()
	}
	if !doctor.Run(ctx, cfg, os.Stdout) {
		return exit{1, ctx.Err()}
	}
	return nil
}
