package web_test

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/ledger"
	"github.com/sandmeter/sandmeter/internal/settler/finance/financetest"
	"github.com/sandmeter/sandmeter/internal/settler/finance/web"
	"github.com/sandmeter/sandmeter/internal/test/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func get(h http.Handler, target string, changes ...func(*http.Request)) *httptest.ResponseRecorder {
	r := httptest.NewRequest(http.MethodGet, "http://127.0.0.1:8090"+target, nil)
	r.RemoteAddr = "127.0.0.1:50000"
	for _, change := range changes {
		change(r)
	}
	w := httptest.NewRecorder()
	h.ServeHTTP(w, r)
	return w
}

// markup is what stands between two pieces of text. An amount's fractions of a cent are in a tag of their own.
var markup = regexp.MustCompile(`(<[^>]*>|\s)+`)

func wantText(t *testing.T, h http.Handler, target string, status int, phrases ...string) {
	t.Helper()
	w := get(h, target)
	text := markup.ReplaceAllString(strings.ReplaceAll(w.Body.String(), `<span class="fine">`, ""), " ")
	if w.Code != status {
		t.Errorf("%s: status %d, want %d: %s", target, w.Code, status, text)
	}
	for _, phrase := range phrases {
		if !strings.Contains(text, phrase) {
			t.Errorf("%s lacks %q: %s", target, phrase, text)
		}
	}
}

func TestPagesShowTheMonth(t *testing.T) {
	t.Parallel()
	o := financetest.November(t)
	h := web.Handler(o.Ledger, web.Config{Log: testenv.Logger(t)})
	wantText(t, h, "/?month=2026-11", http.StatusOK,
		"Total $5.052040", "Usage $5.302040 45h 30m", "Idle share 1.6% $0.082800", "Adjustments −$0.25", "E2B $2.566800 MIOSA $2.735240",
		"3 November, MIOSA: $0.95", "Total ada 15h 30m 4.4% $0.00 new $1.860800 bo", "a1 ada MIOSA $0.95 E2B $0.828000 $1.778000 Variance",
		"m-cy MIOSA, cy $1.785240 $1.50 $0.285240", "In order")
	wantText(t, h, "/?month=2026-12", http.StatusOK,
		"Total $0.165600 −96.7% on last month's $5.052040 −$0.165600 is for earlier months", "No sandbox differs", "No session used more")
	wantText(t, h, "/?month=2026-10", http.StatusOK, "This month is empty", "Ledger health")
	wantText(t, h, "/user?month=2026-11&user=ada", http.StatusOK, "a1 3 Nov 2026, 08:00:00 MIOSA E2B 15h 00m $1.778000 Idle time and adjustments 30m 00s $0.082800")
	wantText(t, h, "/session?month=2026-11&user=cy", http.StatusOK, "Slow sandbox −$0.25")
	wantText(t, h, "/session?month=2026-12&user=bo&session=b1", http.StatusOK, "30 Nov 2026, 22:00:00 Booked 1 Dec 2026, 00:10:00 correction")
	wantText(t, h, "/fallbacks?month=2026-11", http.StatusOK, "a1 ada MIOSA $0.95 E2B $0.828000 $1.778000")
	wantText(t, h, "/variance?month=2026-11", http.StatusOK, "m-cy")
	wantText(t, h, "/report.csv?month=2026-11&format=focus&user=cy", http.StatusOK, "BilledCost,", "-0.250000,cy")
	csv := get(h, "/report.csv?month=2026-11&by=session&user=bo")
	if csv.Body.String() != "user_id,session_id,running_ms,amount_micros,amount_usd\nbo,b1,36000000,1656000,1.656000\n" ||
		csv.Header().Get("Content-Disposition") != "attachment; filename=sandmeter-2026-11-user-bo-by-session.csv" {
		t.Errorf("download: %v\n%s", csv.Header(), csv.Body)
	}
	for _, bad := range []string{"/?month=soon", "/users?page=0", "/user", "/user?user=%00", "/session?user=%ff", "/report.csv?by=colour"} {
		wantText(t, h, bad, http.StatusBadRequest)
	}

	tiny := financetest.Use{Provider: "e2b", Sandbox: "e-dee", User: "dee", Session: "d1", From: "2026-11-04 10:00", Time: 22 * time.Millisecond}
	o.Lose(tiny)
	o.Meter(tiny)
	o.Garble("sandbox.usage.e2b.x")
	o.Adjust(events.Adjustment{ID: "t1", UserID: "ada", SessionID: "a1", AmountMicros: -500_000, Reason: "Slow"}, "2026-11-30 23:40")
	o.Settle()
	wantText(t, h, "/user?month=2026-11&user=ada", http.StatusOK, "15h 00m $1.278000 with −$0.50 of adjustments")
	wantText(t, h, "/?month=2026-11", http.StatusOK, "dee 0.022s 0.0% $0.00 new $0.000001", "gaps in the readings of 1 sandbox", "rejected 1 event", "Needs attention")
}

