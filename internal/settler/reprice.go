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
	Rates    verbatim `required:"" placeholder:"FILE" help:"The right rates, as JSON, CSV or XLSX, like RATES_FILE."`
	From     verbatim `required:"" placeholder:"YYYY-MM-DD" help:"First UTC day of usage, included."`
	To       verbatim `required:"" placeholder:"YYYY-MM-DD" help:"Last UTC day of usage, included."`
	Provider verbatim `placeholder:"NAME" help:"Only this provider's usage."`
	Apply    bool     `help:"Post the adjustments, all or none. Without it, they are only shown."`
	authorFlag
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
	d, err := openFor(ctx, v.Apply, parsed, cfg, log)
	if err != nil {
		return err
	}
	defer d.close()
	repricing := finance.Repricing{Period: period, Rates: rates, Provider: strings.ToLower(string(v.Provider)), Author: v.author()}
	var plan *finance.Plan
	var warnings []string
	for again := true; again; again = errors.Is(err, finance.ErrOvertaken) {
		err = d.ledger.Read(ctx, func(snapshot *ledger.Snapshot) (err error) {
			if warnings, err = finance.UsageWarnings(ctx, snapshot, period.Select(ledger.BasisUsage), d.backlog(ctx, snapshot), time.Now()); err == nil {
				plan, err = repricing.Plan(ctx, snapshot, d.stream)
			}
			return err
		})
		if err == nil && v.Apply {
			err = plan.Apply(ctx, d.stream)
		}
	}
	if err != nil {
		return err
	}
	defer remark("warning", append(warnings, plan.Warnings()...))
	return v.print(plan)
}

func (v repriceVerb) print(plan *finance.Plan) error {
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
	if v.Apply {
		fmt.Printf("\nPosted %s.\n", plan.Summary())
	} else {
		fmt.Printf("\nNothing was posted. Add --apply to post %s.\n", plan.Summary())
	}
	return nil
}
