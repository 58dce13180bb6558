package settler

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"os"
	"time"

	"github.com/alecthomas/kong"

	"github.com/sandmeter/sandmeter/internal/ledger"
	"github.com/sandmeter/sandmeter/internal/settler/finance"
	"github.com/sandmeter/sandmeter/internal/settler/settle"
)

type reportVerb struct {
	Month  verbatim       `placeholder:"YYYY-MM" help:"UTC month. With no month or days, the current one."`
	From   verbatim       `placeholder:"YYYY-MM-DD" help:"First UTC day, included."`
	To     verbatim       `placeholder:"YYYY-MM-DD" help:"Last UTC day, included."`
	User   verbatim       `placeholder:"ID" help:"Only this user."`
	By     string         `placeholder:"user" help:"One row for each user, provider, day, sandbox, session, kind, period or label:KEY."`
	Basis  ledger.Basis   `default:"booked" enum:"booked,usage" help:"Place entries by when they were booked, or by when the usage happened: ${enum}."`
	Format finance.Format `default:"table" enum:"table,csv,json,focus" help:"One of ${enum}. focus is CSV with FOCUS 1.4's columns and a row for each entry."`
	Issuer string         `placeholder:"Sandmeter" help:"Who sends the invoices, for FOCUS's InvoiceIssuerName."`
}

func (v reportVerb) Run(ctx context.Context, parsed *kong.Context, cfg settle.Config, log *slog.Logger) error {
	period, periodErr := finance.ParsePeriod(string(v.Month), string(v.From), string(v.To), time.Now())
	by, byErr := ledger.ParseGrouping(cmp.Or(v.By, "user"))
	if err := errors.Join(periodErr, byErr); err != nil {
		return err
	}
	if v.By != "" && v.Format == finance.FormatFOCUS {
		remark("note", []string{"A FOCUS export has a row for each entry, so --by changes nothing."})
	}
	d, err := openToRead(ctx, parsed, cfg, log)
	if err != nil {
		return err
	}
	defer d.close()
	report := finance.Report{Period: period, Basis: v.Basis, User: string(v.User), By: by, Format: v.Format, Issuer: v.Issuer}
	return d.ledger.Read(ctx, func(books *ledger.Books) error {
		warnings, err := d.warnings(ctx, books, period.Select(v.Basis))
		if err != nil {
			return err
		}
		sum, err := report.Write(ctx, books, os.Stdout)
		if err != nil {
			return err
		}
		// Last, where a long table cannot scroll them away.
		remark("note", report.Notes(sum))
		remark("warning", warnings)
		return nil
	})
}
