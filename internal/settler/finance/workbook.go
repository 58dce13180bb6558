package finance

import (
	"errors"
	"fmt"
	"io"
	"strconv"

	"github.com/xuri/excelize/v2"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/ledger"
)

// The sheets of a workbook. The first has only the CSV's header and rows, so that a column can be summed as it stands.
const (
	chargesSheet = "Charges"
	aboutSheet   = "About"
)

// workbookReport writes XLSX, in which a cell has a type: an ID such as 000123 stays text, and no text is a formula.
// The library keeps a long sheet in a temporary file.
type workbookReport struct {
	out     io.Writer
	report  Report
	figures []figure
	file    *excelize.File
	charges *excelize.StreamWriter
	rows    int
	// The styles of cells.
	heading, text, count, dollars int
}

func newWorkbookReport(out io.Writer, report Report, file *excelize.File) (*workbookReport, error) {
	w := &workbookReport{out: out, report: report, figures: report.figures(), file: file}
	err := file.SetSheetName(file.GetSheetName(0), chargesSheet)
	style := func(s excelize.Style) int {
		id, styleErr := file.NewStyle(&s)
		err = errors.Join(err, styleErr)
		return id
	}
	w.heading, w.text = style(excelize.Style{Font: &excelize.Font{Bold: true}}), style(excelize.Style{CustomNumFmt: new("@")})
	w.count, w.dollars = style(excelize.Style{CustomNumFmt: new("0")}), style(excelize.Style{CustomNumFmt: new("0.000000")})
	if err != nil {
		return nil, err
	}
	if w.charges, err = file.NewStreamWriter(chargesSheet); err != nil {
		return nil, err
	}
	var header []excelize.Cell
	for _, name := range report.header() {
		header = append(header, excelize.Cell{StyleID: w.heading, Value: name})
	}
	return w, errors.Join(
		w.charges.SetColWidth(1, len(header), 22),
		w.charges.SetPanes(&excelize.Panes{Freeze: true, YSplit: 1, TopLeftCell: "A2", ActivePane: "bottomLeft"}),
		w.addRow(header),
	)
}

func (w *workbookReport) addRow(cells []excelize.Cell) error {
	if w.rows++; w.rows > excelize.TotalRows {
		return fmt.Errorf("a workbook holds %d rows at most; group by less, or use CSV", excelize.TotalRows)
	}
	values := make([]any, len(cells))
	for i, cell := range cells {
		values[i] = cell
	}
	return w.charges.SetRow("A"+strconv.Itoa(w.rows), values)
}

func (w *workbookReport) write(s ledger.Subtotal) error {
	var cells []excelize.Cell
	for _, key := range s.Keys {
		cell := excelize.Cell{StyleID: w.text}
		if key != nil {
			cell.Value = *key
		}
		cells = append(cells, cell)
	}
	for _, f := range w.figures {
		cell := excelize.Cell{StyleID: w.count, Value: cellNumber(f.value(s))}
		if f.inDollars {
			cell.StyleID = w.dollars
		}
		cells = append(cells, cell)
	}
	return w.addRow(cells)
}

// cellNumber is a decimal as a cell holds it. Up to 15 digits, which is under a billion dollars, it is written back digit for digit.
func cellNumber(decimal string) float64 {
	number, _ := strconv.ParseFloat(decimal, 64) // It is one of our own.
	return number
}

func (w *workbookReport) end(sum Summary) error {
	if err := w.charges.Flush(); err != nil {
		return err
	}
	if err := w.writeAbout(sum); err != nil {
		return err
	}
	return w.file.Write(w.out)
}

// writeAbout keeps with the file what a report says on standard error, so that a draft cannot pass for a statement.
func (w *workbookReport) writeAbout(sum Summary) error {
	_, err := w.file.NewSheet(aboutSheet)
	row := 0
	add := func(name, text string) string {
		row++
		cell := "B" + strconv.Itoa(row)
		err = errors.Join(err, w.file.SetCellStr(aboutSheet, "A"+strconv.Itoa(row), name), w.file.SetCellStr(aboutSheet, cell, text))
		return cell
	}
	addAmount := func(name string, amount events.Micros) {
		cell := add(name, "")
		err = errors.Join(err, w.file.SetCellDefault(aboutSheet, cell, amount.USD()), w.file.SetCellStyle(aboutSheet, cell, cell, w.dollars))
	}
	add("Report", w.report.title())
	addAmount("Total, USD", sum.Amount)
	if w.report.Cents {
		addAmount("In cents, USD", sum.invoiced())
		addAmount("Rounding, USD", sum.invoiced()-sum.Amount)
	}
	for _, note := range w.report.Notes(sum) {
		add("Note", note)
	}
	for _, warning := range w.report.Warnings {
		add("Warning", warning)
	}
	return errors.Join(err, w.file.SetColWidth(aboutSheet, "A", "B", 18))
}
