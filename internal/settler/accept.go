package settler

import (
	"context"
	"errors"
	"fmt"
	"log/slog"

	"github.com/sandmeter/sandmeter/internal/settler/finance"
	"github.com/sandmeter/sandmeter/internal/settler/settle"
)

// maxListed keeps a flood of warnings from filling the screen.
const maxListed = 20

type acceptVerb struct {
	Sandbox  verbatim `placeholder:"ID" help:"Accept this sandbox's gaps, and any true-up that came after its repricing."`
	Rejected bool     `help:"Accept the events that have been rejected so far."`
	Import   bool     `help:"Accept that the unfinished imports will stay so."`
	Reason   verbatim `required:"" placeholder:"TEXT" help:"What was done about it. It is kept in ledger.acceptances."`
	authorFlag
}

func (v acceptVerb) Run(ctx context.Context, cfg settle.Config, log *slog.Logger) error {
	which := finance.Acceptable{Sandbox: string(v.Sandbox), Rejected: v.Rejected, Imports: v.Import}
	if which == (finance.Acceptable{}) {
		return errors.New("say what to accept: --sandbox ID, --rejected or --import")
	}
	d, err := openToPost(ctx, cfg, log)
	if err != nil {
		return err
	}
	defer d.close()
	// A running settler gets a moment, so that what was imported just now can be accepted.
	running, err := d.stream.Await(ctx, d.ledger)
	if err != nil {
		return err
	}
	accepted, err := finance.Accept(ctx, d.ledger, d.stream, which, string(v.Reason), v.author())
	if err != nil {
		return err
	}
	if len(accepted) == 0 {
		fmt.Println("Nothing posted: there is no such warning that has not been accepted.")
	}
	for _, w := range accepted[:min(len(accepted), maxListed)] {
		fmt.Printf("Accepted: %s.\n", w.Problem)
	}
	if more := len(accepted) - maxListed; more > 0 {
		fmt.Printf("Accepted %d more.\n", more)
	}
	if running {
		d.awaitLedger(ctx)
	} else {
		remark("warning", []string{"The ledger is behind, and may have more warnings to come. Check that the settler is running."})
	}
	return nil
}
