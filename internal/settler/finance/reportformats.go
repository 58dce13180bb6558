package finance

import (
	"bufio"
	"encoding/csv"
	"encoding/json"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"

	"github.com/sandmeter/sandmeter/internal/ledger"
)

type subtotalWriter interface {
	write(ledger.Subtotal) error
	end(Summary) error
}

// figure is a column of an export that holds a number.
type figure struct {
	name  string
	value func(ledger.Subtotal) string
	// inDollars means that it has decimals, so that JSON must carry it as a string to keep it exact.
	inDollars bool
}

// figures are the columns that follow the grouping's.
func (r Report) figures() []figure {
	all := []figure{
		{name: "running_ms", value: func(s ledger.Subtotal) string { return strconv.FormatInt(s.RunningMS, 10) }},
		{name: "amount_micros", value: func(s ledger.Subtotal) string { return strconv.FormatInt(int64(s.Amount), 10) }},
		{name: "amount_usd", value: func(s ledger.Subtotal) string { return s.Amount.USD() }, inDollars: true},
	}
	if r.Cents {
		all = append(all, figure{name: "amount_cents", value: func(s ledger.Subtotal) string { return strconv.FormatInt(s.Cents, 10) }})
	}
	return all
}

func (r Report) header() []string {
	names := r.By.Columns()
	for _, f := range r.figures() {
		names = append(names, f.name)
	}
	return names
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
		fmt.Fprintf(t.out, "%s\n\n", t.report.title())
		t.table = newTable(t.out, len(s.Keys), t.cells(t.report.By.Columns(), "running", "USD", "amount_cents")...)
	}
	return t.table.row(t.cells(keyCells(s, "(none)", printable), Duration(s.RunningMS), s.Amount.USD(), strconv.FormatInt(s.Cents, 10))...)
}

func (t *tableReport) cells(keys []string, running, usd, cents string) []string {
	if t.report.Cents {
		return slices.Concat(keys, []string{running, usd, cents})
	}
	return slices.Concat(keys, []string{running, usd})
}

func (t *tableReport) end(sum Summary) error {
	if t.table == nil {
		_, err := fmt.Fprintln(t.out, t.report.empty())
		return err
	}
	keys := make([]string, len(t.report.By.Columns()))
	keys[0] = "Total"
	return t.table.end(t.cells(keys, Duration(sum.RunningMS), sum.Amount.USD(), strconv.FormatInt(sum.Cents, 10))...)
}

// csvReport has no row of totals, so that a column can be summed as it stands.
type csvReport struct {
	out     *csv.Writer
	figures []figure
}

func newCSVReport(w io.Writer, r Report) csvReport {
	out := csv.NewWriter(w)
	_ = out.Write(r.header()) // Error reports it.
	return csvReport{out: out, figures: r.figures()}
}

func (c csvReport) write(s ledger.Subtotal) error {
	cells := keyCells(s, "", spreadsheetText)
	for _, f := range c.figures {
		cells = append(cells, f.value(s))
	}
	return c.out.Write(cells)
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
	figures []figure
	begun   bool
}

func (j *jsonReport) write(s ledger.Subtotal) error {
	line := ",\n{"
	if !j.begun {
		line, j.begun = "[\n{", true
	}
	var fields []string
	for i, key := range s.Keys {
		// Neither a string nor a pointer to one can fail to encode.
		name, _ := json.Marshal(j.columns[i])
		value, _ := json.Marshal(key)
		fields = append(fields, string(name)+":"+string(value))
	}
	for _, f := range j.figures {
		value := f.value(s)
		if f.inDollars {
			value = strconv.Quote(value)
		}
		fields = append(fields, strconv.Quote(f.name)+":"+value)
	}
	_, err := j.out.WriteString(line + strings.Join(fields, ",") + "}")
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
