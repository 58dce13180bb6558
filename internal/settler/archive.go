package settler

import (
	"context"
	"fmt"
	"os"
	"time"

	"github.com/sandmeter/sandmeter/internal/ledger"
	"github.com/sandmeter/sandmeter/internal/settler/finance"
	"github.com/sandmeter/sandmeter/internal/settler/settle"
)

type archiveVerb struct{}

// Run needs no NATS, since losing it is one reason to make an archive.
func (archiveVerb) Run(ctx context.Context, cfg settle.Config) error {
	l, err := ledger.Open(ctx, cfg.DatabaseURL)
	if err != nil {
		return err
	}
	defer l.Close()
	// Asked first, so that a warning errs on the side of caution.
	var warnings []string
	err = l.Read(ctx, func(snapshot *ledger.Snapshot) (err error) {
		warnings, err = finance.Warnings(ctx, snapshot, finance.AllTime(), nil, time.Now())
		return err
	})
	if err != nil {
		return err
	}
	count, err := settle.Archive(ctx, l, os.Stdout)
	if err != nil {
		return err
	}
	fmt.Fprintf(os.Stderr, "Archived %d events.\n", count)
	remark("warning", warnings)
	return nil
}
