package settler

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"strings"
	"time"

	"github.com/sandmeter/sandmeter/internal/ledger"
	"github.com/sandmeter/sandmeter/internal/settler/finance"
	"github.com/sandmeter/sandmeter/internal/settler/settle"
	"github.com/sandmeter/sandmeter/internal/streams"
)

type replayVerb struct {
	Check bool `help:"Change nothing: name each sandbox whose rows are not what the stream gives, and exit 1 if there is one."`
}

const restoreAdvice = `put them back with "settler archive > events.jsonl" and "settler import events.jsonl"`

func (v replayVerb) Run(ctx context.Context, cfg settle.Config, log *slog.Logger) error {
	holdMemory()
	conn, err := settle.Connect(ctx, cfg, streams.RoleSettler, log)
	if err != nil {
		return err
	}
	defer conn.Close()
	if v.Check {
		return checkLedger(ctx, conn)
	}
	found, err := conn.Replay(ctx, showProgress())
	printDifferences(found.Comparison)
	switch {
	case errors.Is(err, ledger.ErrEventsLost):
		return fmt.Errorf("refusing to replay: %w (%d), and they would be dropped; %s, then replay", err, found.LostEvents, restoreAdvice)
	case err != nil && ctx.Err() != nil:
		return errors.New("the replay was interrupted; the ledger is whole")
	case err != nil:
		return err
	}
	fmt.Printf("Replayed %d messages. The ledger now matches the stream; differences mended: %d.\n", found.Messages, found.Total)
	return unmendable(found.StillChanged)
}

func checkLedger(ctx context.Context, conn *settle.Conn) error {
	found, err := conn.Check(ctx, showProgress())
	if err != nil {
		return err
	}
	printDifferences(found.Comparison)
	if found.Unsettled > 0 {
		fmt.Printf("Not compared: %d later messages, which the ledger has yet to take.\n", found.Unsettled)
	}
	switch {
	case found.LostEvents > 0:
		return fmt.Errorf("%w (%d); %s", ledger.ErrEventsLost, found.LostEvents, restoreAdvice)
	case found.Total > 0 && len(found.Changed) > 0:
		return fmt.Errorf(`the ledger differs from the stream (differences: %d), and %s; "settler replay" mends it`, found.Total, nameChanged(found.Changed))
	case len(found.Changed) > 0:
		return unmendable(found.Changed)
	case found.Total > 0:
		return fmt.Errorf(`the ledger differs from the stream (differences: %d); "settler replay" mends it`, found.Total)
	case found.Unsettled > 0:
		fmt.Printf("Checked %d of %d messages. The ledger matches the stream that far, and is behind it.\n", found.Messages, found.Messages+found.Unsettled)
	default:
		fmt.Printf("Checked %d messages. The ledger matches the stream.\n", found.Messages)
	}
	return nil
}

func nameChanged(changed []ledger.ChangedStatement) string {
	var months []string
	for _, c := range changed {
		months = append(months, c.Closed.Month.Format(finance.MonthLayout))
	}
	return "the statement for " + strings.Join(months, " and for ") + " has changed since it was closed"
}

// unmendable is the error for statements that differ although the ledger matches the stream, or nil if there are none.
func unmendable(changed []ledger.ChangedStatement) error {
	if len(changed) == 0 {
		return nil
	}
	return fmt.Errorf("%s, and the stream does not have the events that it was closed with; import a whole, unedited archive, into new servers if an event was changed", nameChanged(changed))
}

func printDifferences(c ledger.Comparison) {
	for _, s := range c.Changed {
		fmt.Printf("statement %s  %s\n", s.Closed.Month.Format(finance.MonthLayout), s)
	}
	for _, d := range c.Differences {
		fmt.Printf("%s  %s\n", d.Name, d.Detail)
	}
	if more := c.Total - int64(len(c.Differences)); more > 0 {
		fmt.Printf("and %d more\n", more)
	}
}

// showProgress writes whole lines, at most one a second, so that it reads the same in a log.
func showProgress() settle.Progress {
	var shown time.Time
	return func(done, total uint64) {
		if total > 0 && (done == total || time.Since(shown) >= time.Second) {
			shown = time.Now()
			fmt.Fprintf(os.Stderr, "read %d of %d messages (%d%%)\n", done, total, 100*done/total)
		}
	}
}
