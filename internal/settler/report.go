package settler

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"os"
	"slices"
	"time"

	"github.com/alecthomas/kong"
	"golang.org/x/term"

	"github.com/sandmeter/sandmeter/internal/ledger"
	"github.com/sandmeter/sandmeter/internal/settler/finance"
	"github.com/sandmeter/sandmeter/internal/settler/settle"
)

type reportVerb struct {
	Statement verbatim `placeholder:"YYYY-MM" help:"That month's statement, to invoice from. Until the month is closed it is a draft."`
	Month     verbatim `placeholder:"YYYY-MM" help:"UTC month. With no statement, month or days, the current one."`
	From      verbatim `placeholder:"YYYY-MM-DD" help:"First UTC day, included."`
	To        verbatim `placeholder:"YYYY-MM-DD" help:"Last UTC day, included."`
	User      verbatim `placeholder:"ID" help:"Only this user."`
	Label     []string `sep:"none" placeholder:"KEY=VALUE" help:"Only entries with this label. May be repeated."`
	By        string   `placeholder:"user" help:"One row for each user, provider, day, sandbox, session, kind, period or label:KEY. Join several with commas."`
	Basis     choice   `default:"booked" enum:"booked,usage" help:"Place entries by when they were booked, or by when the usage happened: ${enum}."`
	Cents     bool     `help:"Add amount_cents. Each value of the first grouping is rounded once, and its rows add up to that."`
	Format    choice   `default:"table" enum:"table,csv,json,xlsx,focus" help:"One of ${enum}. focus is CSV with FOCUS 1.4's columns and a row for each entry."`
	Issuer    string   `placeholder:"Sandmeter" help:"Who sends the invoices, for FOCUS's InvoiceIssuerName."`
	Strict    bool     `help:"Exit 1 if there is any warning."`
}

func (v reportVerb) period() (finance.Period, error) {
	switch {
	case v.Statement == "":
		return finance.ParsePeriod(string(v.Month), string(v.From), string(v.To), time.Now())
	case v.Month+v.From+v.To != "" || ledger.Basis(v.Basis) != ledger.BasisBooked:
		return finance.Period{}, errors.New("--statement fixes which entries are reported, so it takes no --month, --from, --to or --basis")
	}
	return finance.ParseMonth("--statement", string(v.Statement))
}

func (v reportVerb) report() (finance.Report, error) {
	period, periodErr := v.period()
	by, byErr := ledger.ParseGrouping(cmp.Or(v.By, "user"))
	labels, labelErr := parseLabels(v.Label)
	r := finance.Report{
		Period: period, Basis: ledger.Basis(v.Basis), Statement: v.Statement != "", User: string(v.User), Labels: map[string]*string{},
		By: by, Cents: v.Cents, Format: finance.Format(v.Format), Issuer: v.Issuer,
	}
	for key, value := range labels {
		r.Labels[key] = &value
	}
	var formatErr error
	switch {
	case r.Format == finance.FormatXLSX && term.IsTerminal(int(os.Stdout.Fd())):
		formatErr = errors.New("a workbook cannot be shown on a terminal; add > report.xlsx")
	case r.Format == finance.FormatFOCUS && r.Cents:
		formatErr = errors.New("a FOCUS export has each entry's exact amount, so it takes no --cents")
	}
	return r, errors.Join(periodErr, byErr, labelErr, formatErr)
}

func (v reportVerb) Run(ctx context.Context, parsed *kong.Context, cfg settle.Config, log *slog.Logger) error {
	report, err := v.report()
	if err != nil {
		return err
	}
	if v.By != "" && report.Format == finance.FormatFOCUS {
		remark("note", []string{"A FOCUS export has a row for each entry, so --by changes nothing."})
	}
	d, err := openToRead(ctx, parsed, cfg, log)
	if err != nil {
		return err
	}
	defer d.close()
	return d.ledger.Read(ctx, func(snapshot *ledger.Snapshot) error {
		slips, err := report.CheckLabels(ctx, snapshot)
		if err != nil {
			return err
		}
		unknownUser, err := report.CheckUser(ctx, snapshot)
		if err != nil {
			return err
		}
		warnings, err := d.warnings(ctx, snapshot, report.Selection())
		if err != nil {
			return err
		}
		report.Warnings = slices.Concat(warnings, slips, unknownUser)
		sum, err := report.Write(ctx, snapshot, os.Stdout)
		if err != nil {
			return err
		}
		// Last, where a long table cannot scroll them away.
		remark("note", report.Notes(sum))
		remark("warning", report.Warnings)
		if v.Strict && len(report.Warnings) > 0 {
			return errors.New("there are warnings, and --strict was given")
		}
		return nil
	})
}
