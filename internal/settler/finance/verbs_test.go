package finance_test

import (
	"io"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/sandmeter/sandmeter/internal/ledger"
	"github.com/sandmeter/sandmeter/internal/settler/finance/financetest"
	"github.com/sandmeter/sandmeter/internal/test/testenv"
)

// analyst types commands into a shell that has settler on its path.
type analyst struct {
	t        *testing.T
	dir, bin string
	env      []string
}

func newAnalyst(t *testing.T, o *financetest.Office, env ...string) analyst {
	return analyst{t, t.TempDir(), filepath.Dir(testenv.Build(t, "settler")), append(env, "DATABASE_URL="+o.AnalystURL, "TZ=America/Los_Angeles")}
}

func (a analyst) start(line string) *testenv.Process {
	env := slices.Concat(a.env, []string{"DIR=" + a.dir, "BIN=" + a.bin})
	return testenv.Start(a.t, "/bin/sh", env, "-c", `cd "$DIR" && PATH="$BIN:$PATH" && exec `+line)
}

// want runs a line, and checks its exit code and that standard error has each phrase, or else is empty.
func (a analyst) want(line string, code int, phrases ...string) (stdout string) {
	a.t.Helper()
	p := a.start(line)
	got := p.Wait()
	missing := slices.ContainsFunc(phrases, func(phrase string) bool { return !strings.Contains(p.Stderr(), phrase) })
	if got != code || missing || phrases == nil && p.Stderr() != "" {
		a.t.Errorf("%s\nexited %d with %q, want %d with %q", line, got, p.Stderr(), code, phrases)
	}
	return p.Stdout()
}

func TestTheDocumentedMonthPrintsWhatTheDocsShow(t *testing.T) {
	t.Parallel()
	doc, err := os.ReadFile("../../../docs/finance.md")
	must(t, err)
	blocks := func(language string) [][]string {
		return regexp.MustCompile("(?s)```"+language+"\n(.*?)```").FindAllStringSubmatch(string(doc), -1)
	}
	o := financetest.November(t)
	use := financetest.Use{Provider: "e2b", Sandbox: "e-dee", User: "dee", Session: "d1", Org: "globex", From: "2026-11-04 10:00", Time: time.Hour}
	o.Lose(use)
	use.From = "2026-11-04 11:00"
	o.Meter(use)
	o.Settle()
	nats := "NATS_URL=" + o.NATS.URL()
	testenv.Start(t, testenv.Build(t, "settler"), []string{nats, "DATABASE_URL=" + o.OwnerURL, "HTTP_ADDR=" + testenv.FreeAddr(t)})
	a := newAnalyst(t, o, nats)
	must(t, os.WriteFile(filepath.Join(a.dir, "rates.json"), []byte(blocks("json")[0][1]), 0o600))
	must(t, os.WriteFile(filepath.Join(a.dir, "credits.csv"), []byte(blocks("csv")[0][1]), 0o600))
	for _, block := range blocks("console") {
		for _, step := range strings.Split("\n"+block[1], "\n$ ")[1:] {
			line, want, _ := strings.Cut(step, "\n")
			p := a.start(line)
			if code, got := p.Wait(), p.Output(); code != 0 || strings.TrimSpace(got) != strings.TrimSpace(want) {
				t.Errorf("$ %s\n%s(exit code %d), but the docs show\n%s", line, got, code, want)
			}
			testenv.Eventually(t, "the settler catches up", func() (done bool) {
				must(t, o.Ledger.Read(t.Context(), func(snapshot *ledger.Snapshot) error {
					done = int(snapshot.State.StreamSeq) == o.Messages()
					return nil
				}))
				return done
			})
		}
	}
	export, err := os.ReadFile(filepath.Join(a.dir, "november.csv"))
	must(t, err)
	if rows := records(t, string(export)); len(rows) != 16 {
		t.Errorf("the export has %d rows, want the statement's 16 entries", len(rows))
	}
	// 16.5 hours on E2B, 30 on MIOSA at $0.10, and five credits.
	wantNovember(t, o, 2_732_400+3_000_000-250_000-1_500_000-250_000-100_000-200_000)
}

