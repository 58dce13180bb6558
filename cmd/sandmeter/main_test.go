package main

import (
	"context"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/jackc/pgx/v5"

	"github.com/sandmeter/sandmeter/internal/stack/standin"
	e2bstandin "github.com/sandmeter/sandmeter/internal/stack/standin/e2b"
	miosastandin "github.com/sandmeter/sandmeter/internal/stack/standin/miosa"
	"github.com/sandmeter/sandmeter/internal/test/testenv"
)

func TestMain(m *testing.M) {
	testenv.SetNATSPasswords()
	testenv.Main(m)
}

// onMIOSA stands in for the rollout flag, which counts only if it is read within 500 ms.
const onMIOSA = "CLOUD_SANDBOX_PROVIDER=miosa"

// machine is one person's machine. Every outside address that a test does not set
// leads to a server that nothing should call.
type machine struct {
	*testing.T
	binary, home string
	env          []string
}

func setup(t *testing.T) *machine {
	t.Parallel()
	var calls atomic.Int64
	outside := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		calls.Add(1)
		w.WriteHeader(http.StatusTeapot)
	}))
	t.Cleanup(func() {
		if outside.Close(); calls.Load() > 0 {
			t.Errorf("%d requests went to a service that was not to be used", calls.Load())
		}
	})
	d := &machine{T: t, binary: testenv.Build(t, "sandmeter"), home: filepath.Join(t.TempDir(), "my data")}
	d.env = []string{"SANDMETER_HOME=" + d.home}
	for _, name := range []string{"MIOSA_BASE_URL", "E2B_API_URL", "E2B_SANDBOX_URL", "POSTHOG_HOST"} {
		d.env = append(d.env, name+"="+outside.URL)
	}
	return d
}

// with is the same machine with more settings.
func (d *machine) with(env ...string) *machine {
	return &machine{d.T, d.binary, d.home, slices.Concat(d.env, env)}
}

func (d *machine) start(args ...string) *testenv.Process {
	d.Helper()
	return testenv.Start(d.T, d.binary, d.env, args...)
}

// do runs a verb to its end.
func (d *machine) do(code int, args ...string) *testenv.Process {
	d.Helper()
	return d.ends(d.start(args...), code)
}

func (d *machine) ends(p *testenv.Process, code int) *testenv.Process {
	d.Helper()
	if got := p.Wait(); got != code {
		d.Fatalf("exit code %d, want %d:\n%s", got, code, p.Output())
	}
	return p
}

func (d *machine) await(p *testenv.Process, text string) *testenv.Process {
	d.Helper()
	testenv.Eventually(d, "output with "+text, func() bool {
		select {
		case <-p.Done():
			d.shows(p.Output(), regexp.QuoteMeta(text))
		default:
		}
		return strings.Contains(p.Output(), text)
	})
	return p
}

func (d *machine) up(args ...string) *testenv.Process {
	d.Helper()
	return d.await(d.start(append([]string{"up"}, args...)...), "Press Ctrl-C")
}

func (d *machine) stop(up *testenv.Process) {
	d.Helper()
	up.Interrupt()
	d.ends(up, 0)
}

// shows requires every pattern, and gives the last group of the last.
func (d *machine) shows(text string, patterns ...string) (group string) {
	d.Helper()
	for _, pattern := range patterns {
		match := regexp.MustCompile("(?m)" + pattern).FindStringSubmatch(text)
		if match == nil {
			d.Fatalf("no %q in:\n%s", pattern, text)
		}
		group = match[len(match)-1]
	}
	return group
}

func (d *machine) hides(text string, secrets ...string) {
	d.Helper()
	for _, secret := range secrets {
		if strings.Contains(text, secret) {
			d.Errorf("%q is in:\n%s", secret, text)
		}
	}
}

func (d *machine) equal(what string, got, want string) {
	d.Helper()
	if got != want {
		d.Fatalf("%s is %q, want %q", what, got, want)
	}
}

func (d *machine) must(err error) {
	d.Helper()
	if err != nil {
		d.Fatal(err)
	}
}

// query gives one value from the ledger of a running `up`.
func (d *machine) query(up *testenv.Process, sql string) (value string) {
	d.Helper()
	ctx, cancel := context.WithTimeout(d.Context(), testenv.Patience)
	defer cancel()
	conn, err := pgx.Connect(ctx, d.shows(up.Stdout(), `DATABASE_URL=(\S+)`))
	d.must(err)
	defer func() { _ = conn.Close(ctx) }()
	d.must(conn.QueryRow(ctx, "SELECT coalesce(("+sql+")::text, '')").Scan(&value))
	return value
}

// processes lists those that have a file of the machine's open, or work in a folder of it.
func (d *machine) processes() (found []string) {
	files, _ := filepath.Glob("/proc/[0-9]*/fd/*")
	folders, _ := filepath.Glob("/proc/[0-9]*/cwd")
	for _, link := range append(files, folders...) {
		if target, _ := os.Readlink(link); strings.HasPrefix(target, d.home) {
			found = append(found, link+" -> "+target)
		}
	}
	return found
}

func (d *machine) nothingIsLeft() {
	d.Helper()
	if left := d.processes(); len(left) > 0 {
		d.Fatalf("processes are left: %q", left)
	}
}

// providers starts stand-ins that the program takes for real providers.
func (d *machine) providers() (*machine, *miosastandin.Server, *e2bstandin.Server) {
	miosa, err := miosastandin.New(standin.Options{})
	d.closes(miosa, err)
	e2b, err := e2bstandin.New(standin.Options{})
	d.closes(e2b, err)
	return d.with(slices.Concat(miosa.Env(), e2b.Env())...), miosa, e2b
}

func (d *machine) closes(server io.Closer, err error) {
	d.must(err)
	d.Cleanup(func() { d.must(server.Close()) })
}

func TestOnlySandmeterLinksTheEmbeddedServers(t *testing.T) {
	t.Parallel()
	for program, want := range map[string]bool{".": true, "../consumer": false, "../settler": false} {
		deps, err := exec.CommandContext(t.Context(), "go", "list", "-deps", program).Output()
		if err != nil {
			t.Fatal(err)
		}
		for _, part := range []string{"/internal/stack/standin", "/internal/stack/embedded/", "/nats-server/"} {
			if got := strings.Contains(string(deps), part); got != want {
				t.Errorf("%s links %s: %t, want %t", program, part, got, want)
			}
		}
	}
}

func TestDemoUsesStandInsWhateverIsSet(t *testing.T) {
	d := setup(t)
	scratch := t.TempDir()
	demo := d.with("MIOSA_API_KEY=msk_real", "E2B_API_KEY=e2b_real", "POSTHOG_API_KEY=phc_real", "CLOUD_SANDBOX_PROVIDER=e2b", "TMPDIR="+scratch).do(0, "demo")

	const charge = `.*\$0\.0*[1-9]\d*\n`
	tables := regexp.MustCompile(`e2b +i`+charge+` +miosa `+charge+` +total `+charge).FindAllString(demo.Stdout(), -1)
	if len(tables) != 2 {
		t.Fatalf("want both charges before the replay and after it:\n%s", demo.Stdout())
	}
	d.shows(demo.Stdout(), "are stand-ins", "Ran on miosa:", `step 3 of 5\n +\| step 4 of 5`, "Ran on e2b:", `as they were [\d.]+ s before the crash`, "The totals are the same")
	d.equal("stderr", demo.Stderr(), "")
	left, _ := filepath.Glob(scratch + "/*")
	if _, err := os.Stat(d.home); err == nil || len(left) > 0 {
		t.Fatalf("the demo used the data folder, or left %q", left)
	}
}
