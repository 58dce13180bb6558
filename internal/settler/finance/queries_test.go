package finance_test

import (
	"bytes"
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/sandmeter/sandmeter/internal/settler/finance"
	"github.com/sandmeter/sandmeter/internal/settler/finance/financetest"
)

var documentedQuery = regexp.MustCompile("(?s)\n### ([^\n]+)\n[^#]*?```sql\n(.*?)```")

func TestDocumentedQueriesGiveTheRightAnswers(t *testing.T) {
	t.Parallel()
	answers := map[string]string{
		"Can I close the month?":             "t 0",
		"What does each user owe, in cents?": "ada 1.86 | cy 1.54 | bo 1.49",
		"What goes on each customer's invoice?": "acme adjustment 0.00 -0.250000 | acme compute 35.00 3.505860 | acme idle 0.50 0.082800 | " +
			"acme true_up 0.00 0.057380 | globex compute 10.00 1.656000 | globex correction -1.00 -0.165600",
		"What should each provider's bill say?":          "e2b 104400 208800 2.401200 2.401200 | miosa 216000 432000 2.735240 2.735240",
		"What does an hour cost at each provider?":       "e2b 0.1656 | miosa 0.0912",
		"Which days cost the most?":                      "2026-11-03 1.860800 | 2026-11-10 1.785240 | 2026-11-30 1.240400",
		"Who pays for idle time?":                        "ada 0.082800 4.4",
		"Which sessions used both providers?":            "ada a1 0.950000 0.828000",
		"What was booked this month for earlier months?": "2026-11 bo correction -0.165600",
		"Which credits and charges were made by hand?":   "2026-11-30 ticket-17 cy -0.250000 Slow sandbox ",
		"Where do MIOSA's figures differ from ours?":     "m-cy cy 1.785240 1.500000 0.285240",
	}
	doc, err := os.ReadFile("../../../docs/finance.md")
	must(t, err)
	queries := map[string]string{}
	for _, match := range documentedQuery.FindAllStringSubmatch(string(doc), -1) {
		queries[match[1]] = match[2]
	}
	if blocks := bytes.Count(doc, []byte("```sql")); blocks != len(answers) || len(queries) != len(answers) {
		t.Fatalf("the page has %d queries under %d headings, and this test %d answers", blocks, len(queries), len(answers))
	}
	o := financetest.November(t)
	_, err = finance.Close(t.Context(), o.Ledger, openStream(t, o), november, "maria")
	must(t, err)
	o.Settle()
	conn, err := pgconn.Connect(t.Context(), o.AnalystURL)
	must(t, err)
	defer func() { must(t, conn.Close(t.Context())) }()
	ask := func(question, want string) {
		result := conn.ExecParams(t.Context(), queries[question], nil, nil, nil, nil).Read()
		var rows []string
		for _, row := range result.Rows {
			rows = append(rows, string(bytes.Join(row, []byte(" "))))
		}
		if got := strings.Join(rows, " | "); result.Err != nil || got != want {
			t.Errorf("%s\n got %s\nwant %s\n%v", question, got, want, result.Err)
		}
	}
	for question, want := range answers {
		ask(question, want)
	}
	o.Garble("sandbox.usage.e2b.x")
	o.Settle()
	ask("Can I close the month?", "t 1")
	apply(t, o, plan(t, o, dearer(t)))
	o.Settle()
	ask("What should each provider's bill say?", "e2b 104400 208800 2.401200 2.900000 | miosa 216000 432000 2.735240 3.000000")
}
