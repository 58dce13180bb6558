package finance_test

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/shopspring/decimal"
	"github.com/xuri/excelize/v2"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/settler/finance"
	"github.com/sandmeter/sandmeter/internal/settler/finance/financetest"
)

func TestEachInvoiceIsRoundedOnceAndItsRowsAddUp(t *testing.T) {
	t.Parallel()
	o, random := financetest.New(t), rand.New(rand.NewPCG(3, 4))
	exact := map[string]events.Micros{}
	post := func(org, user string, amount events.Micros) {
		o.Adjust(events.Adjustment{ID: fmt.Sprint("a", random.Uint64()), UserID: user, AmountMicros: amount, Reason: "r", Labels: events.Labels{"org": org}}, "2026-11-05 10:00")
		exact[org] += amount
	}
	post("half up", "ada", 5_000)
	post("half down", "ada", -2_500)
	post("half down", "bo", -2_500)
	for range 120 {
		post(fmt.Sprint("org", random.IntN(12)), fmt.Sprint("user", random.IntN(9)), events.Micros(2*random.IntN(30_000)-25_001))
	}
	o.Settle()
	for _, by := range []string{"label:org", "label:org,user", "label:org,kind,day,user"} {
		report := finance.Report{Period: november, Format: finance.FormatCSV, Cents: true}
		text, sum := write(t, o, report, by)
		invoices := map[string]int64{}
		for _, row := range records(t, text) {
			cents, _ := strconv.ParseInt(row["amount_cents"], 10, 64)
			micros, _ := strconv.ParseInt(row["amount_micros"], 10, 64)
			if off := cents*10_000 - micros; max(off, -off) >= 10_000 {
				t.Errorf("by %s: %v is a cent or more off", by, row)
			}
			invoices[row["label:org"]] += cents
		}
		for org, amount := range exact {
			if want := decimal.New(int64(amount), -4).Round(0).IntPart(); invoices[org] != want {
				t.Errorf("by %s: %s's rows come to %d cents, want %d", by, org, invoices[org], want)
			}
		}
		if invoices["half up"] != 1 || invoices["half down"] != -1 {
			t.Errorf("by %s: halves must go away from zero: %v", by, invoices)
		}
		wantPhrases(t, strings.Join(report.Notes(sum), " "), "the rounding difference is "+finance.Dollars(events.Micros(sum.Cents)*events.Cent-sum.Amount))
	}
}

func TestAWorkbookHasNamesAsTextAndAmountsAsNumbers(t *testing.T) {
	t.Parallel()
	o := financetest.New(t)
	users := []string{"000123", "1e5", "=SUM(A1:A9)", "José Müller", "_x0041_", "山田太郎"}
	for i, user := range users {
		o.Adjust(events.Adjustment{ID: fmt.Sprint("a", i), UserID: user, AmountMicros: -1_234_567, Reason: "r"}, "2026-11-05 10:00")
	}
	o.Settle()
	text, _ := write(t, o, finance.Report{Period: november, Statement: true, Format: finance.FormatXLSX, Cents: true, Warnings: []string{"Mind the gap."}}, "user")
	book, err := excelize.OpenReader(strings.NewReader(text))
	must(t, err)
	rows, err := book.GetRows("Charges")
	must(t, err)
	if len(rows) != len(users)+1 {
		t.Fatalf("got %q", rows)
	}
	for i, user := range users {
		if want := []string{user, "0", "-1234567", "-1.234567", "-123"}; !slices.Equal(rows[i+1], want) {
			t.Errorf("got %q, want %q", rows[i+1], want)
		}
		name, _ := book.GetCellType("Charges", fmt.Sprint("A", i+2))
		amount, _ := book.GetCellType("Charges", fmt.Sprint("D", i+2))
		if name != excelize.CellTypeInlineString || amount != excelize.CellTypeUnset {
			t.Errorf("%s: the name's cell has type %d, and the amount's %d", user, name, amount)
		}
	}
	about, err := book.GetRows("About")
	must(t, err)
	wantPhrases(t, fmt.Sprint(about), "Draft statement for November 2026", "-7.407402", "Mind the gap.")
}

func TestReportTakesFlagsAsPeopleTypeThem(t *testing.T) {
	t.Parallel()
	o := financetest.November(t)
	a := newAnalyst(t, o)
	const want = "label:org,user_id,running_ms,amount_micros,amount_usd,amount_cents\nacme,ada,55800000,1860800,1.860800,186\nacme,cy,72000000,1535240,1.535240,154\n"
	if got := a.want(`settler report --month "Nov 2026" --by 'label:org, User' --label org=acme --format CSV --cents --strict`, 0, "the rounding difference is $0.00396"); got != want {
		t.Errorf("got %q, want %q", got, want)
	}
	a.want("settler report --statement 2026-11 --format csv --strict", 0, "This is a draft")
	a.want("settler report --month 2026-11 --by label:ogr", 1, `did you mean "org"?`)
	a.want("settler report --month 2026-11 --by label:org,usr", 1, `"usr", which is not a grouping`)
	a.want("settler report --month 2026-11 --label org=Acme", 0, `Did you mean "acme"?`)
	a.want("settler report --month 2026-11 --user 'Ada ' --strict", 1, `No entry has the user "Ada ". Did you mean "ada"?`)
	a.want("settler report --month 2026-10 --user ada --strict", 0)
	a.want("settler report --month 2026-11 --by label:department --strict", 1, `No entry has the label "department"`)
	a.want("settler report --month 2026-11 --month 2026-10", 80, "--month is given twice")
	a.want("settler report --statement 2026-11 --month 2026-11", 1, "--statement")
	a.want("settler report --format pdf", 80, "--format must be")
}
