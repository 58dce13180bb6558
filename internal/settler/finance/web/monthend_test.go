package web_test

import (
	"fmt"
	"net/http"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/settler/finance/financetest"
	"github.com/sandmeter/sandmeter/internal/settler/finance/web"
)

func TestACustomersRowLeadsToItsUsersAndItsDownload(t *testing.T) {
	t.Parallel()
	h := web.Handler(financetest.November(t).Ledger, web.Config{})
	wantText(t, h, "/customers?month=2026-11", http.StatusOK, "acme 35h 30m", "$3.396040", "globex 10h 00m", "$1.656000")
	wantText(t, h, "/customers?month=2026-12", http.StatusOK, "$1.656000 −90.0% $0.165600")
	row := regexp.MustCompile(`(?s)href="([^"]*)">globex<.*?href="([^"]*)">CSV<`).FindStringSubmatch(get(h, "/customers?month=2026-11").Body.String())
	if row == nil {
		t.Fatal("globex has no row with links")
	}
	link := func(i int) string { return "/" + strings.ReplaceAll(row[i], "&amp;", "&") }
	wantText(t, h, link(1), http.StatusOK, "globex", "Total $1.656000", "bo 10h 00m")
	if got := get(h, link(2)).Body.String(); got != "label:org,user_id,running_ms,amount_micros,amount_usd\nglobex,bo,36000000,1656000,1.656000\n" {
		t.Errorf("the download is %q", got)
	}
}

func TestSearchForgivesCaseAccentsAndSpaces(t *testing.T) {
	t.Parallel()
	o := financetest.November(t)
	o.Meter(financetest.Use{Provider: "e2b", Sandbox: "e-j", User: "José Müller", Session: "s", From: "2026-10-04 10:00", Time: time.Hour})
	o.Settle()
	h := web.Handler(o.Ledger, web.Config{})
	for _, typed := range []string{"jos%C3%A9", "Jos%C3%A9+M%C3%BCller+", "JOSE++MULLER"} {
		wantText(t, h, "/search?month=2026-11&q="+typed, http.StatusOK, "Users José Müller")
	}
	wantText(t, h, "/search?q=nobody", http.StatusOK, "no such user")
	wantText(t, h, "/search?month=2027-01&q=globex", http.StatusOK, "labels in January 2027 None matches in this month")
	wantText(t, h, "/user?user=nobody", http.StatusNotFound, "no such user")
	wantText(t, h, "/user?user=jos%C3%A9", http.StatusNotFound, "Users José Müller")
	for _, page := range []string{"/", "/customers", "/users", "/user?user=ada", "/session?user=ada", "/adjustments", "/statements", "/fallbacks", "/variance", "/?month=soon", "/nowhere"} {
		if body := get(h, page).Body.String(); !strings.Contains(body, `role="search"`) || !strings.Contains(body, `class="brand" href="./?month=`) {
			t.Errorf("%s lacks the search box or the way back: %s", page, body)
		}
	}
}

func TestAdjustmentsAreListedAndDoNotMoveASessionsStart(t *testing.T) {
	t.Parallel()
	o := financetest.November(t)
	o.Adjust(events.Adjustment{
		ID: "late-1", UserID: "ada", SessionID: "a1", AmountMicros: -1_500_000, Reason: "Outage", Author: "grace",
		From: o.At("2026-10-01 00:00"), To: o.At("2026-11-01 00:00"),
	}, "2026-11-30 23:40")
	o.Settle()
	h := web.Handler(o.Ledger, web.Config{})
	wantText(t, h, "/adjustments?month=2026-11", http.StatusOK, "late-1 ada Outage October 2026 30 Nov 2026 by grace −$1.50 ticket-17 cy")
	wantText(t, h, "/user?month=2026-11&user=ada", http.StatusOK, "a1 3 Nov 2026, 08:00:00")
}

func TestAFallbackIsListedAcrossMonthsAndPages(t *testing.T) {
	t.Parallel()
	o := financetest.New(t)
	for i := range 150 {
		from := fmt.Sprintf("2026-10-31 %02d:%02d", 20+i/60, i%60)
		o.Meter(financetest.Use{Provider: "miosa", Sandbox: "m", User: "ada", Session: "night", From: from, Time: time.Minute})
	}
	o.Meter(financetest.Use{Provider: "e2b", Sandbox: "e", User: "ada", Session: "night", From: "2026-11-01 00:10", Time: time.Hour})
	o.Settle()
	h := web.Handler(o.Ledger, web.Config{})
	for _, month := range []string{"2026-10", "2026-11"} {
		wantText(t, h, "/fallbacks?month="+month, http.StatusOK, "night ada MIOSA $0.223200 E2B $0.165600")
		wantText(t, h, "/session?user=ada&session=night&month="+month, http.StatusOK, "MIOSA in all months $0.223200", "E2B in all months $0.165600")
	}
}

func TestDownloadsThatDifferHaveNamesThatDiffer(t *testing.T) {
	t.Parallel()
	h := web.Handler(financetest.November(t).Ledger, web.Config{})
	names := map[string]string{}
	for _, query := range []string{"format=focus", "format=focus&user=ada", "format=focus&user=Ada", "format=focus&user=%E5%B1%B1", "format=focus&user=%E7%94%B0",
		"by=user", "by=user&statement=1", "by=user&label=org&value=acme", "by=user&label=org&none=1", "by=day"} {
		name := get(h, "/report.csv?month=2026-11&"+query).Header().Get("Content-Disposition")
		if other, taken := names[strings.ToLower(name)]; taken || name == "" {
			t.Errorf("%s and %s are both %q", query, other, name)
		}
		names[strings.ToLower(name)] = query
	}
}
