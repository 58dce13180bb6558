package bench_test

import (
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strings"
	"testing"
	"time"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/test/testenv"
)

// office is a settled ledger with a settler and the finance page running.
type office struct {
	db   benchLedger
	srv  *testenv.NATSServer
	load usageLoad
	site string
}

func newOffice(b *testing.B, db benchLedger, srv *testenv.NATSServer, load usageLoad) office {
	addr := testenv.FreeAddr(b)
	startSettler(b, db, srv)
	web, _ := startSettler(b, db, srv, "web", "--http-addr", addr)
	testenv.Eventually(b, "the page is served", func() bool { return strings.Contains(web.Stdout(), addr) })
	return office{db: db, srv: srv, load: load, site: "http://" + addr + "/"}
}

func loadMonth(n int) string { return loadBegins.AddDate(0, n, 0).Format(events.MonthLayout) }

// monthEnd takes each ledger's last month, which in the large one has nine behind it.
func monthEnd(b *testing.B, small, large office) {
	both := func(work string, rounds int, measure func(office) float64) {
		var few, many []float64
		for range rounds {
			few, many = append(few, measure(small)), append(many, measure(large))
		}
		record(b, comparison{fmt.Sprintf("%s at %d entries", work, large.load.events()), fmt.Sprintf("The same at %d", small.load.events()), "ms", many, few, atMost(2)})
	}
	for _, page := range []string{"", "customers", "users", "user", "session", "adjustments", "fallbacks", "variance", "search", "report.csv"} {
		both("The page /"+page, 5, func(o office) float64 { return o.pageTime(b, page) })
	}
	both("Previewing a first close", 3, func(o office) float64 { return o.closeTime(b, o.load.months-1) })
	for month := range large.load.months - 1 {
		large.closeTime(b, month, "--apply")
	}
	both("Previewing the next close", 3, func(o office) float64 { return o.closeTime(b, o.load.months-1) })
	both("The page of a draft statement", 3, func(o office) float64 { return o.pageTime(b, "customers", "statement") })
	both("Closing a month", 1, func(o office) float64 { return o.closeTime(b, o.load.months-1, "--apply") })
	both("The page /statements", 5, func(o office) float64 { return o.pageTime(b, "statements") })
	both("The page of a closed statement", 3, func(o office) float64 { return o.pageTime(b, "customers", "statement") })
}

// closeTime runs until the ledger shows the close, if it is applied.
func (o office) closeTime(b *testing.B, month int, flags ...string) float64 {
	verb, began := startSettler(b, o.db, o.srv, append([]string{"close", "--month", loadMonth(month)}, flags...)...)
	awaitVerb(b, verb)
	took := time.Since(began)
	if want := fmt.Sprint(o.load.events()/o.load.months, "entries"); !strings.Contains(strings.NewReplacer(",", "", " ", "").Replace(verb.Stdout()), want) || verb.Stderr() != "" {
		b.Fatalf("want %s and no warning: %s", want, verb.Output())
	}
	return milliseconds(took)
}

func (o office) pageTime(b *testing.B, page string, switches ...string) float64 {
	query := url.Values{"month": {loadMonth(o.load.months - 1)}}
	for _, name := range switches {
		query.Set(name, "1")
	}
	switch page {
	case "user":
		query.Set("user", loadUser(0))
	case "session":
		query.Set("user", loadUser(0))
		query.Set("session", loadSession(0, o.load.months*readingsPerMonth-1))
	case "search":
		query.Set("q", "AUTH0|9")
	}
	began := time.Now()
	response, err := (&http.Client{Timeout: testenv.Patience}).Get(o.site + page + "?" + query.Encode())
	must(b, err)
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	if must(b, err); response.StatusCode != http.StatusOK {
		b.Fatalf("/%s answered %s: %s", page, response.Status, body)
	}
	return milliseconds(time.Since(began))
}
