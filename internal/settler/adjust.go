package settler

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"strings"
	"time"

	"github.com/alecthomas/kong"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/ledger"
	"github.com/sandmeter/sandmeter/internal/settler/finance"
	"github.com/sandmeter/sandmeter/internal/settler/settle"
	"github.com/sandmeter/sandmeter/internal/sheet"
)

type adjustVerb struct {
	ID      verbatim `group:"One adjustment" placeholder:"ID" help:"Your own name for it, such as a ticket's. Required."`
	User    verbatim `group:"One adjustment" placeholder:"ID" help:"Who is credited or charged. Required."`
	USD     verbatim `group:"One adjustment" name:"usd" placeholder:"AMOUNT" help:"Dollars, with at most six decimals. Negative is a credit. Required."`
	Reason  verbatim `group:"One adjustment" placeholder:"TEXT" help:"Why. It is kept in the ledger and shown in exports. Required."`
	Label   []string `group:"One adjustment" sep:"none" placeholder:"KEY=VALUE" help:"A label, so that reports by label count it. May be repeated."`
	Session verbatim `group:"One adjustment" placeholder:"ID" help:"The session that it concerns."`
	For     verbatim `group:"One adjustment" placeholder:"YYYY-MM[-DD]" help:"The UTC month or day that it is for. It is still booked now."`

	File     verbatim `group:"A spreadsheet of them" placeholder:"FILE" help:"CSV or XLSX with the columns id, user, usd and reason, and optionally for, session and label:KEY."`
	Apply    bool     `group:"A spreadsheet of them" help:"Post all its rows, or none. Without it, they are only shown."`
	AllowNew bool     `group:"A spreadsheet of them" help:"Post them even if they name users, labels or sessions that the ledger has not seen."`

	authorFlag
}

// Validate wants either a file or the flags of one adjustment. Kong calls it.
func (v adjustVerb) Validate() error {
	var missing, present []string
	for _, flag := range []struct {
		name            string
		given, required bool
	}{
		{name: "--id", given: v.ID != "", required: true}, {name: "--user", given: v.User != "", required: true},
		{name: "--usd", given: v.USD != "", required: true}, {name: "--reason", given: v.Reason != "", required: true},
		{name: "--label", given: v.Label != nil}, {name: "--session", given: v.Session != ""}, {name: "--for", given: v.For != ""},
	} {
		if flag.given {
			present = append(present, flag.name)
		} else if flag.required {
			missing = append(missing, flag.name)
		}
	}
	switch {
	case v.File != "" && present != nil:
		return fmt.Errorf("--file cannot be used with %s; give the file a column for that", strings.Join(present, ", "))
	case v.File == "" && missing != nil:
		return fmt.Errorf("missing flags: %s; or give --file", strings.Join(missing, ", "))
	}
	return v.authorFlag.Validate()
}

func (v adjustVerb) Run(ctx context.Context, parsed *kong.Context, cfg settle.Config, log *slog.Logger) error {
	if v.File != "" {
		return v.runFile(ctx, parsed, cfg, log)
	}
	return v.runOne(ctx, cfg, log)
}

func (v adjustVerb) adjustment() (events.Adjustment, error) {
	// A spreadsheet's cell loses the space around it, and the same ticket must not be posted once by each way.
	a := events.Adjustment{ID: strings.TrimSpace(string(v.ID)), UserID: string(v.User), Reason: string(v.Reason), SessionID: string(v.Session), Author: v.author()}
	var amountErr, labelErr error
	a.AmountMicros, amountErr = finance.ParseUSD(string(v.USD))
	a.Labels, labelErr = parseLabels(v.Label)
	periodErr := finance.SetPeriod(&a, "--for", string(v.For), time.Now())
	if err := errors.Join(amountErr, labelErr, periodErr); err != nil {
		return a, err
	}
	return a, finance.CheckAdjustment(a)
}

func (v adjustVerb) runOne(ctx context.Context, cfg settle.Config, log *slog.Logger) error {
	a, err := v.adjustment()
	if err != nil {
		return err
	}
	d, err := openToPost(ctx, cfg, log)
	if err != nil {
		return err
	}
	defer d.close()
	var doubts []string
	err = d.ledger.Read(ctx, func(snapshot *ledger.Snapshot) (err error) {
		doubts, err = finance.Doubts(ctx, snapshot, a)
		return err
	})
	// The stream takes an adjustment before any settler has made the ledger.
	if err != nil && !errors.Is(err, ledger.ErrNotMigrated) {
		return err
	}
	outcome, err := finance.Adjust(ctx, d.ledger, d.stream, a)
	if err != nil {
		return err
	}
	what := fmt.Sprintf("a charge of %s to %s", finance.Dollars(a.AmountMicros), a.UserID)
	if a.AmountMicros < 0 {
		what = fmt.Sprintf("a credit of %s to %s", finance.Dollars(-a.AmountMicros), a.UserID)
	}
	if !outcome.Posted[0] {
		fmt.Printf("Nothing posted: adjustment %s, %s, was already posted.\n", a.ID, what)
		return nil
	}
	fmt.Printf("Posted adjustment %s: %s.\n", a.ID, what)
	if outcome.Foreign {
		remark("warning", []string{finance.ForeignStream})
	}
	if doubts != nil {
		remark("warning", []string{strings.Join(doubts, " ") + " If that is a mistake, post the opposite amount under a new --id."})
	}
	return nil
}

func (v adjustVerb) runFile(ctx context.Context, parsed *kong.Context, cfg settle.Config, log *slog.Logger) error {
	content, err := sheet.ReadFile(string(v.File))
	if err != nil {
		return err
	}
	d, err := openFor(ctx, v.Apply, parsed, cfg, log)
	if err != nil {
		return err
	}
	defer d.close()
	var file *finance.AdjustmentFile
	err = d.ledger.Read(ctx, func(snapshot *ledger.Snapshot) (err error) {
		file, err = finance.ReadAdjustments(ctx, snapshot, d.stream, content, v.author())
		return err
	})
	if err != nil {
		return fmt.Errorf("%s: %w", v.File, err)
	}
	if err := file.WriteTable(os.Stdout); err != nil {
		return err
	}
	remark("note", file.Notes)
	remark("warning", file.Doubts)
	return v.postFile(ctx, d, file)
}

func (v adjustVerb) postFile(ctx context.Context, d *connections, file *finance.AdjustmentFile) error {
	switch {
	case len(file.Pending()) == 0:
		fmt.Println("\nNothing posted: every row was already posted.")
		return nil
	case !v.Apply:
		fmt.Printf("\nNothing was posted. Add --apply to post %s.\n", file.Summary())
		return nil
	case len(file.Doubts) > 0 && !v.AllowNew:
		return errors.New("nothing was posted, because of the warnings above. Mend the file, or add --allow-new if those names are right")
	}
	outcome, err := finance.Adjust(ctx, d.ledger, d.stream, file.Pending()...)
	if err != nil {
		return err
	}
	fmt.Printf("\nPosted %s.\n", file.Summary())
	if outcome.Foreign {
		remark("warning", []string{finance.ForeignStream})
	}
	return nil
}
