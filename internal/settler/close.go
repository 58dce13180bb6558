package settler

import (
	"context"
	"fmt"
	"log/slog"
	"os"
	"time"

	"github.com/alecthomas/kong"

	"github.com/sandmeter/sandmeter/internal/ledger"
	"github.com/sandmeter/sandmeter/internal/settler/finance"
	"github.com/sandmeter/sandmeter/internal/settler/settle"
)

type closeVerb struct {
	Month verbatim `required:"" placeholder:"YYYY-MM" help:"The UTC month."`
	Apply bool     `help:"Close it, for good. Without this, its statement is only shown."`
	authorFlag
}

func (v closeVerb) Run(ctx context.Context, parsed *kong.Context, cfg settle.Config, log *slog.Logger) error {
	month, err := finance.ParsePeriod(string(v.Month), "", "", time.Now())
	if err != nil {
		return err
	}
	d, err := openFor(ctx, v.Apply, parsed, cfg, log)
	if err != nil {
		return err
	}
	defer d.close()
	if !v.Apply {
		return d.ledger.Read(ctx, func(snapshot *ledger.Snapshot) error { return previewClose(ctx, d, snapshot, month) })
	}
	c, err := finance.Close(ctx, d.ledger, d.stream, month, v.author())
	if err != nil {
		return err
	}
	if c.Closed != nil {
		fmt.Printf("Nothing posted: %s\n", c.Summary())
	} else {
		fmt.Printf("Closed %s: %s\n", month, c.Summary())
	}
	d.awaitLedger(ctx)
	return nil
}

func previewClose(ctx context.Context, d *connections, snapshot *ledger.Snapshot, month finance.Period) error {
	c, err := finance.PlanClose(ctx, snapshot, d.stream, month)
	if err != nil {
		return err
	}
	statement := finance.Report{Period: month, Statement: true, By: ledger.ByUser(), Format: finance.FormatTable}
	if _, err := statement.Write(ctx, snapshot, os.Stdout); err != nil {
		return err
	}
	switch {
	case c.Closed != nil:
		fmt.Printf("\n%s\n", c.Summary())
		warnings, err := d.warnings(ctx, snapshot, statement.Selection())
		remark("warning", warnings)
		return err
	case len(c.Obstacles) > 0:
		fmt.Printf("\nNothing was posted, and %s cannot be closed yet. It has %s\n", month, c.Summary())
		remark("warning", c.Obstacles)
	default:
		fmt.Printf("\nNothing was posted. Add --apply to close %s with %s\n", month, c.Summary())
	}
	return nil
}
