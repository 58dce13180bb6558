// Package sheet reads a table from a CSV file or an XLSX workbook, as people and
// their spreadsheets save it: with any usual separator, a title above the
// header, empty rows, and numbers and dates in their own spelling.
//
// It never guesses. What could mean two things is an error that names the row,
// the value and the way to mend it.
package sheet

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"unicode"

	"golang.org/x/text/unicode/norm"
)

const (
	// MaxFileBytes is the size of the largest file that is read.
	MaxFileBytes = 8 << 20
	// MaxRows is the most rows that a table may have.
	MaxRows = 50_000
	// headerWithin is how far down the header is looked for.
	headerWithin = 50
)

// Column is one that the caller knows. Its first name is the one that [Table.Cell] takes.
type Column struct {
	Names    []string
	Optional bool
}

// Table is the rows under a header.
type Table struct {
	// Rows has none that is empty.
	Rows []Row
	// Others are the columns that the caller did not ask for.
	Others []Header

	positions map[string]int
	// notation is what the kind of file shows, before any cell is looked at.
	notation Notation
}

// Header names the column at a position.
type Header struct {
	Name     string
	Position int
}

// Row is a line of a table.
type Row struct {
	// Number counts from 1 at the top of the file.
	Number int
	cells  []string
}

// At is the cell at a position, without the space around it.
func (r Row) At(position int) string {
	if position >= len(r.cells) {
		return ""
	}
	return r.cells[position]
}

// Cell is a row's cell in a known column, or "" if the table lacks that column.
func (t *Table) Cell(r Row, column string) string {
	position, found := t.positions[column]
	if !found {
		return ""
	}
	return r.At(position)
}

// ReadFile gives a file's bytes, unless there are more than [MaxFileBytes].
func ReadFile(path string) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close() //nolint:errcheck // it was only read
	content, err := io.ReadAll(io.LimitReader(file, MaxFileBytes+1))
	if len(content) > MaxFileBytes {
		return nil, fmt.Errorf("%s is larger than %d MiB; split it", path, MaxFileBytes>>20)
	}
	return content, err
}

// Parse finds the table that has the given columns.
func Parse(content []byte, columns []Column) (*Table, error) {
	switch {
	case bytes.HasPrefix(content, []byte("PK\x03\x04")):
		return parseWorkbook(content, columns)
	case bytes.HasPrefix(content, []byte("\xd0\xcf\x11\xe0")):
		return nil, errors.New("it is an old XLS workbook, or has a password; save it as XLSX without one, or as CSV")
	}
	return parseCSV(content, columns)
}

func newRow(number int, cells []string) Row {
	for i, cell := range cells {
		// Text pasted from a page can end in a character that nobody sees, and macOS saves an accent apart from its letter.
		cells[i] = norm.NFC.String(strings.TrimFunc(cell, func(r rune) bool { return unicode.IsSpace(r) || r == '\u200b' || r == '\ufeff' }))
	}
	for len(cells) > 0 && cells[len(cells)-1] == "" {
		cells = cells[:len(cells)-1]
	}
	return Row{Number: number, cells: cells}
}

// SameName reports whether two column names differ only in letter case, spaces and punctuation.
func SameName(a, b string) bool {
	letters := func(r rune) rune {
		if unicode.IsLetter(r) || unicode.IsDigit(r) {
			return unicode.ToLower(r)
		}
		return -1
	}
	return strings.Map(letters, a) == strings.Map(letters, b)
}

func (c Column) named(cell string) bool {
	return slices.ContainsFunc(c.Names, func(name string) bool { return SameName(name, cell) })
}

func (c Column) String() string {
	if len(c.Names) == 1 {
		return c.Names[0]
	}
	return fmt.Sprintf("%s (or %s)", c.Names[0], c.Names[1])
}

// missing lists the needed columns that a row does not name.
func missing(row Row, columns []Column) (names []string) {
	for _, column := range columns {
		if !column.Optional && !slices.ContainsFunc(row.cells, column.named) {
			names = append(names, column.String())
		}
	}
	return names
}

// candidate is a way to read a file, and the row in it that looks most like the header.
type candidate struct {
	rows    []Row
	header  int
	missing []string
}

func findHeader(rows []Row, columns []Column) candidate {
	best := candidate{rows: rows, header: -1, missing: missing(Row{}, columns)}
	for i, row := range rows[:min(len(rows), headerWithin)] {
		if lacks := missing(row, columns); len(lacks) < len(best.missing) {
			best.header, best.missing = i, lacks
		}
	}
	return best
}

func (c candidate) table(columns []Column) (*Table, error) {
	switch {
	case len(c.rows) == 0:
		return nil, errors.New("it is empty")
	case c.header < 0:
		return nil, fmt.Errorf("it has no header: one of its first rows must name the columns %s", strings.Join(c.missing, ", "))
	case len(c.missing) > 0:
		return nil, fmt.Errorf("the header in row %d lacks the column %s", c.rows[c.header].Number, strings.Join(c.missing, ", and "))
	case c.header == len(c.rows)-1:
		return nil, errors.New("it has a header and no rows")
	case len(c.rows)-c.header-1 > MaxRows:
		return nil, errTooManyRows
	}
	header := c.rows[c.header]
	t := &Table{Rows: c.rows[c.header+1:], positions: map[string]int{}}
	for position, name := range header.cells {
		i := slices.IndexFunc(columns, func(column Column) bool { return column.named(name) })
		if i < 0 {
			t.Others = append(t.Others, Header{Name: name, Position: position})
			continue
		}
		if earlier, repeated := t.positions[columns[i].Names[0]]; repeated {
			return nil, fmt.Errorf("the columns %q and %q mean the same; remove or rename one", header.cells[earlier], name)
		}
		t.positions[columns[i].Names[0]] = position
	}
	for _, row := range t.Rows {
		if err := t.check(row, header); err != nil {
			return nil, fmt.Errorf("row %d %w", row.Number, err)
		}
	}
	t.Others = slices.DeleteFunc(t.Others, func(h Header) bool { return h.Name == "" || SameName(h.Name, "currency") })
	return t, nil
}

var errTooManyRows = fmt.Errorf("it has more than %d rows; split it", MaxRows)

// check finds what would make a row mean something other than it seems to.
func (t *Table) check(row, header Row) error {
	if len(row.cells) > len(header.cells) {
		return fmt.Errorf("has %q beyond the last column; if a cell holds the separator, put it in quotes", row.cells[len(row.cells)-1])
	}
	for _, other := range t.Others {
		if cell := row.At(other.Position); SameName(other.Name, "currency") && !SameName(cell, "usd") && cell != "$" && cell != "" {
			return fmt.Errorf("is in %q, and amounts must be US dollars", cell)
		}
	}
	return nil
}

// Fault is the error for a row that has problems, or nil if there are none.
func (r Row) Fault(problems []string) error {
	if len(problems) == 0 {
		return nil
	}
	if slices.ContainsFunc(r.cells, func(cell string) bool { return SameName(cell, "total") || SameName(cell, "sum") }) {
		return fmt.Errorf("row %d looks like a row of totals; delete it", r.Number)
	}
	return fmt.Errorf("row %d: %s", r.Number, strings.Join(problems, "; "))
}
