//go:build browser

package web_test

import (
	"context"
	"flag"
	"fmt"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/chromedp/chromedp"
	"github.com/chromedp/chromedp/kb"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/settler/finance"
	"github.com/sandmeter/sandmeter/internal/settler/finance/financetest"
	"github.com/sandmeter/sandmeter/internal/settler/finance/web"
	"github.com/sandmeter/sandmeter/internal/test/testenv"
)

var screenshots = flag.String("screenshots", "", "folder in which to save pictures of the pages, with sample data")

// browser is a tab of a headless Chromium.
type browser struct {
	t   *testing.T
	ctx context.Context
}

func newBrowser(t *testing.T) browser {
	t.Helper()
	opts := append(chromedp.DefaultExecAllocatorOptions[:], chromedp.ExecPath(findChromium(t)), chromedp.DisableGPU,
		chromedp.WSURLReadTimeout(testenv.Patience), chromedp.Flag("disable-quic", true), chromedp.Flag("disable-component-update", true),
		// The test's proxy has a certificate of its own making.
		chromedp.IgnoreCertErrors,
		// Nothing but the test's own server can be reached.
		chromedp.Flag("host-resolver-rules", "MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"))
	if os.Geteuid() == 0 {
		opts = append(opts, chromedp.NoSandbox)
	}
	ctx, cancel := context.WithTimeout(context.Background(), 3*testenv.Patience)
	t.Cleanup(cancel)
	ctx, cancel = chromedp.NewExecAllocator(ctx, opts...)
	t.Cleanup(cancel)
	ctx, cancel = chromedp.NewContext(ctx)
	t.Cleanup(cancel)
	return browser{t, ctx}
}

func findChromium(t *testing.T) string {
	for _, name := range []string{os.Getenv("CHROMIUM"), "chromium", "chromium-browser", "google-chrome", "/Applications/Google Chrome.app/Contents/MacOS/Google Chrome"} {
		if path, err := exec.LookPath(name); err == nil {
			return path
		}
	}
	t.Fatal("this test needs Chromium or Chrome: install one, or set CHROMIUM to its path")
	return ""
}

// load does something that leads to another page, and waits for that page.
func (b browser) load(action chromedp.Action[chromedp.Void]) {
	b.t.Helper()
	response, err := chromedp.RunResponse(b.ctx, action)
	must(b.t, err)
	if response.Status != http.StatusOK {
		b.t.Fatalf("%s: status %d", response.URL, response.Status)
	}
}

func (b browser) resize(width int64) {
	must(b.t, chromedp.Do(b.ctx, chromedp.EmulateViewport(width, 700)))
}

func (b browser) want(expression, want string) {
	b.t.Helper()
	got, err := chromedp.Run(b.ctx, chromedp.Evaluate[string]("String("+expression+")"))
	if err != nil || got != want {
		b.t.Errorf("%s is %q, want %q (%v)", expression, got, want, err)
	}
}

// behindProxy serves the page as an operator would: with TLS ended by a proxy, under /finance/. It gives that address, signed in.
func behindProxy(t *testing.T, o *financetest.Office, keepPrefix bool) string {
	page := httptest.NewServer(web.Handler(o.Ledger, web.Config{Token: "s3cret", Log: testenv.Logger(t)}))
	t.Cleanup(page.Close)
	target, err := url.Parse(page.URL)
	must(t, err)
	var proxy http.Handler = httputil.NewSingleHostReverseProxy(target)
	if !keepPrefix {
		proxy = http.StripPrefix("/finance", proxy)
	}
	mux := http.NewServeMux()
	mux.Handle("/finance/", proxy)
	front := httptest.NewTLSServer(mux)
	t.Cleanup(front.Close)
	return strings.Replace(front.URL, "//", "//analyst:s3cret@", 1) + "/finance/"
}

// shows checks an element's text, and that the page is styled, fits the window, hides no figure and has run nobody's HTML.
func (b browser) shows(selector, text string) {
	b.t.Helper()
	b.want(fmt.Sprintf("document.querySelector(%q).textContent", selector), text)
	b.want(`document.querySelectorAll("#x, script").length`, "0")
	b.want(`document.documentElement.scrollWidth <= innerWidth`, "true")
	b.want(`getComputedStyle(document.querySelector("main")).display`, "grid")
	b.want(`[...document.querySelectorAll("td, dd, data")].filter(e => e.textContent.trim() && !e.checkVisibility()).length`, "0")
}

func (b browser) click(selector string) {
	b.t.Helper()
	b.load(chromedp.Click(chromedp.CSS(selector)))
}

func TestBrowserGoesFromMonthToEntriesAndHTMLStaysText(t *testing.T) {
	t.Parallel()
	hostile := `"><img id=x src=x onerror=alert(1)></title><script>alert(2)</script>&a=b#/../` + strings.Repeat("W", 100)
	o := financetest.November(t)
	o.Meter(financetest.Use{Provider: "e2b", Sandbox: "e-x", User: hostile, Session: "x1", Org: "<b id=x>", From: "2026-11-12 00:00", Time: 30 * time.Hour})
	o.Settle()
	b := newBrowser(t)
	for _, width := range []int64{1280, 360} {
		b.resize(width)
		b.load(chromedp.Navigate(behindProxy(t, o, width == 360) + "?month=2026-12"))
		b.click("[rel=prev]")
		b.shows("#users a", hostile)
		b.want(`[...document.querySelectorAll(".chart rect")].filter(r => r.getBoundingClientRect().height > 10).length`, "5")
		b.click("#customers a")
		b.shows("h1", "<b id=x>")
		b.click("#users a")
		b.shows("h1", hostile)
		b.click("#sessions a")
		b.shows("#entries .amount", "$4.968000")
		b.click(".months button")
		b.shows("#entries .label", "org: <b id=x>")
		b.shows("#entries code", "e-x")
		b.click(`.tabs [href^="adjustments"]`)
		b.shows("#adjustments td", "ticket-17")
		b.click(`.tabs [href^="statements"]`)
		b.click(`#statements a`)
		b.shows("h1 .badge", "Draft")
	}
	if *screenshots != "" {
		saveScreenshots(t, b)
	}
}

