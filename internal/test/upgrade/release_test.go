//go:build upgrade

package upgrade

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/sandmeter/sandmeter/internal/streams"
	"github.com/sandmeter/sandmeter/internal/test/testenv"
	"github.com/sandmeter/sandmeter/internal/test/testenv/rig"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// released gives the path of one of the release's files. Its programs are in bin/.
func released(t *testing.T, name string) string {
	t.Helper()
	folder := os.Getenv("SANDMETER_RELEASE")
	if folder == "" {
		t.Fatal("SANDMETER_RELEASE must name the folder in which the release was built; run .ci/steps/upgrade")
	}
	return filepath.Join(folder, name)
}

// deployRelease starts NATS with the release's permissions, which every program keeps to the end.
// The test itself looks on as a user for maintenance.
func deployRelease(t *testing.T) *deployment {
	access, err := os.ReadFile(released(t, "deploy/nats-access.conf"))
	must(t, err)
	const users, maintainer = "users: [\n", "{user: maintainer, password: $NATS_AGENT_PASSWORD}\n"
	config := filepath.Join(t.TempDir(), "nats.conf")
	must(t, os.WriteFile(config, []byte(strings.Replace(string(access), users, users+maintainer, 1)), 0o600))
	natsURL := testenv.ShippedNATS(t, config)

	nc, err := nats.Connect(natsURL("maintainer"))
	must(t, err)
	t.Cleanup(nc.Close)
	js, err := jetstream.New(nc)
	must(t, err)
	options := rig.Options{NATSURL: natsURL("consumer"), JetStream: js, Env: []string{"SESSION_LEASE=" + lease.String()}}
	return &deployment{Rig: rig.New(t, options), t: t, natsURL: natsURL}
}

func (d *deployment) settlerEnv() []string {
	return []string{"NATS_URL=" + d.natsURL("settler"), "DATABASE_URL=" + d.DatabaseURL()}
}

func (d *deployment) releasedConsumer() *rig.Service {
	return d.StartProgram(released(d.t, "bin/consumer"), d.Env())
}

func (d *deployment) releasedSettler() *rig.Service {
	return d.StartProgram(released(d.t, "bin/settler"), d.settlerEnv())
}

// givesWay waits for a released settler to leave a ledger that is too new for it.
func (d *deployment) givesWay(settler *rig.Service) {
	d.t.Helper()
	if code := settler.Wait(); code == 0 || !strings.Contains(settler.Output(), "run a newer settler") {
		d.t.Fatalf("the released settler ended with code %d", code)
	}
}

// releasedSettlerRebuilds is the runbook's way back for a settler: an empty database.
func (d *deployment) releasedSettlerRebuilds() {
	url := testenv.Database(d.t)
	db, err := pgxpool.New(d.t.Context(), url)
	must(d.t, err)
	defer db.Close()
	settler := d.StartProgram(released(d.t, "bin/settler"), append(d.settlerEnv(), "DATABASE_URL="+url)).WaitReady()
	summary := func(db *pgxpool.Pool) (text string) {
		const query = `SELECT concat_ws(' ', count(*), sum(running_ms), sum(amount_micros), (SELECT count(*) FROM ledger.rejected_events)) FROM ledger.entries`
		must(d.t, db.QueryRow(d.t.Context(), query).Scan(&text))
		return text
	}
	testenv.Eventually(d.t, "the released settler to reach today's totals", func() bool { return summary(db) == summary(d.DB()) })
	d.stop(settler)
}

func (d *deployment) streamLimits() string {
	var limits strings.Builder
	for _, want := range streams.All() {
		stream, err := d.JS.Stream(d.t.Context(), want.Name)
		must(d.t, err)
		c := stream.CachedInfo().Config
		fmt.Fprintln(&limits, c.Name, c.MaxBytes, c.MaxMsgs, c.MaxMsgsPerSubject, c.MaxAge, c.Discard)
	}
	return limits.String()
}

// releasedExampleRuns runs a program that was written for the released client, built with that client and with today's.
func (d *deployment) releasedExampleRuns() {
	rebuilt := filepath.Join(d.t.TempDir(), "example")
	// A file that is named by its path takes its imports from the module of the working directory.
	build := exec.CommandContext(d.t.Context(), "go", "build", "-ldflags=-w", "-o", rebuilt, released(d.t, "examples/go/main.go"))
	if output, err := build.CombinedOutput(); err != nil {
		d.t.Fatalf("the released example does not build with today's client: %v\n%s", err, output)
	}
	for _, program := range []string{released(d.t, "bin/example"), rebuilt} {
		example := testenv.Start(d.t, program, []string{"NATS_URL=" + d.natsURL("agent")})
		if code := example.Wait(); code != 0 || !strings.Contains(example.Stdout(), "tick 1\ntick 2\ntick 3\nstatus: cancelled\ncost: $0.") {
			d.t.Errorf("%s ended with code %d", program, code)
		}
	}
}

func (d *deployment) doctorNamesWhatIsLacking() {
	doctor := testenv.Start(d.t, testenv.Build(d.t, "sandmeter"), append(d.Env(), "DATABASE_URL="+d.DatabaseURL()), "doctor")
	code := doctor.Wait()
	for _, lacking := range []string{"$JS.API.STREAM.PURGE.SANDBOX_OUTPUT", "max_bytes lets SANDBOX_DEAD grow"} {
		if code != 0 || !strings.Contains(doctor.Stdout(), lacking) {
			d.t.Errorf("doctor ended with code %d, and should warn of %q", code, lacking)
		}
	}
}
