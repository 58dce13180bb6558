package sheet_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/xuri/excelize/v2"
	"golang.org/x/text/encoding/unicode"

	"github.com/sandmeter/sandmeter/internal/sheet"
)

var columns = []sheet.Column{{Names: []string{"user"}}, {Names: []string{"usd", "amount"}}, {Names: []string{"for"}, Optional: true}}

// read gives a table's rows as user|dollars|for, or what is wrong with it.
func read(content []byte) string {
	table, err := sheet.Parse(content, columns)
	if err != nil {
		return err.Error()
	}
	var rows []string
	for _, row := range table.Rows {
		usd, err := table.Notation("usd").Dollars(table.Cell(row, "usd"))
		if err != nil {
			return row.Fault([]string{err.Error()}).Error()
		}
		rows = append(rows, fmt.Sprintf("%s|%s|%s", table.Cell(row, "user"), usd, table.Cell(row, "for")))
	}
	return strings.Join(rows, " ")
}

func TestCSVAsPeopleSaveIt(t *testing.T) {
	const clean = "José|-1.5| a,b|1200|"
	utf16, _ := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String("user\tfor\tusd\r\nJosé\t\t-1.50\r\na,b\t\t1200\r\n")
	for content, want := range map[string]string{
		"user,usd\nJosé,-1.50\n\"a,b\",1200":                                    clean,
		"\ufeffUSER , Amount,\r\nJose\u0301 ,-1.5,\r\n,,\r\n \"a,b\",1200,\r\n": clean,
		"Credits\r\rsep=;\rUser;Amount;Note\rJosé;-1,50;x\ra,b;1.200;\r":        clean,
		"usd,user,currency\n($1.50),José,USD\n\"$1,200\",\"a,b\",usd":           clean,
		utf16:                          clean,
		"user;usd\nada;1.200":          "row 2: could have thousands or decimals; write 1200 or 1.2000",
		"user,usd\nada,\"1,200\"":      "row 2: could have thousands or decimals; write 1200 or 1,2000",
		"user,usd\nada,-1,50":          `row 2 has "50" beyond the last column`,
		"user,usd\n\"ada,1\nbo,2":      "row 2 has a quotation mark out of place",
		"user,usd,currency\nada,1,EUR": `row 2 is in "EUR"`,
		"user,usd\nada,1\nTotal,":      "row 3 looks like a row of totals",
		"user,usd,amount\nada,1,2":     `the columns "usd" and "amount" mean the same`,
		"user,cost\nada,1":             "the header in row 1 lacks the column usd (or amount)",
		"ada,1":                        "it has no header",
		"user,usd\n":                   "it has a header and no rows",
		"":                             "it is empty",
		"user,usd\nJos\xe9,1":          "it is not UTF-8 text",
		"user,usd\n" + strings.Repeat("a,1\n", sheet.MaxRows+1): "it has more than 50000 rows",
	} {
		if got := read([]byte(content)); !strings.HasPrefix(got, want) {
			t.Errorf("%.80q\n got %.200s\nwant %s", content, got, want)
		}
	}
}

