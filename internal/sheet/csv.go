package sheet

import (
	"encoding/csv"
	"errors"
	"fmt"
	"io"
	"strings"

	"golang.org/x/text/encoding"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// Text decodes UTF-8, or the UTF-16 that a byte-order mark announces.
func Text(content []byte) (string, error) {
	text, _, err := transform.Bytes(unicode.BOMOverride(encoding.UTF8Validator), content)
	if err != nil {
		return "", errors.New(`it is not UTF-8 text; a spreadsheet saves that as "CSV UTF-8", and XLSX will do too`)
	}
	return string(text), nil
}

// parseCSV takes the separator under which the most columns are found.
func parseCSV(content []byte, columns []Column) (*Table, error) {
	text, err := Text(content)
	if err != nil {
		return nil, err
	}
	text = strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(text)
	var best candidate
	var separator rune
	for _, s := range ",;\t|" {
		rows, readErr := readRows(text, s)
		if c := findHeader(rows, columns); separator == 0 || len(c.missing) < len(best.missing) {
			best, separator, err = c, s, readErr
		}
	}
	if err != nil {
		return nil, err
	}
	t, err := best.table(columns)
	if err != nil {
		return nil, err
	}
	t.notation.semicolons = separator == ';'
	return t, nil
}

// readRows gives the rows up to the first fault. Quotes are strict, since one left open would swallow the rows after it.
func readRows(text string, separator rune) (rows []Row, err error) {
	r := csv.NewReader(strings.NewReader(text))
	r.Comma, r.FieldsPerRecord, r.TrimLeadingSpace = separator, -1, separator != '\t'
	for len(rows) <= headerWithin+MaxRows {
		cells, err := r.Read()
		if errors.Is(err, io.EOF) {
			return rows, nil
		}
		if bad, ok := errors.AsType[*csv.ParseError](err); ok {
			return rows, fmt.Errorf("row %d has a quotation mark out of place; put such a cell in quotes, and double each one inside it", bad.StartLine)
		}
		line, _ := r.FieldPos(0)
		if row := newRow(line, cells); len(row.cells) > 0 {
			rows = append(rows, row)
		}
	}
	return rows, errTooManyRows
}
