package sheet

import (
	"bytes"
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/shopspring/decimal"
	"github.com/xuri/excelize/v2"
)

// maxUnpackedBytes keeps a small workbook from unpacking into all of memory.
const maxUnpackedBytes = 64 << 20

// parseWorkbook takes the one visible sheet that has the columns.
func parseWorkbook(content []byte, columns []Column) (*Table, error) {
	file, err := excelize.OpenReader(bytes.NewReader(content), excelize.Options{UnzipSizeLimit: maxUnpackedBytes, UnzipXMLSizeLimit: maxUnpackedBytes})
	if err != nil {
		return nil, fmt.Errorf("it cannot be read as an XLSX workbook: %w", err)
	}
	defer file.Close() //nolint:errcheck // it was only read
	var best candidate
	var chosen worksheet
	for _, name := range file.GetSheetList() {
		if visible, _ := file.GetSheetVisible(name); !visible {
			continue
		}
		w := worksheet{file: file, name: name}
		rows, err := w.rows()
		if err != nil {
			return nil, fmt.Errorf("sheet %q: %w", name, err)
		}
		switch c := findHeader(rows, columns); {
		case chosen.file == nil, len(c.missing) < len(best.missing), len(best.rows) == 0:
			best, chosen = c, w
		case len(c.missing) == 0:
			return nil, fmt.Errorf("the sheets %q and %q both have such a table; save the one that you mean in a file of its own", chosen.name, name)
		}
	}
	if chosen.file == nil {
		return nil, errors.New("it has no sheet that can be read; save it as XLSX or CSV")
	}
	t, err := best.table(columns)
	if err == nil {
		err = chosen.checkLayout(t.Rows)
	}
	if err != nil {
		return nil, fmt.Errorf("sheet %q: %w", chosen.name, err)
	}
	t.notation.point = true
	return t, nil
}

type worksheet struct {
	file *excelize.File
	name string
}

func (w worksheet) rows() (rows []Row, err error) {
	lines, err := w.file.Rows(w.name)
	if err != nil {
		return nil, err
	}
	defer lines.Close() //nolint:errcheck // it was only read
	for number := 1; lines.Next(); number++ {
		cells, err := lines.Columns(excelize.Options{RawCellValue: true})
		if err != nil {
			return nil, err
		}
		for i, raw := range cells {
			cells[i] = w.text(i+1, number, raw)
		}
		if row := newRow(number, cells); len(row.cells) > 0 {
			rows = append(rows, row)
		}
		if len(rows) > headerWithin+MaxRows {
			return nil, errTooManyRows
		}
	}
	return rows, lines.Error()
}

// notShown matches the parts of a number format that are literal text, a colour or a locale.
var notShown = regexp.MustCompile(`"[^"]*"|\[[^]]*]|[\\_*].`)

// builtInFormats has those of Excel's numbered formats that are dates.
var builtInFormats = map[int]string{14: "m/d/yy", 15: "d-mmm-yy", 16: "d-mmm", 17: "mmm-yy", 22: "m/d/yy h:mm"}

// text spells a cell so that it can be read in only one way. A number is what the
// cell holds and not what it shows, since a format rounds and may hide the sign.
func (w worksheet) text(column, row int, raw string) string {
	value, err := strconv.ParseFloat(raw, 64)
	cell, _ := excelize.CoordinatesToCellName(column, row)
	if err != nil {
		return raw
	}
	if kind, _ := w.file.GetCellType(w.name, cell); kind != excelize.CellTypeUnset && kind != excelize.CellTypeNumber {
		return raw
	}
	// A spreadsheet keeps 15 digits, and so holds 0.1 + 0.2 to be 0.3.
	number, err := decimal.NewFromString(strconv.FormatFloat(value, 'e', 14, 64))
	if err != nil {
		return raw
	}
	format, text := w.format(cell), number.String()
	switch {
	case strings.ContainsAny(format, "dy") && value > 0:
		return w.date(value, strings.Contains(format, "d"))
	case format != "" && strings.Trim(format, "0") == "" && number.IsInteger() && value >= 0:
		// An ID such as 000123 is kept as 123, with a format that has its zeros.
		return strings.Repeat("0", max(len(format)-len(text), 0)) + text
	}
	return text
}

func (w worksheet) format(cell string) string {
	index, _ := w.file.GetCellStyle(w.name, cell)
	style, err := w.file.GetStyle(index)
	if err != nil {
		return ""
	}
	if style.CustomNumFmt == nil {
		return builtInFormats[style.NumFmt]
	}
	return strings.ToLower(notShown.ReplaceAllString(*style.CustomNumFmt, ""))
}

func (w worksheet) date(serial float64, showsDay bool) string {
	properties, _ := w.file.GetWorkbookProps()
	t, _ := excelize.ExcelDateToTime(serial, properties.Date1904 != nil && *properties.Date1904) // It fails only below zero.
	if !showsDay {
		return t.Format("2006-01")
	}
	return strings.TrimSuffix(t.Round(time.Second).Format(time.DateTime), " 00:00:00")
}

// checkLayout refuses rows of which the author may see something else than we do.
func (w worksheet) checkLayout(rows []Row) error {
	for _, row := range rows {
		if visible, err := w.file.GetRowVisible(w.name, row.Number); err == nil && !visible {
			return fmt.Errorf("row %d is hidden or filtered out; show it or delete it", row.Number)
		}
	}
	merged, err := w.file.GetMergeCells(w.name, true)
	for _, cells := range merged {
		_, first, _ := excelize.CellNameToCoordinates(cells.GetStartAxis())
		_, last, _ := excelize.CellNameToCoordinates(cells.GetEndAxis())
		if last > first && last >= rows[0].Number {
			return fmt.Errorf("the cells %s:%s are merged; give each row its own value", cells.GetStartAxis(), cells.GetEndAxis())
		}
	}
	return err
}