func TestLongListsArePaged(t *testing.T) {
	t.Parallel()
	o := financetest.New(t)
	for i := range 101 {
		name := fmt.Sprintf("user%03d", i)
		o.Meter(financetest.Use{Provider: "e2b", Sandbox: name, User: name, Session: "s", From: "2026-11-04 10:00", Time: time.Hour})
	}
	o.Settle()
	h := web.Handler(o.Ledger, web.Config{})
	first, second := get(h, "/users?month=2026-11").Body.String(), get(h, "/users?month=2026-11&page=2").Body.String()
	if strings.Count(first, ">user") != 100 || !strings.Contains(first, `href="./users?month=2026-11&amp;page=2"`) {
		t.Errorf("first page: %s", first)
	}
	if strings.Count(second, ">user") != 1 || !strings.Contains(second, ">user100<") || strings.Contains(second, `id="next"`) {
		t.Errorf("second page: %s", second)
	}
}

func TestOnlyLoopbackOrTheTokenGetsIn(t *testing.T) {
	t.Parallel()
	o := financetest.New(t)
	host := func(name string) func(*http.Request) { return func(r *http.Request) { r.Host = name } }
	header := func(value string) func(*http.Request) {
		return func(r *http.Request) { r.Header.Set("Authorization", value) }
	}
	for name, c := range map[string]struct {
		token  string
		change func(*http.Request)
		want   int
	}{
		"localhost":       {"", host("localhost:8090"), http.StatusOK},
		"IPv6 loopback":   {"", host("[::1]:8090"), http.StatusOK},
		"a rebound name":  {"", host("127.0.0.1.example.com:8090"), http.StatusForbidden},
		"another machine": {"", func(r *http.Request) { r.RemoteAddr = "192.0.2.1:50000" }, http.StatusForbidden},
		"no token":        {"s3cret", host("localhost"), http.StatusUnauthorized},
		"a wrong token":   {"s3cret", header("Bearer s3cre"), http.StatusUnauthorized},
		"a bearer token":  {"s3cret", header("Bearer s3cret"), http.StatusOK},
		"a password":      {"s3cret", func(r *http.Request) { r.Host = "finance.example.com"; r.SetBasicAuth("anyone", "s3cret") }, http.StatusOK},
	} {
		for _, target := range []string{"/", "/report.csv"} {
			w := get(web.Handler(o.Ledger, web.Config{Token: c.token}), target, c.change)
			if w.Code != c.want || !strings.HasPrefix(w.Header().Get("Content-Security-Policy"), "default-src 'none'") {
				t.Errorf("%s at %s: status %d, want %d; %v", name, target, w.Code, c.want, w.Header())
			}
		}
	}
	if w := get(web.Handler(o.Ledger, web.Config{}), "/", func(r *http.Request) { r.Method = http.MethodPost }); w.Code != http.StatusMethodNotAllowed {
		t.Errorf("POST: status %d", w.Code)
	}
	for _, addr := range []string{":0", "0.0.0.0:0", "[::]:0"} {
		if _, err := web.Listen(t.Context(), addr, ""); err == nil || !strings.Contains(err.Error(), "WEB_TOKEN") {
			t.Errorf("listening on %s without a token: %v", addr, err)
		}
	}
}

func TestLedgerThatCannotBeReadIsNotShownAsEmpty(t *testing.T) {
	t.Parallel()
	unmigrated, err := ledger.Open(t.Context(), testenv.Database(t))
	must(t, err)
	defer unmigrated.Close()
	h := web.Handler(unmigrated, web.Config{Log: testenv.Logger(t)})
	wantText(t, h, "/", http.StatusServiceUnavailable, "could not be read")
	wantText(t, h, "/report.csv", http.StatusServiceUnavailable, "could not be read")
}