func TestWorkbookCellsAreReadByWhatTheyHold(t *testing.T) {
	t.Parallel()
	workbook := func(change func(f *excelize.File)) []byte {
		f := excelize.NewFile()
		_, _ = f.NewSheet("Credits")
		november := time.Date(2026, 11, 1, 0, 0, 0, 0, time.UTC)
		tenth := 0.1
		for i, row := range [][]any{{"November"}, {"User", "Amount", "For"}, {123, -(tenth + 0.2), november}, {"0042", -1.125, november}, {12345678901234, "$2", nil}} {
			_ = f.SetSheetRow("Credits", fmt.Sprint("A", i+1), &row)
		}
		for cell, format := range map[string]string{"A3": "000000", "B3": `0.0;[Red]0.0`, "B4": `"USD" 0.00`, "C3": "mmm-yy", "C4": "dd/mm/yyyy"} {
			style, _ := f.NewStyle(&excelize.Style{CustomNumFmt: &format})
			_ = f.SetCellStyle("Credits", cell, cell, style)
		}
		change(f)
		content, err := f.WriteToBuffer()
		if err != nil {
			t.Fatal(err)
		}
		return content.Bytes()
	}
	for want, change := range map[string]func(*excelize.File){
		"000123|-0.3|2026-11 0042|-1.125|2026-11-01 12345678901234|2|": func(f *excelize.File) { _ = f.MergeCell("Credits", "A1", "C1") },
		`sheet "Credits": row 4 is hidden`:                             func(f *excelize.File) { _ = f.SetRowVisible("Credits", 4, false) },
		`sheet "Credits": the cells C3:C4 are merged`:                  func(f *excelize.File) { _ = f.MergeCell("Credits", "C3", "C4") },
		`the sheets "Sheet1" and "Credits" both have`:                  func(f *excelize.File) { _ = f.SetSheetRow("Sheet1", "A1", &[]string{"user", "usd"}) },
	} {
		if got := read(workbook(change)); !strings.HasPrefix(got, want) {
			t.Errorf(" got %s\nwant %s", got, want)
		}
	}
}

func TestDollars(t *testing.T) {
	for want, spellings := range map[string][]string{
		"-1.5":      {"-1.50", "-$1.50", "$-1.50", "($1.50)", "$(1.50)", "1.50-", "−1,5", "-1.50 USD", "USD -1.5", "-15E-1", "－１.５", "-1,50\u00a0$"},
		"1234567.8": {"1,234,567.80", "1.234.567,8", "1 234 567,80", "1'234'567.8", "+1234567.8"},
		"0.125":     {".125", "0,125"},
		"":          {"", "-", "$", "NaN", "1e999999999", "--1", "(-1)", "1$2", "€1", "1.5.0", "12,34,5", "1 5", "1,500", "5%", "#REF!"},
	} {
		for _, text := range spellings {
			if got, err := (sheet.Notation{}).Dollars(text); (err != nil) != (want == "") || (err == nil && got.String() != want) {
				t.Errorf("%q: got %s, %v; want %q", text, got, err, want)
			}
		}
	}
}

func TestParseDate(t *testing.T) {
	for want, spellings := range map[string][]string{
		"2026-11-01 00:00 0":                  {"2026-11", "Nov 2026", "november  2026", "11/2026", "Nov-26"},
		"2026-11-13 00:00 1":                  {"2026-11-13", "2026/11/13", "13/11/2026", "11/13/2026", "13.11.2026", "13 Nov 2026", "Nov 13, 2026", "2026-11-13 00:00:00"},
		"2026-11-11 00:00 1":                  {"11/11/2026"},
		"2026-11-13 08:00 2":                  {"2026-11-13T09:00:00+01:00"},
		"2026-11-12 23:00 2":                  {"2026-11-13T00:00:00+01:00"},
		"could be 2026-11-03 or 2026-03-11":   {"03/11/2026"},
		"2026-09-01 00:00 0":                  {"Sept-26", "sept 2026", "September 2026"},
		"2003-11-01 00:00 0":                  {"Nov 2003"},
		"would be in 2003":                    {"Nov-03", "26/11/03", "26-Nov-03"},
		"looks like a spreadsheet's own numb": {"46329"},
		"is not a date":                       {"", "soon", "2026-13", "2026-02-30", "2026-11-13 09:00"},
	} {
		for _, text := range spellings {
			date, err := sheet.ParseDate(text)
			got := fmt.Sprintf("%s %d", date.Start.Format("2006-01-02 15:04"), date.Precision)
			if err != nil {
				got = err.Error()
			}
			if !strings.HasPrefix(got, want) {
				t.Errorf("%q: got %s, want %s", text, got, want)
			}
		}
	}
}
