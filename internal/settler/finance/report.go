package finance

import (
	"bufio"
	"context"
	"encoding/csv"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"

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
	// FormatFOCUS has a row for each entry, and so takes no grouping.
	FormatFOCUS Format = "focus"
)

// Report is a question to the ledger and the form of its answer.
type Report struct {
	Period Period
	Basis  ledger.Basis
	// User, if set, is the only user reported on.
	User   string
	By     ledger.Grouping
	Format Format
	// Issuer is who sends the invoices. Only FOCUS names one.
	Issuer string
}

// Summary is what a report added up to.
type Summary struct {
	Rows      int64
	RunningMS int64
	Amount    events.Micros
	// Earlier is the part of Amount that is for a month before the one it was booked in.
	Earlier events.Micros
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

// Write streams the report to w, in memory that does not grow with it.
func (r Report) Write(ctx context.Context, books *ledger.Books, w io.Writer) (Summary, error) {
	var out subtotalWriter
	switch r.Format {
	case FormatFOCUS:
		return r.writeFOCUS(ctx, books, w)
	case FormatCSV:
		out = newCSVReport(w, r.By.Columns())
	case FormatJSON:
		out = &jsonReport{out: bufio.NewWriter(w), columns: r.By.Columns()}
	default:
		out = &tableReport{out: w, report: r}
	}
	var sum Summary
	err := books.Subtotals(ctx, r.selection(), r.By, func(s ledger.Subtotal) error {
		if err := sum.add(s.RunningMS, s.Amount, s.Earlier); err != nil {
			return err
		}
		return out.write(s)
	})
	if err != nil {
		return sum, err
	}
	return sum, out.end(sum)
}

// Notes is what the reader should know that the rows themselves do not say.
func (r Report) Notes(sum Summary) []string {
	switch {
	case sum.Rows == 0 && r.Format != FormatTable:
		return []string{r.empty()}
	case sum.Earlier != 0 && r.Basis == ledger.BasisBooked && !slices.Contains(r.By.Columns(), "period"):
		return []string{fmt.Sprintf("%s of the total is for an earlier month than it was booked in. --by period says which.", Dollars(sum.Earlier))}
	}
	return nil
}

func (r Report) selection() ledger.Selection {
	selection := r.Period.Select(r.Basis)
	selection.User = r.User
	return selection
}

func (r Report) scope() string {
	scope := "booked " + r.Period.During()
	if r.Basis == ledger.BasisUsage {
		scope = "for usage " + r.Period.During()
	}
	if r.User != "" {
		scope += ", for user " + printable(r.User)
	}
	return scope + " (UTC)"
}

func (r Report) empty() string { return "The period is empty: no entries " + r.scope() + "." }

type subtotalWriter interface {
	write(ledger.Subtotal) error
	end(Summary) error
}

// keyCells gives a subtotal's keys as text, with null standing for each that it lacks.
func keyCells(s ledger.Subtotal, null string, escape func(string) string) []string {
	cells := make([]string, len(s.Keys))
	for i, key := range s.Keys {
		if cells[i] = null; key != nil {
			cells[i] = escape(*key)
		}
	}
	return cells
}

type tableReport struct {
	out    io.Writer
	report Report
	// table is nil until there is a row.
	table *table
}

func (t *tableReport) write(s ledger.Subtotal) error {
	if t.table == nil {
		fmt.Fprintf(t.out, "Charges %s\n\n", t.report.scope())
		t.table = newTable(t.out, len(s.Keys), slices.Concat(t.report.By.Columns(), []string{"running", "USD"})...)
	}
	keys := keyCells(s, "(none)", printable)
	return t.table.row(append(keys, Duration(s.RunningMS), s.Amount.USD())...)
}

func (t *tableReport) end(sum Summary) error {
	if t.table == nil {
		_, err := fmt.Fprintln(t.out, t.report.empty())
		return err
	}
	blanks := make([]string, len(t.report.By.Columns())-1)
	return t.table.end(slices.Concat([]string{"Total"}, blanks, []string{Duration(sum.RunningMS), sum.Amount.USD()})...)
}

// csvReport has no row of totals, so that a column can be summed as it stands.
type csvReport struct{ out *csv.Writer }

func newCSVReport(w io.Writer, columns []string) csvReport {
	out := csv.NewWriter(w)
	_ = out.Write(slices.Concat(columns, []string{"running_ms", "amount_micros", "amount_usd"})) // Error reports it.
	return csvReport{out}
}

func (c csvReport) write(s ledger.Subtotal) error {
	keys := keyCells(s, "", spreadsheetText)
	return c.out.Write(append(keys, strconv.FormatInt(s.RunningMS, 10), strconv.FormatInt(int64(s.Amount), 10), s.Amount.USD()))
}

func (c csvReport) end(Summary) error {
	c.out.Flush()
	return c.out.Error()
}

// spreadsheetText keeps a spreadsheet from taking text for a formula. Some
// spreadsheets trim a cell before they look at it.
func spreadsheetText(s string) string {
	if strings.IndexAny(strings.TrimSpace(s), "=+-@") == 0 || strings.IndexAny(s, "\t\r") == 0 {
		return "'" + s
	}
	return s
}

// jsonReport is an array with the CSV's rows, one a line.
type jsonReport struct {
	out     *bufio.Writer
	columns []string
	begun   bool
}

func (j *jsonReport) write(s ledger.Subtotal) error {
	line := ",\n{"
	if !j.begun {
		line, j.begun = "[\n{", true
	}
	for i, key := range s.Keys {
		// Neither a string nor a pointer to one can fail to encode.
		name, _ := json.Marshal(j.columns[i])
		value, _ := json.Marshal(key)
		line += string(name) + ":" + string(value) + ","
	}
	_, err := fmt.Fprintf(j.out, `%s"running_ms":%d,"amount_micros":%d,"amount_usd":%q}`, line, s.RunningMS, s.Amount, s.Amount.USD())
	return err
}

func (j *jsonReport) end(Summary) error {
	if j.begun {
		fmt.Fprintln(j.out, "\n]")
	} else {
		fmt.Fprintln(j.out, "[]")
	}
	return j.out.Flush()
}
