package settler

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"time"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/ledger"
	"github.com/sandmeter/sandmeter/internal/settler/finance"
	"github.com/sandmeter/sandmeter/internal/settler/settle"
)

type adjustVerb struct {
	ID      verbatim `required:"" placeholder:"ID" help:"Your own name for it, such as a ticket's: letters, digits, _ and -."`
	User    verbatim `required:"" placeholder:"ID" help:"Who is credited or charged."`
	USD     verbatim `required:"" name:"usd" placeholder:"AMOUNT" help:"Dollars, with at most six decimals. Negative is a credit."`
	Reason  verbatim `required:"" placeholder:"TEXT" help:"Why. It is kept in the ledger and shown in exports."`
	Label   []string `sep:"none" placeholder:"KEY=VALUE" help:"A label, so that reports by label count it. May be repeated."`
	Session verbatim `placeholder:"ID" help:"The session that it concerns."`
	For     verbatim `placeholder:"YYYY-MM[-DD]" help:"The UTC month or day that it is for. It is still booked now."`
	authorFlag
}

func (v adjustVerb) adjustment() (events.Adjustment, error) {
	amount, err := finance.ParseUSD(string(v.USD))
	if err != nil {
		return events.Adjustment{}, err
	}
	a := events.Adjustment{
		ID: string(v.ID), UserID: string(v.User), AmountMicros: amount, Reason: string(v.Reason), SessionID: string(v.Session), Author: v.author(),
	}
	if a.Labels, err = parseLabels(v.Label); err != nil {
		return a, err
	}
	if v.For != "" {
		period, err := finance.ParseMonthOrDay("--for", string(v.For))
		if err != nil {
			return a, err
		}
		if period.Start.After(time.Now().AddDate(1, 0, 0)) {
			return a, fmt.Errorf("--for %s is more than a year ahead", v.For)
		}
		a.From, a.To = period.Start, period.End
	}
	return a, finance.CheckAdjustment(a)
}

func parseLabels(pairs []string) (events.Labels, error) {
	labels := events.Labels{}
	for _, pair := range pairs {
		key, value, paired := strings.Cut(pair, "=")
		if !paired || key == "" {
			return nil, fmt.Errorf("--label must be KEY=VALUE, got %q", pair)
		}
		if _, repeated := labels[key]; repeated {
			return nil, fmt.Errorf("--label gives %q twice", key)
		}
		labels[key] = value
	}
	return labels, nil
}

func (v adjustVerb) Run(ctx context.Context, cfg settle.Config, log *slog.Logger) error {
	a, err := v.adjustment()
	if err != nil {
		return err
	}
	d, err := openToPost(ctx, cfg, log)
	if err != nil {
		return err
	}
	defer d.close()
	var known bool
	err = d.ledger.Read(ctx, func(books *ledger.Books) (err error) {
		known, err = books.HasUser(ctx, a.UserID)
		return err
	})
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
	if !known {
		remark("warning", []string{fmt.Sprintf("The ledger has no other entry for %q. If that is a mistake, post the opposite amount under a new --id.", a.UserID)})
	}
	return nil
}
