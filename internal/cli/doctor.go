package cli

import (
	"context"
	"os"

	"github.com/sandmeter/sandmeter/internal/consumer"
	"github.com/sandmeter/sandmeter/internal/doctor"
)

type doctorVerb struct {
	Live bool `help:"Also try a short-lived sandbox at each provider, and report how it behaves. This costs about a cent."`
	homeFlag
	DatabaseURL string          `env:"DATABASE_URL" placeholder:"URL" help:"Postgres database that holds the ledger."`
	Consumer    consumer.Config `embed:""`
}

func (v doctorVerb) Run(ctx context.Context) error {
	cfg := doctor.Config{Consumer: v.Consumer, DatabaseURL: v.DatabaseURL, Live: v.Live}
	var err error
	if v.Consumer.NATS.URL == "" && v.DatabaseURL == "" {
		if cfg.Up, err = v.up(); err != nil {
			return err
		}
	}
	if !doctor.Run(ctx, cfg, os.Stdout) {
		return exit{1, ctx.Err()}
	}
	return nil
}
