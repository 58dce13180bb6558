package settler_test

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/ledger/ledgertest"
	"github.com/sandmeter/sandmeter/internal/test/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// deployment is NATS, a database and a running settler, with a shell in which to type the built settler's verbs.
type deployment struct {
	ledgertest.DB
	t       *testing.T
	js      jetstream.JetStream
	settler *testenv.Process
	// binary and env are the settler and its settings. dir is the shell's folder, in which testdata is the package's.
	binary, dir string
	env         []string
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// deploy starts today's settler on new servers.
func deploy(t *testing.T) *deployment {
	d := newDeployment(t, testenv.NATS(t), testenv.Database(t))
	d.startSettler()
	return d
}

func newDeployment(t *testing.T, nats *testenv.NATSServer, database string) *deployment {
	d := &deployment{DB: ledgertest.DB(database), t: t, js: nats.JetStream(t), binary: testenv.Build(t, "settler"), dir: t.TempDir()}
	d.env = []string{"NATS_URL=" + nats.URL(), "DATABASE_URL=" + database, "USER=maria", "TZ=Pacific/Auckland"}
	testdata, err := filepath.Abs("testdata")
	must(t, err)
	must(t, os.Symlink(testdata, filepath.Join(d.dir, "testdata")))
	return d
}

func (d *deployment) startSettler() {
	d.t.Helper()
	d.settler = testenv.Start(d.t, d.binary, slices.Concat(d.env, []string{"HTTP_ADDR=" + testenv.FreeAddr(d.t)}))
	d.awaitSettled()
}

// awaitSettled waits until the ledger has the whole stream.
func (d *deployment) awaitSettled() {
	d.t.Helper()
	testenv.Eventually(d.t, "the ledger catches up", func() bool {
		stream, err := d.js.Stream(d.t.Context(), events.StreamUsage)
		if err != nil {
			return false
		}
		got, _ := d.Try(d.t.Context(), `SELECT stream_seq FROM ledger.status`) // there may be no ledger yet
		return slices.Equal(got, []string{fmt.Sprint(stream.CachedInfo().State.LastSeq)})
	})
}

func (d *deployment) start(line string) *testenv.Process {
	env := slices.Concat(d.env, []string{"DIR=" + d.dir, "BIN=" + filepath.Dir(d.binary)})
	return testenv.Start(d.t, "/bin/sh", env, "-c", `cd "$DIR" && PATH="$BIN:$PATH" && `+line)
}

// run types a line, which must exit with the code and print each phrase. One that begins with ! it must not print.
func (d *deployment) run(line string, code int, phrases ...string) (stdout string) {
	d.t.Helper()
	p := d.start(line)
	got := p.Wait()
	output := p.Output()
	wrong := slices.ContainsFunc(phrases, func(phrase string) bool {
		phrase, banned := strings.CutPrefix(phrase, "!")
		return strings.Contains(output, phrase) == banned
	})
	if got != code || wrong {
		d.t.Fatalf("$ %s\n%.3000s\nexited %d, want %d and %q", line, output, got, code, phrases)
	}
	return p.Stdout()
}

// post is run for a line that publishes. It waits for the settler.
func (d *deployment) post(line string, phrases ...string) {
	d.t.Helper()
	d.run(line, 0, phrases...)
	d.awaitSettled()
}

func (d *deployment) write(name, content string) {
	must(d.t, os.WriteFile(filepath.Join(d.dir, name), []byte(content), 0o600))
}

// importReadings imports readings, each booked as it ends.
func (d *deployment) importReadings(readings []events.Reading, phrases ...string) {
	d.t.Helper()
	var lines strings.Builder
	for _, r := range readings {
		must(d.t, json.NewEncoder(&lines).Encode(struct {
			events.UsageEvent
			BookedAt time.Time `json:"bookedat"`
		}{UsageEvent: events.NewUsageEvent(r, r.To), BookedAt: r.To}))
	}
	d.write("readings.jsonl", lines.String())
	d.post("settler import readings.jsonl", phrases...)
}

// minuteOn is a sandbox's seq-th minute, on the given day of 2026.
func minuteOn(sandbox string, seq int64, month time.Month, day int) events.Reading {
	r := ledgertest.Minute(sandbox, seq)
	r.From = time.Date(2026, month, day, 9, int(seq), 0, 0, time.UTC)
	r.To = r.From.Add(time.Minute)
	return r
}
