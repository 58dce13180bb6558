package finance

import (
	"bufio"
	"io"
	"strconv"
	"strings"
	"unicode"

	"github.com/jedib0t/go-pretty/v6/text"
)

// measuredRows is how many rows a table holds back to choose its column widths.
// A longer cell after those is printed whole, out of line.
const measuredRows = 2000

// table prints aligned columns in constant memory, which text/tabwriter and
// go-pretty's table cannot: both keep every row until the end.
type table struct {
	out *bufio.Writer
	// textColumns is how many columns, from the left, are not numbers.
	textColumns int
	widths      []int
	// held is the header and the rows not yet printed, or nil once printing has begun.
	held [][]string
}

func newTable(w io.Writer, textColumns int, header ...string) *table {
	t := &table{out: bufio.NewWriter(w), textColumns: textColumns, widths: make([]int, len(header))}
	t.hold(header)
	return t
}

func (t *table) hold(row []string) {
	t.measure(row)
	t.held = append(t.held, row)
}

func (t *table) measure(row []string) {
	for i, cell := range row {
		t.widths[i] = max(t.widths[i], text.StringWidth(printable(cell)))
	}
}

func (t *table) row(cells ...string) error {
	if t.held == nil {
		return t.print(cells)
	}
	if t.hold(cells); len(t.held) < measuredRows {
		return nil
	}
	// Leave room for a total that is yet to be added up.
	for i := t.textColumns; i < len(t.widths); i++ {
		t.widths[i] += 5
	}
	return t.release()
}

// end prints the last row under a rule.
func (t *table) end(total ...string) error {
	if t.held != nil {
		t.measure(total)
		_ = t.release()
	}
	_ = t.rule()
	_ = t.print(total)
	// A bufio.Writer keeps its first error.
	return t.out.Flush()
}

func (t *table) release() (err error) {
	for i, row := range t.held {
		if err = t.print(row); i == 0 {
			err = t.rule()
		}
	}
	t.held = nil
	return err
}

func (t *table) rule() error {
	cells := make([]string, len(t.widths))
	for i, width := range t.widths {
		cells[i] = strings.Repeat("─", width)
	}
	return t.print(cells)
}

func (t *table) print(row []string) error {
	cells := make([]string, len(row))
	for i, cell := range row {
		cell = printable(cell)
		pad := strings.Repeat(" ", max(t.widths[i]-text.StringWidth(cell), 0))
		if cells[i] = pad + cell; i < t.textColumns {
			cells[i] = cell + pad
		}
	}
	_, err := t.out.WriteString(strings.Join(cells, "  ") + "\n")
	return err
}

// printable quotes text that could move a terminal's cursor or turn its line around.
func printable(s string) string {
	if strings.ContainsFunc(s, func(r rune) bool { return !unicode.IsGraphic(r) }) {
		return strconv.QuoteToGraphic(s)
	}
	return s
}