// tabTo presses Tab until the focus, which must show, is on the element.
func (b browser) tabTo(selector string) {
	b.t.Helper()
	for range 60 {
		must(b.t, chromedp.Do(b.ctx, chromedp.KeyEvent(kb.Tab)))
		there, err := chromedp.Run(b.ctx, chromedp.Evaluate[bool](fmt.Sprintf("document.activeElement.matches(%q)", selector)))
		must(b.t, err)
		if there {
			b.want(`getComputedStyle(document.activeElement).outlineStyle`, "solid")
			return
		}
	}
	b.t.Fatalf("the keyboard does not reach %s", selector)
}

func TestBrowserIsUsedByKeyboardAlone(t *testing.T) {
	t.Parallel()
	b := newBrowser(t)
	b.load(chromedp.Navigate(behindProxy(t, financetest.November(t), false) + "?month=2026-11"))
	b.tabTo("[type=search]")
	b.load(chromedp.KeyEvent(" GloBex " + kb.Enter))
	for _, step := range []struct{ link, heading string }{{"#labels a", "globex"}, {"#users a", "bo"}, {"#sessions a", "b1"}} {
		b.tabTo(step.link)
		b.load(chromedp.KeyEvent(kb.Enter))
		b.shows("h1", step.heading)
	}
}

// saveScreenshots makes overview-1200.png, which is docs/images/finance.png, and others to look over.
func saveScreenshots(t *testing.T, b browser) {
	server := httptest.NewServer(web.Handler(sampleMonth(t).Ledger, web.Config{}))
	defer server.Close()
	for _, width := range []int64{1200, 390} {
		b.resize(width)
		save := func(name string) {
			png, err := chromedp.Run(b.ctx, chromedp.FullScreenshot(100))
			must(t, err)
			must(t, os.WriteFile(filepath.Join(*screenshots, fmt.Sprintf("%s-%d.png", name, width)), png, 0o644))
		}
		b.load(chromedp.Navigate(server.URL + "/?month=2026-11"))
		save("overview")
		for _, next := range [][2]string{{"#fallbacks a", "session"}, {".trail .name", "user"}, {`.tabs [href^="adjustments"]`, "adjustments"},
			{`.tabs [href^="statements"]`, "statements"}, {`#statements [href*="month=2026-11"]`, "statement"}, {"#customers a", "customer"}} {
			b.click(next[0])
			save(next[1])
		}
	}
}

// sampleMonth is a November in which MIOSA is rolled out, after an October on E2B.
func sampleMonth(t *testing.T) *financetest.Office {
	o, random := financetest.New(t), rand.New(rand.NewPCG(1, 2))
	teams := []string{"research", "support", "code-review", "data-import", "qa", "docs", "triage", "release"}
	customers := []string{"Acme", "Globex", "Initech, Inc.", "Umbrella", "Hooli"}
	for day := -30; day <= 30; day++ {
		sessions := 26 + day/3 + random.IntN(8)
		if (day+35)%7 <= 1 {
			sessions /= 2
		}
		for range sessions {
			n := min(random.IntN(len(teams)), random.IntN(len(teams)))
			team, from := teams[n], time.Date(2026, time.November, day, 6, 0, 0, 0, time.UTC)
			u := financetest.Use{
				Provider: events.E2B, Sandbox: fmt.Sprintf("%012x", random.Uint64()>>16), User: team + "-agent", Session: fmt.Sprintf("run-%06x", random.Uint32()>>8),
				Org: customers[n%len(customers)], From: from.Format("2006-01-02 15:04"), Time: time.Duration(60+random.IntN(600)) * time.Minute,
			}
			if random.IntN(30) < day-5 {
				u.Provider = events.MIOSA
				if random.IntN(90) == 0 {
					u.Reported = 60_000
				}
			}
			o.Meter(u)
			if u.Provider == events.MIOSA && random.IntN(25) == 0 {
				u.Provider, u.Sandbox, u.Reported, u.From, u.Time = events.E2B, "i"+u.Sandbox, 0, u.From[:11]+"18:00", u.Time/3
				o.Meter(u)
			}
			u.Session, u.From, u.Time = "", u.From[:11]+"22:00", time.Duration(random.IntN(40))*time.Minute
			o.Meter(u)
		}
	}
	o.Adjust(events.Adjustment{ID: "INC-1001", UserID: "support-agent", AmountMicros: -12_500_000, Reason: "Outage of 18 November", Author: "finance", Labels: events.Labels{"org": "Globex"}}, "2026-11-20 12:00")
	o.Settle()
	// The page lists every month since the last close, and so November whatever today is.
	stream, err := finance.OpenStream(t.Context(), o.JS)
	must(t, err)
	_, err = finance.Close(t.Context(), o.Ledger, stream, finance.MonthOf(o.At("2026-10-01 00:00")), "finance")
	must(t, err)
	o.Settle()
	return o
}
