package finance_test

import (
	"encoding/csv"
	"encoding/json"
	"errors"
	"flag"
	"maps"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/ledger"
	"github.com/sandmeter/sandmeter/internal/settler/finance"
	"github.com/sandmeter/sandmeter/internal/settler/finance/financetest"
	"github.com/sandmeter/sandmeter/internal/test/testenv"
)

func TestMain(m *testing.M) {
	if err := flag.Set("rapid.seed", "1"); err != nil {
		panic(err)
	}
	testenv.Main(m)
}

var (
	november = finance.MonthOf(time.Date(2026, 11, 1, 0, 0, 0, 0, time.UTC))
	december = finance.MonthOf(november.End)
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func write(t *testing.T, o *financetest.Office, r finance.Report, by string) (text string, sum finance.Summary) {
	t.Helper()
	var err error
	r.By, err = ledger.ParseGrouping(by)
	must(t, err)
	var out strings.Builder
	must(t, o.Ledger.Read(t.Context(), func(snapshot *ledger.Snapshot) error {
		sum, err = r.Write(t.Context(), snapshot, &out)
		return err
	}))
	return out.String(), sum
}

func records(t *testing.T, text string) (rows []map[string]string) {
	t.Helper()
	lines, err := csv.NewReader(strings.NewReader(text)).ReadAll()
	must(t, err)
	for _, line := range lines[1:] {
		row := map[string]string{}
		for i, name := range lines[0] {
			row[name] = line[i]
		}
		rows = append(rows, row)
	}
	return rows
}

func TestEveryGroupingAddsUpToTheSameTotal(t *testing.T) {
	t.Parallel()
	o := financetest.November(t)
	for by, want := range map[string]string{
		"user":      "user_id|ada=1860800|bo=1656000|cy=1535240",
		"provider":  "provider|e2b=2566800|miosa=2735240|=-250000",
		"day":       "day|2026-11-03=1860800|2026-11-10=1785240|2026-11-30=1406000",
		"sandbox":   "provider,sandbox_id,user_id|e2b,e-ada,ada=910800|e2b,e-bo,bo=1656000|miosa,m-ada,ada=950000|miosa,m-cy,cy=1785240|,,cy=-250000",
		"session":   "user_id,session_id|ada,a1=1778000|ada,=82800|bo,b1=1656000|cy,c1=1785240|cy,=-250000",
		"kind":      "kind|adjustment=-250000|compute=5161860|idle=82800|true_up=57380",
		"label:org": "label:org|acme=3396040|globex=1656000",
		"label:o';": "label:o';|=5052040",
	} {
		text, sum := write(t, o, finance.Report{Period: november, Format: finance.FormatCSV}, by)
		var got []string
		for line := range strings.Lines(text) {
			cells := strings.Split(line, ",")
			got = append(got, strings.TrimSuffix(strings.Join(cells[:len(cells)-3], ",")+"="+cells[len(cells)-2], "=amount_micros"))
		}
		if strings.Join(got, "|") != want || sum.Amount != 5_052_040 {
			t.Errorf("by %s: total %d, rows\n%s\nwant\n%s", by, sum.Amount, strings.Join(got, "|"), want)
		}
	}
	for _, by := range []string{"", "customer", "label", "label:", "user:ada"} {
		if _, err := ledger.ParseGrouping(by); err == nil {
			t.Errorf("--by %q was accepted", by)
		}
	}
}

func TestLateCorrectionIsBookedInDecemberAndSaysItIsForNovember(t *testing.T) {
	t.Parallel()
	o := financetest.November(t)
	report := finance.Report{Period: december, Basis: ledger.BasisBooked, Format: finance.FormatJSON}
	text, sum := write(t, o, report, "period")
	const want = `[
{"period":"2026-11","user_id":"bo","running_ms":-3600000,"amount_micros":-165600,"amount_usd":"-0.165600"},
{"period":"2026-12","user_id":"bo","running_ms":7200000,"amount_micros":331200,"amount_usd":"0.331200"}
]
`
	if text != want {
		t.Errorf("got\n%swant\n%s", text, want)
	}
	// That grouping needs no note; any other does.
	if notes := report.Notes(sum); len(notes) != 1 || !strings.Contains(notes[0], "-$0.1656") {
		t.Errorf("notes: %q", notes)
	}
	_, sum = write(t, o, finance.Report{Period: november, Basis: ledger.BasisUsage, User: "bo"}, "day")
	if sum.Amount != 9*165_600 || sum.Rows != 1 {
		t.Errorf("by usage, bo's November is %+v, want nine hours on one day", sum)
	}
}

func TestFOCUSClassifiesEachEntry(t *testing.T) {
	t.Parallel()
	o := financetest.November(t)
	text, _ := write(t, o, finance.Report{Period: finance.Period{Start: november.Start, End: december.End}, Format: finance.FormatFOCUS, Issuer: "Initech"}, "user")
	rows := records(t, text)
	var got []string
	for _, row := range rows {
		got = append(got, strings.Join([]string{row["ChargeCategory"], row["ChargeClass"], row["BilledCost"], row["ConsumedQuantity"]}, " "))
		if row["ChargePeriodStart"] >= row["ChargePeriodEnd"] || row["ServiceProviderName"] == "" || row["ChargeDescription"] == "" {
			t.Errorf("FOCUS does not allow %v", row)
		}
	}
	want := []string{
		"Usage  0.892620 36000.000", "Adjustment  0.057380 ", "Usage  0.828000 18000.000", "Usage  0.082800 1800.000", "Usage  1.785240 72000.000",
		"Usage  1.656000 36000.000", "Credit  -0.250000 ", "Usage Correction -0.165600 -3600.000", "Usage  0.331200 7200.000",
	}
	if !slices.Equal(got, want) {
		t.Fatalf("got %q, want %q", got, want)
	}
	correction := map[string]string{
		"BilledCost": "-0.165600", "ContractedCost": "-0.165600", "EffectiveCost": "-0.165600", "ListCost": "-0.165600",
		"PricingQuantity": "-3600.000", "PricingUnit": "Seconds", "ConsumedQuantity": "-3600.000", "ConsumedUnit": "Seconds",
		"BillingPeriodStart": "2026-12-01T00:00:00Z", "BillingPeriodEnd": "2027-01-01T00:00:00Z",
		"ChargePeriodStart": "2026-11-30T22:00:00Z", "ChargePeriodEnd": "2026-11-30T23:00:00Z",
		"BillingAccountId": "bo", "BillingAccountName": "bo", "BillingCurrency": "USD", "InvoiceIssuerName": "Initech",
		"ChargeCategory": "Usage", "ChargeClass": "Correction", "ChargeDescription": "Correction of sandbox time on 2026-11-30",
		"HostProviderName": "e2b", "ServiceProviderName": "e2b", "ServiceName": "Sandbox", "ServiceCategory": "Compute",
		"ResourceId": "e-bo", "Tags": `{"org":"globex"}`, "x_Kind": "correction", "x_SessionId": "b1", "x_AdjustmentId": "",
	}
	if !maps.Equal(rows[7], correction) {
		t.Errorf("got %v, want %v", rows[7], correction)
	}
}

func TestFormulasStayTextAndCreditsStayNumbers(t *testing.T) {
	t.Parallel()
	o := financetest.New(t)
	texts := []string{` =1+1`, `+1`, `-1`, `=HYPERLINK("x","y")`, `@SUM(A1)`}
	for i, text := range texts {
		o.Adjust(events.Adjustment{ID: "c" + string(rune('a'+i)), UserID: text, AmountMicros: -1, Reason: text, SessionID: text, Labels: events.Labels{"org": text}}, "2026-11-05 10:00")
	}
	o.Settle()
	for _, c := range []struct {
		format     finance.Format
		by, number string
		columns    []string
	}{
		{finance.FormatCSV, "user", "amount_usd", []string{"user_id"}},
		{finance.FormatCSV, "label:org", "amount_usd", []string{"label:org"}},
		{finance.FormatFOCUS, "user", "BilledCost", []string{"BillingAccountId", "BillingAccountName", "ChargeDescription", "x_SessionId"}},
	} {
		text, _ := write(t, o, finance.Report{Period: november, Format: c.format}, c.by)
		rows := records(t, text)
		for i, want := range texts {
			for _, column := range c.columns {
				if rows[i][column] != "'"+want || rows[i][c.number] != "-0.000001" {
					t.Errorf("%s of %s: %q and %q", column, c.format, rows[i][column], rows[i][c.number])
				}
			}
		}
	}
	text, _ := write(t, o, finance.Report{Period: november, Format: finance.FormatJSON}, "user")
	var rows []struct {
		User string `json:"user_id"`
	}
	if err := json.Unmarshal([]byte(text), &rows); err != nil || len(rows) != len(texts) || rows[3].User != texts[3] {
		t.Errorf("JSON must keep text as it is: %s, %v", text, err)
	}
}

func TestEmptyPeriodSaysSoAndExportsStayValid(t *testing.T) {
	t.Parallel()
	o := financetest.New(t)
	const empty = "The period is empty: no entries booked in November 2026 (UTC)."
	for format, want := range map[finance.Format][2]string{
		finance.FormatTable: {empty + "\n", ""},
		finance.FormatCSV:   {"user_id,running_ms,amount_micros,amount_usd\n", empty},
		finance.FormatJSON:  {"[]\n", empty},
	} {
		report := finance.Report{Period: november, Format: format}
		text, sum := write(t, o, report, "user")
		if got := [2]string{text, strings.Join(report.Notes(sum), "")}; got != want {
			t.Errorf("%s: got %q, want %q", format, got, want)
		}
	}
}

var errFull = errors.New("no space left on device")

type fullDisk struct{}

func (fullDisk) Write([]byte) (int, error) { return 0, errFull }

func TestReportThatCannotBeWrittenFails(t *testing.T) {
	t.Parallel()
	o := financetest.November(t)
	by, err := ledger.ParseGrouping("user")
	must(t, err)
	for _, format := range []finance.Format{finance.FormatTable, finance.FormatCSV, finance.FormatJSON, finance.FormatFOCUS} {
		err := o.Ledger.Read(t.Context(), func(snapshot *ledger.Snapshot) error {
			_, err := finance.Report{Period: november, By: by, Format: format}.Write(t.Context(), snapshot, fullDisk{})
			return err
		})
		if !errors.Is(err, errFull) {
			t.Errorf("%s: got %v", format, err)
		}
	}
}

func TestWarningsConcernOnlyWhatCanStillChange(t *testing.T) {
	t.Parallel()
	now := december.Start.Add(48 * time.Hour)
	fresh, stale := ledger.State{SettledThrough: now.Add(-time.Second)}, ledger.State{SettledThrough: now.Add(-time.Hour)}
	booked, usage := ledger.BasisBooked, ledger.BasisUsage
	for name, c := range map[string]struct {
		state     ledger.State
		selection ledger.Selection
		backlog   *finance.Backlog
		want      string
	}{
		"caught up":              {fresh, december.Select(booked), nil, ""},
		"stopped":                {stale, december.Select(booked), nil, "settled only through 2026-12-02 23:00:00"},
		"amid an import":         {ledger.State{StreamSeq: 9}, november.Select(booked), nil, "still settling an import"},
		"never run":              {ledger.State{}, november.Select(booked), nil, "settled nothing yet"},
		"stopped, nothing to do": {stale, december.Select(booked), &finance.Backlog{Events: 0}, ""},
		"a backlog":              {fresh, december.Select(booked), &finance.Backlog{Events: 3}, "yet to settle 3 events"},
		"a closed month":         {stale, november.Select(booked), &finance.Backlog{Events: 3}, ""},
		"an import into it":      {fresh, november.Select(booked), &finance.Backlog{Events: 3, Imported: true}, "yet to settle 3 events"},
		"another stream":         {fresh, november.Select(booked), &finance.Backlog{Foreign: true}, "not the one that the ledger last read"},
		"just stopped":           {ledger.State{SettledThrough: now.Add(-30 * time.Second)}, november.Select(usage), nil, "settled only through"},
		"ended, not yet settled": {fresh, ledger.Selection{End: now.Add(-time.Millisecond)}, nil, "settled only through"},
		"its usage":              {stale, november.Select(usage), &finance.Backlog{Events: 3}, "yet to settle 3 events"},
	} {
		got := strings.Join(finance.LagWarnings(c.state, c.selection, c.backlog, now), "\n")
		if (got == "") != (c.want == "") || !strings.Contains(got, c.want) {
			t.Errorf("%s: got %q, want %q", name, got, c.want)
		}
	}
}
