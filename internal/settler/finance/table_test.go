package finance

import (
	"strings"
	"testing"
)

func TestTableAlignsWideTextAndDisarmsEscapes(t *testing.T) {
	t.Parallel()
	var out strings.Builder
	tab := newTable(&out, 1, "user", "USD")
	for _, user := range []string{"東京", "\x1b[2J"} {
		if err := tab.row(user, "1.5"); err != nil {
			t.Fatal(err)
		}
	}
	if err := tab.end("Total", "1000.5"); err != nil {
		t.Fatal(err)
	}
	const want = `user          USD
─────────  ──────
東京          1.5
"\x1b[2J"     1.5
─────────  ──────
Total      1000.5
`
	if out.String() != want {
		t.Errorf("got\n%swant\n%s", &out, want)
	}
}

func TestLongTableIsPrintedAsItGoes(t *testing.T) {
	t.Parallel()
	var out strings.Builder
	tab := newTable(&out, 1, "user", "USD")
	const rows = 5 * measuredRows
	for range rows {
		if err := tab.row("ada", "1.5"); err != nil {
			t.Fatal(err)
		}
	}
	if printed := strings.Count(out.String(), "ada"); printed < rows-measuredRows {
		t.Errorf("only %d of %d rows were printed before the end", printed, rows)
	}
	if err := tab.end("Total", "15000.0"); err != nil || strings.Count(out.String(), "ada") != rows {
		t.Errorf("%d of %d rows were printed: %v", strings.Count(out.String(), "ada"), rows, err)
	}
}
