package finance_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/xuri/excelize/v2"

	"github.com/sandmeter/sandmeter/internal/settler/finance/financetest"
)

// creditedUsers gives a ledger that knows everybody whom testdata/credits.csv means, and an analyst who has that file.
func creditedUsers(t *testing.T) (*financetest.Office, analyst) {
	o := financetest.New(t)
	orgs := map[string]string{"José Müller": "globex", "user-006": "Initech, Inc."}
	for _, n := range []int{0, 1, 2, 3, 4, 5, 7} {
		orgs[fmt.Sprintf("user-%03d", n)] = "acme"
	}
	sandboxes := 0
	for user, org := range orgs {
		sandboxes++
		o.Meter(financetest.Use{Provider: "e2b", Sandbox: fmt.Sprint("e", sandboxes), User: user, Session: "s1", Org: org, From: "2026-11-03 08:00", Time: time.Hour})
	}
	o.Settle()
	a := newAnalyst(t, o, "NATS_URL="+o.NATS.URL())
	credits, err := os.ReadFile("testdata/credits.csv")
	must(t, err)
	a.save("credits.csv", string(credits))
	a.save("mended.csv", strings.NewReplacer("User-003", "user-003", "Acme", "acme").Replace(string(credits)))
	return o, a
}

func (a analyst) save(name, content string) {
	a.t.Helper()
	must(a.t, os.WriteFile(filepath.Join(a.dir, name), []byte(content), 0o600))
}

func wantPhrases(t *testing.T, text string, phrases ...string) {
	t.Helper()
	for _, phrase := range phrases {
		if !strings.Contains(strings.Join(strings.Fields(text), " "), phrase) {
			t.Errorf("%q is missing from:\n%s", phrase, text)
		}
	}
}

func TestASheetOfCreditsIsPostedWholeOnceItsSlipsAreMended(t *testing.T) {
	t.Parallel()
	o, a := creditedUsers(t)
	before := o.Messages()
	slips := []string{`Row 6: The ledger has no other entry for "User-003". Did you mean "user-003"?`, `Row 7: No session of "user-004" has had the label org="Acme". Did you mean "acme"?`}
	wantPhrases(t, a.want("settler adjust --file credits.csv", 0, slips...), "#1003 José Müller", "Nothing was posted")
	a.want("settler adjust --file credits.csv --apply", 1, append(slips, "--allow-new")...)
	a.want("settler adjust --file mended.csv", 0)
	if got := o.Messages(); got != before {
		t.Fatalf("%d messages were posted by previews and a refusal", got-before)
	}

	wantPhrases(t, a.want("settler adjust --file mended.csv --apply --author 'Grace H'", 0), "Posted 9 adjustments, -$3.65 in all")
	wantPhrases(t, a.want("settler adjust --file mended.csv --apply", 0), "Nothing posted")
	o.Settle()
	wantPhrases(t, a.want("settler adjust --file mended.csv --apply", 0), "Nothing posted")
	want := "#1003|José Müller|globex|-100000|Grace H CN/2026/0007|user-005|acme|-300000|Grace H INC 1002|user-001|acme|-250000|Grace H " +
		"INC-1001|user-000|acme|-1500000|Grace H INC-1004|user-002|acme|-300000|Grace H INC-1005|user-003|acme|-300000|Grace H " +
		"INC-1006|user-004|acme|-300000|Grace H INC-1008|user-006|Initech, Inc.|-300000|Grace H INC-1009|user-007|acme|-300000|Grace H"
	if got := o.Query(`SELECT string_agg(concat_ws('|', adjustment_id, user_id, labels ->> 'org', amount_micros, author), ' ' ORDER BY adjustment_id)
		FROM ledger.entries WHERE kind = 'adjustment'`); got != want {
		t.Errorf("the ledger has\n%s\nwant\n%s", got, want)
	}
}

func TestOneBadRowPostsNone(t *testing.T) {
	t.Parallel()
	o, a := creditedUsers(t)
	a.want("settler adjust --id 'taken ' --user user-000 --usd -1 --reason r", 0)
	before := o.Messages()
	for rows, phrase := range map[string]string{
		"b,user-001,lots,r":          `row 3: the amount "lots"`,
		"b,user-001,-1,":             "row 3: reason is empty",
		"b,user-001,0,r":             "zero",
		"a,user-001,-1,r":            `row 2 has the ID "a" too`,
		"b,user-001,-1,r,3/4/2026":   "3/4/2026",
		"taken,user-000,-2,r":        "has amount -$1.00",
		"b,user-001,-1,r,,no-such-1": `has had no session "no-such-1"`,
	} {
		a.save("rows.csv", "id,user,usd,reason,for,session\na,user-000,-1,sound\n"+rows+"\n")
		a.want("settler adjust --file rows.csv --apply", 1, phrase)
	}
	a.save("rows.csv", "id,user,reason\na,user-000,r\n")
	a.want("settler adjust --file rows.csv --apply", 1, "usd")
	a.want("settler adjust --file mended.csv --user ada", 80, "--file", "--user")
	if got := o.Messages(); got != before {
		t.Errorf("%d messages were posted", got-before)
	}
}

func TestAWorkbookOfCreditsKeepsItsIDsDatesAndNewNames(t *testing.T) {
	t.Parallel()
	o, a := creditedUsers(t)
	book := excelize.NewFile()
	for i, row := range [][]any{
		{"Credits for November"}, {},
		{"ID", "USER", "Label:Org", "USD", "Reason", "For"},
		{"000123", "user-000", "acme", -0.07, "Outage", time.Date(2026, 11, 3, 0, 0, 0, 0, time.UTC)},
		{4711, "newcomer", "hooli", 12.5, "Set-up fee", "Nov 2026"},
	} {
		must(t, book.SetSheetRow("Sheet1", fmt.Sprint("A", i+1), &row))
	}
	must(t, book.SaveAs(filepath.Join(a.dir, "credits.xlsx")))
	a.want("settler adjust --file credits.xlsx --apply", 1, `no other entry for "newcomer"`)
	a.want("settler adjust --file credits.xlsx --apply --allow-new", 0, `no other entry for "newcomer"`)
	o.Settle()
	const want = "000123|acme|-70000|11-03|11-04 4711|hooli|12500000|11-01|12-01"
	if got := o.Query(`SELECT string_agg(concat_ws('|', adjustment_id, labels ->> 'org', amount_micros,
		to_char(period_start AT TIME ZONE 'UTC', 'MM-DD'), to_char(period_end AT TIME ZONE 'UTC', 'MM-DD')), ' ' ORDER BY adjustment_id)
		FROM ledger.entries WHERE kind = 'adjustment'`); got != want {
		t.Errorf("the ledger has %s, want %s", got, want)
	}
}

func TestASingleAdjustmentWarnsOfTheSameSlips(t *testing.T) {
	t.Parallel()
	_, a := creditedUsers(t)
	a.want("settler adjust --id 'INC 1' --user 'jose muller' --usd '$1.50' --reason r", 0, `Did you mean "José Müller"?`)
	a.want("settler adjust --id '#2' --user user-000 --usd -1 --reason r --label org=globex", 0, `Their sessions have had "acme"`)
}
