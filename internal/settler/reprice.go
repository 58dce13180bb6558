package settler

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/alecthomas/kong"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/ledger"
	"github.com/sandmeter/sandmeter/internal/meter/ratesfile"
	"github.com/sandmeter/sandmeter/internal/settler/finance"
	"github.com/sandmeter/sandmeter/internal/settler/settle"
)

type repriceVerb struct {
	Rates    verbatim `required:"" placeholder:"FILE" help:"The right rates, in the format of RATES_FILE."`
	From     verbatim `required:"" placeholder:"YYYY-MM-DD" help:"First UTC day of usage, included."`
	To       verbatim `required:"" placeholder:"YYYY-MM-DD" help:"Last UTC day of usage, included."`
	Provider verbatim `placeholder:"NAME" help:"Only this provider's usage."`
	Apply    bool     `help:"Post the adjustments. Without it, they are only shown."`
}

func (v repriceVerb) Run(ctx context.Context, parsed *kong.Context, cfg settle.Config, log *slog.Logger) error {
	period, periodErr := finance.ParsePeriod("", string(v.From), string(v.To), time.Now())
	// The settler is built with no provider, so any but the wire format's own two has to be named.
	known := []string{events.E2B, events.MIOSA}
	if named := strings.ToLower(string(v.Provider)); named != "" && !slices.Contains(known, named) {
		known = append(known, named)
	}
	rates, ratesErr := ratesfile.Load(string(v.Rates), known)
	err := errors.Join(periodErr, ratesErr)
	if err != nil {
		return err
	}
	var d *desk
	if v.Apply {
		d, err = openToPost(ctx, cfg, log)
	} else {
		d, err = openToRead(ctx, parsed, cfg, log)
	}
	if err != nil {
		return err
	}
	defer d.close()
	var plan *finance.Plan
	var warnings []string
	err = d.ledger.Read(ctx, func(books *ledger.Books) error {
		warnings = d.warnings(ctx, books, period.Select(ledger.BasisUsage))
		plan, err = finance.Repricing{Period: period, Rates: rates, Provider: strings.ToLower(string(v.Provider))}.Plan(ctx, books, d.stream)
		return err
	})
	if err != nil {
		return err
	}
	defer remark("warning", append(warnings, plan.Warnings()...))
	return v.carryOut(ctx, plan, d.stream)
}

func (v repriceVerb) carryOut(ctx context.Context, plan *finance.Plan, stream *finance.Stream) error {
	usage := strings.TrimSpace(string(v.Provider) + " usage")
	switch {
	case plan.Entries == 0 && plan.Len() == 0:
		fmt.Printf("Nothing to post: there is no %s %s.\n", usage, plan.Period.During())
		return nil
	case plan.Len() == 0:
		fmt.Printf("Nothing to post: %s %s is already charged at these rates.\n", usage, plan.Period.During())
		return nil
	}
	if err := plan.WriteTable(os.Stdout); err != nil {
		return err
	}
	if !v.Apply {
		fmt.Printf("\nNothing was posted. Add --apply to post %s.\n", plan.Summary())
		return nil
	}
	posted, err := plan.Apply(ctx, stream)
	switch all := plan.Len(); {
	case err != nil:
		return fmt.Errorf("stopped with at least %d of %d adjustments posted; running it again posts only the rest: %w", posted, all, err)
	case posted < all:
		fmt.Printf("\nPosted %d of %s; another run had already posted the rest.\n", posted, plan.Summary())
	default:
		fmt.Printf("\nPosted %s.\n", plan.Summary())
	}
	return nil
}