func TestReportWarnsOnStandardErrorAndNeedsNoNATS(t *testing.T) {
	t.Parallel()
	o := financetest.November(t)
	const line = "settler report --month 2026-11 --basis usage --user bo --format csv"
	const want = "user_id,running_ms,amount_micros,amount_usd\nbo,32400000,1490400,1.490400\n"
	check := func(a analyst, line string, phrases ...string) {
		t.Helper()
		if got := a.want(line, 0, phrases...); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
	alone := newAnalyst(t, o)
	check(alone, line)
	use := financetest.Use{Provider: "e2b", Sandbox: "e-dee", User: "dee", From: "2026-11-04 10:00", Time: time.Hour}
	o.Lose(use)
	o.Meter(use)
	o.Garble("sandbox.usage.e2b.x")
	check(alone, line+" --nats-url "+o.NATS.URL(), "warning: The ledger is behind: it has yet to settle 2 events")
	o.Settle()
	check(alone, line, "gaps in the readings of 1 sandbox", "rejected 1 event")
	o.NATS.Stop()
	check(newAnalyst(t, o, "NATS_URL="+o.NATS.URL()), line, "not compared with the usage stream")
}

func TestASettledMonthWarnsOfAnImportButNotOfNewEvents(t *testing.T) {
	t.Parallel()
	o := financetest.New(t)
	o.SettleAsOf(december.End)
	a := newAnalyst(t, o, "NATS_URL="+o.NATS.URL())
	a.want("settler adjust --id x --user ada --usd -1 --reason r", 0, "no other entry")
	a.want("settler report --month 2026-11", 0)
	o.Meter(financetest.Use{Provider: "e2b", Sandbox: "e-dee", User: "dee", From: "2026-11-04 10:00", Time: time.Hour})
	a.want("settler adjust --id y --user ada --usd -1 --reason r", 0, "no other entry")
	a.want("settler report --month 2026-11", 0, "yet to settle 3 events")
}

func TestACreditSentToAnotherDeploymentWarns(t *testing.T) {
	t.Parallel()
	o := financetest.November(t)
	const line = "settler adjust --id x --user ada --usd -1 --reason r"
	newAnalyst(t, o, "NATS_URL="+testenv.NATS(t).URL()).want(line, 0, "not the one that the ledger last read")
	newAnalyst(t, o, "NATS_URL="+o.NATS.URL()).want(line, 0)
}

func TestAnArchiveOfALedgerThatIsBehindWarns(t *testing.T) {
	t.Parallel()
	o := financetest.NovemberAsOf(t, time.Now().Add(-time.Hour))
	out := newAnalyst(t, o).want("settler archive --database-url '"+o.OwnerURL+"'", 0, "Archived 9 events", "The ledger is behind")
	if lines := strings.Count(out, "\n"); lines != 9 {
		t.Errorf("the archive has %d lines, want 9", lines)
	}
}

func TestMistakesAreNamedAndPostNothing(t *testing.T) {
	t.Parallel()
	o := financetest.November(t)
	a := newAnalyst(t, o, "NATS_URL="+o.NATS.URL())
	rates := `[{"provider":"miosa","from":"2026-01-01","vcpu_hour_usd":1,"gib_hour_usd":0}]`
	must(t, os.WriteFile(filepath.Join(a.dir, "miosa.json"), []byte(rates), 0o600))
	before := o.Messages()
	const usage, failure = 80, 1
	const adjust, reprice = "settler adjust --user ada --reason r ", "settler reprice --from 2026-11-01 --to 2026-11-30 "
	a.want(adjust+"--id x --usd -1.5000001", failure, "at most six decimals")
	a.want(adjust+"--id x --usd 0", failure, "zero")
	a.want(adjust+"--usd --id x", usage, "--usd: expected a value")
	a.want(adjust+"--id 'a\tb' --usd=-1", failure, "id must be")
	a.want(adjust+"--id x --usd -1 --usd -100", usage, "--usd is given twice")
	a.want(adjust+"--id x", usage, "--usd")
	a.want(adjust+"--id x --usd -1 --for November", failure, "--for must be")
	a.want(adjust+"--id x --usd -1 --for 2926-11", failure, "more than a year ahead")
	a.want(adjust+"--id x --usd -1 --label =x", failure, "--label must be KEY=VALUE")
	a.want(adjust+"--id x --usd -1 --label org=a --label org=b", failure, `gives "org" twice`)
	a.want(adjust+"--id ticket-17 --usd -1", failure, `ticket-17 has user "cy", amount -$0.25`)
	a.want(adjust+"--id reprice-00000000000000000000000000000000-1 --usd -1", failure, "kept for repricing")
	a.want(reprice+"--apply --rates miosa.json", failure, "no e2b rate for usage on 2026-11-03")
	a.want(reprice+"--apply --rates ''", usage, "--rates: the value is empty")
	a.want(reprice+"--apply --rates none.json", failure, "none.json")
	a.want("settler report --user ''", usage, "--user: the value is empty")
	a.want("settler report --month 13/2026 --by colour", failure, "--month must be", "--by must be")
	a.want("settler web --http-addr :0", failure, "WEB_TOKEN")
	if out := a.want(reprice+"--rates miosa.json --provider MIOSA", 0); !strings.Contains(out, "Add --apply to post 3 adjustments, $57.26476 in all") {
		t.Errorf("preview: %s", out)
	}
	if got := o.Messages(); got != before {
		t.Errorf("%d messages were posted", got-before)
	}
	if out := a.want("settler adjust --id x --user -adda --usd -.5 --reason '-1 day'", 0, `no other entry for "-adda"`); out != "Posted adjustment x: a credit of $0.50 to -adda.\n" {
		t.Errorf("got %q", out)
	}
}

func TestWebServesThePageUntilItIsStopped(t *testing.T) {
	t.Parallel()
	o, addr := financetest.November(t), testenv.FreeAddr(t)
	p := newAnalyst(t, o, "HTTP_ADDR="+addr, "WEB_TOKEN=s3cret").start("settler web")
	testenv.Eventually(t, "the address is printed", func() bool { return strings.Contains(p.Stdout(), "http://"+addr+"/") })
	for url, want := range map[string]string{addr + "/readyz": "ready", addr + "/": "Sign in", "a:s3cret@" + addr + "/?month=2026-11": "$5.05"} {
		response, err := (&http.Client{Timeout: testenv.Patience}).Get("http://" + url)
		must(t, err)
		body, err := io.ReadAll(response.Body)
		must(t, response.Body.Close())
		if err != nil || !strings.Contains(string(body), want) {
			t.Errorf("%s: got %s, %v; want %s", url, body, err, want)
		}
	}
	if p.Signal(syscall.SIGTERM); p.Wait() != 0 {
		t.Errorf("it did not stop cleanly: %s", p.Output())
	}
}
