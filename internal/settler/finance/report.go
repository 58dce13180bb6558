package finance

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/xuri/excelize/v2"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/ledger"
)

// Format is how a report is written.
type Format string

// The formats.
const (
	FormatTable Format = "table"
	FormatCSV   Format = "csv"
	FormatJSON  Format = "json"
	FormatXLSX  Format = "xlsx"
	// FormatFOCUS has a row for each entry, and so takes no grouping.
	FormatFOCUS Format = "focus"
)

// Report is a question to the ledger and the form of its answer.
type Report struct {
	Period Period
	Basis  ledger.Basis
	// Statement asks for the statement of the month that Period is, or for its draft if the month is open.
	Statement bool
	// User, if set, is the only user reported on.
	User string
	// Labels, if any, are those that an entry must have. A nil value asks for entries without that label.
	Labels map[string]*string
	By     ledger.Grouping
	// Cents adds each row's amount as it is invoiced.
	Cents  bool
	Format Format
	// Issuer is who sends the invoices. Only FOCUS names one.
	Issuer string
	// Warnings are written into a workbook, which travels without the rest of the output.
	Warnings []string

	// closed is the statement, once Write has found that there is one.
	closed *ledger.Statement
}

// Summary is what a report added up to.
type Summary struct {
	Rows      int64
	RunningMS int64
	Amount    events.Micros
	// Earlier is the part of Amount that is for a month before the one it was booked in, or before the statement's.
	Earlier events.Micros
	// Cents is the sum of the rows as they are invoiced.
	Cents int64
	// Draft means that a statement was asked for, and the month is not closed.
	Draft bool
}

// errOverflow needs amounts in the trillions of dollars, which only a faulty event has.
var errOverflow = errors.New("the total is too large to be right; look in ledger.entries for an amount or running time that is far too high")

func (s *Summary) add(runningMS int64, amount, earlier events.Micros) error {
	if (s.Amount+amount > s.Amount) != (amount > 0) || (s.RunningMS+runningMS > s.RunningMS) != (runningMS > 0) {
		return errOverflow
	}
	s.Rows++
	s.RunningMS += runningMS
	s.Amount += amount
	s.Earlier += earlier
	return nil
}

func (s Summary) invoiced() events.Micros { return events.Micros(s.Cents) * events.Cent }

// Write streams the report to w, in memory that does not grow with it.
func (r Report) Write(ctx context.Context, snapshot *ledger.Snapshot, w io.Writer) (sum Summary, err error) {
	if r.Statement {
		var inOpening bool
		if r.closed, inOpening, err = FindStatement(ctx, snapshot, r.Period); err != nil {
			return sum, err
		}
		if inOpening {
			return sum, fmt.Errorf("%s: %w; --month shows what was booked in it", r.Period, ErrInOpening)
		}
		sum.Draft = r.closed == nil
	}
	var out subtotalWriter
	switch r.Format {
	case FormatFOCUS:
		err = r.writeFOCUS(ctx, snapshot, w, &sum)
		return sum, err
	case FormatCSV:
		out = newCSVReport(w, r)
	case FormatJSON:
		out = &jsonReport{out: bufio.NewWriter(w), columns: r.By.Columns(), figures: r.figures()}
	case FormatXLSX:
		file := excelize.NewFile()
		defer file.Close() //nolint:errcheck // this only removes its temporary files
		if out, err = newWorkbookReport(w, r, file); err != nil {
			return sum, fmt.Errorf("make a workbook: %w", err)
		}
	default:
		out = &tableReport{out: w, report: r}
	}
	err = snapshot.Subtotals(ctx, r.Selection(), r.By, func(s ledger.Subtotal) error {
		if err := sum.add(s.RunningMS, s.Amount, s.Earlier); err != nil {
			return err
		}
		sum.Cents += s.Cents
		return out.write(s)
	})
	if err != nil {
		return sum, err
	}
	return sum, out.end(sum)
}

// Notes is what the reader should know that the rows themselves do not say.
func (r Report) Notes(sum Summary) (notes []string) {
	if sum.Draft {
		notes = append(notes, fmt.Sprintf("This is a draft: %s is not closed, and may still change.", r.Period))
	}
	if sum.Rows == 0 && r.Format != FormatTable {
		notes = append(notes, r.empty())
	}
	if sum.Earlier != 0 && r.Basis == ledger.BasisBooked && !slices.Contains(r.By.Columns(), "period") {
		than := "it was booked in"
		if r.Statement {
			than = "the statement's"
		}
		notes = append(notes, fmt.Sprintf("%s of the total is for an earlier month than %s. --by period says which.", Dollars(sum.Earlier), than))
	}
	if rounding := sum.invoiced() - sum.Amount; r.Cents && rounding != 0 {
		notes = append(notes, fmt.Sprintf("In cents the rows come to %s, and exactly to %s: the rounding difference is %s.",
			Dollars(sum.invoiced()), Dollars(sum.Amount), Dollars(rounding)))
	}
	return notes
}

// Selection picks the entries that the report is of.
func (r Report) Selection() ledger.Selection {
	selection := r.Period.Select(r.Basis)
	selection.Statement, selection.User, selection.Labels = r.Statement, r.User, r.Labels
	return selection
}

// title says what the report is of.
func (r Report) title() string {
	switch {
	case r.closed != nil:
		return fmt.Sprintf("Statement for %s%s (UTC), closed on %s by %s", r.Period, r.filters(), r.closed.ClosedAt.UTC().Format(time.DateOnly), printable(r.closed.ClosedBy))
	case r.Statement:
		return fmt.Sprintf("Draft statement for %s%s (UTC)", r.Period, r.filters())
	}
	return "Charges " + r.scope()
}

func (r Report) scope() string {
	scope := "booked " + r.Period.During()
	switch {
	case r.Statement:
		scope = "in the statement for " + r.Period.String()
	case r.Basis == ledger.BasisUsage:
		scope = "for usage " + r.Period.During()
	}
	return scope + r.filters() + " (UTC)"
}

func (r Report) filters() string {
	var text strings.Builder
	if r.User != "" {
		text.WriteString(", for user " + printable(r.User))
	}
	for _, key := range slices.Sorted(maps.Keys(r.Labels)) {
		if value := r.Labels[key]; value != nil {
			text.WriteString(", with " + printable(key+"="+*value))
		} else {
			text.WriteString(", with no " + printable(key))
		}
	}
	return text.String()
}

func (r Report) empty() string { return "The period is empty: no entries " + r.scope() + "." }
