//go:build upgrade

package upgrade

import (
	"context"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/stack/standin"
	"github.com/sandmeter/sandmeter/internal/streams"
	"github.com/sandmeter/sandmeter/internal/test/testenv"
	"github.com/sandmeter/sandmeter/internal/test/testenv/rig"
)

func TestMain(m *testing.M) {
	testenv.SetNATSPasswords()
	testenv.Main(m)
}

// lease is well under the time between the last older consumer and the first newer one.
const lease = 6 * time.Second

// deployment is one NATS, one ledger and the stand-ins, through both releases.
type deployment struct {
	*rig.Rig
	t *testing.T
	// natsURL gives the URL of one of NATS's users.
	natsURL func(user string) string
	// sent has every command that is to run once and print its whole output.
	sent []command
}

// user has one session on one sandbox.
type user struct {
	rig.Session
	box *events.Sandbox
}

type command struct {
	user
	id string
}

// cloud is what both stand-ins offer.
type cloud interface {
	Sandbox(id string) (standin.Sandbox, bool)
	Processes(id string) []standin.Process
	Home(id string) string
}

func (d *deployment) cloud(u user) cloud {
	if u.box.Provider == events.MIOSA {
		return d.MIOSA
	}
	return d.E2B
}

func (d *deployment) stop(service *rig.Service) {
	d.t.Helper()
	service.Signal(syscall.SIGTERM)
	if code := service.Wait(); code != 0 {
		d.t.Fatalf("a program ended with code %d", code)
	}
}

func (d *deployment) acquire(name, provider string) user {
	d.t.Helper()
	session := rig.Session{UserID: name, ID: "s"}
	return user{Session: session, box: d.OK(session.Acquire(provider)).Sandbox}
}

// send starts a command that counts its runs, prints, waits for a file unless gate is ".", and prints again.
func (d *deployment) send(u user, gate string) command {
	d.t.Helper()
	exec := u.Exec("")
	exec.ID = fmt.Sprint("c", len(d.sent))
	exec.Command = fmt.Sprintf(`echo >>runs-%s; seq 20000; until [ -e %s ]; do sleep 0.1; done; seq 20001 40000; echo end >&2; exit 7`, exec.ID, gate)
	d.sent = append(d.sent, command{user: u, id: d.Send(exec)})
	return d.sent[len(d.sent)-1]
}

// hold is send for a command that is left waiting halfway.
func (d *deployment) hold(u user, gate string) {
	d.t.Helper()
	c := d.send(u, gate)
	testenv.Eventually(d.t, c.id+" to be halfway", func() bool {
		stdout, _ := d.Output(c.id)
		return strings.HasSuffix(stdout, "\n20000\n")
	})
}

func (d *deployment) open(u user, gate string) {
	d.t.Helper()
	if err := os.WriteFile(filepath.Join(d.cloud(u).Home(u.box.ID), gate), nil, 0o644); err != nil {
		d.t.Fatal(err)
	}
}

func (d *deployment) runs(c command) int {
	lines, _ := os.ReadFile(filepath.Join(d.cloud(c.user).Home(c.box.ID), "runs-"+c.id))
	return len(lines)
}

// ranOnce waits for a command, and gives its output folder.
func (d *deployment) ranOnce(c command) string {
	d.t.Helper()
	result := d.Result(c.id)
	if !result.OK || result.Exec.ExitCode == nil || *result.Exec.ExitCode != 7 {
		d.t.Fatalf("%s of %s gave %+v, error %v", c.id, c.UserID, result.Exec, result.Error)
	}
	var whole strings.Builder
	for i := range 40000 {
		fmt.Fprintln(&whole, i+1)
	}
	if stdout, stderr := d.Output(c.id); stdout != whole.String() || stderr != "end\n" || d.runs(c) != 1 {
		d.t.Fatalf("%s ran %d times, and printed %d of %d bytes and %q", c.id, d.runs(c), len(stdout), whole.Len(), stderr)
	}
	return result.Exec.OutputDir
}

func (d *deployment) inHome(u user, folder string) bool {
	return strings.HasPrefix(folder, d.cloud(u).Home(u.box.ID)+"/")
}

func (d *deployment) background(u user) {
	d.t.Helper()
	exec := u.Exec("sleep 999")
	exec.Background = true
	d.OK(exec)
}

func TestUpgradeLosesNothing(t *testing.T) {
	// No lease should run while a program is built.
	for _, program := range []string{"consumer", "settler", "sandmeter"} {
		testenv.Build(t, program)
	}
	d := deployRelease(t)
	oldConsumer, oldSettler := d.releasedConsumer().WaitReady(), d.releasedSettler().WaitReady()
	limits := d.streamLimits()

	t.Log("the release opens sessions and starts commands")
	var users []user
	for _, provider := range []string{events.MIOSA, events.E2B} {
		u := d.acquire("at-"+provider, provider)
		users = append(users, u)
		d.hold(u, "in-the-gap")
		d.hold(u, "after-the-gap")
		d.background(u)
	}

	t.Log("today's consumer stands by")
	consumer := d.Consumer()
	if folder := d.ranOnce(d.send(users[0], ".")); !d.inHome(users[0], folder) {
		t.Fatalf("a command beside the release was spooled in %s", folder)
	}
	present := len(d.Messages(streams.BucketStream(streams.BucketPresence), streams.BucketPrefix(streams.BucketPresence)+">"))
	if _, metrics := consumer.Get("/metrics"); consumer.Metric("sandmeter_standing_by") != 1 || present != 1 || strings.Contains(metrics, `sandmeter_commands_total{op="exec",outcome="ok"} 1`) {
		t.Fatalf("%d consumers are present, and the newer one says:\n%s", present, metrics)
	}

	t.Log("today's settler takes over from one that is still running")
	testenv.Eventually(t, "the release to have settled something", func() bool {
		var entries int
		return d.DB().QueryRow(t.Context(), `SELECT count(*) FROM ledger.entries`).Scan(&entries) == nil && entries > 0
	})
	d.Settler(d.settlerEnv()...)
	d.givesWay(oldSettler)
	d.givesWay(d.releasedSettler())

	t.Log("the release stops, and for a while nobody works")
	idle := d.acquire("idle", events.E2B)
	d.stop(oldConsumer)
	for _, u := range users {
		d.open(u, "in-the-gap")
		d.send(u, ".")
	}
	testenv.Eventually(t, "the newer consumer to start work", func() bool {
		status, body := consumer.Get("/readyz")
		if status != http.StatusOK {
			t.Fatalf("/readyz gave %d while standing by: %s", status, body)
		}
		return consumer.Metric("sandmeter_standing_by") == 0
	})
	// Its lease would have lapsed in the gap.
	d.ranOnce(d.send(idle, "."))
	d.hold(idle, "after-the-return")

	t.Log("today's consumer finishes what the release began")
	for _, u := range users {
		d.OK(u.Acquire(u.box.Provider))
		if folder := d.ranOnce(d.send(u, ".")); d.inHome(u, folder) {
			t.Fatalf("after a new acquire, a command was spooled in %s", folder)
		}
		d.background(u)
		d.hold(u, "after-the-return")
		d.open(u, "after-the-gap")
	}
	users = append(users, idle)

	d.releaseComesBack(consumer, users)
	for _, c := range d.sent {
		d.ranOnce(c)
	}
	d.newOpsWork(users[0])
	d.checkLedger(users)
	d.releasedSettlerRebuilds()
	d.releasedExampleRuns()
	d.doctorNamesWhatIsLacking()
	if now := d.streamLimits(); now != limits {
		t.Errorf("the streams' limits went from\n%s to\n%s", limits, now)
	}
}

// newOpsWork checks that the release has not left its own filters on the queue.
func (d *deployment) newOpsWork(u user) {
	if listed := d.OK(&events.List{Header: u.In().Header}).List; len(listed.Sandboxes) != 1 {
		d.t.Errorf("%s has the sandboxes %+v", u.UserID, listed.Sandboxes)
	}
}

// releaseComesBack gives a released consumer every chance, by freezing today's.
func (d *deployment) releaseComesBack(consumer *rig.Service, users []user) {
	d.t.Log("a released consumer comes back")
	consumer.Signal(syscall.SIGSTOP)
	returned := d.releasedConsumer().WaitReady()
	testenv.Eventually(d.t, "the release to refuse a running command", func() bool {
		return strings.Contains(returned.Output(), "it stays in the queue") && strings.Contains(returned.Output(), "has format 2")
	})
	// It cannot read the user's record, so a new command that it takes fails without running.
	taken := d.send(users[0], ".")
	d.sent = d.sent[:len(d.sent)-1]
	testenv.Eventually(d.t, "the release to meet a new command", func() bool { return strings.Contains(returned.Output(), "command_id="+taken.id+" ") })
	d.stop(returned)
	consumer.Signal(syscall.SIGCONT)

	if result := d.Result(taken.id); result.OK {
		d.ranOnce(taken)
	} else if d.runs(taken) != 0 {
		d.t.Fatalf("%s ran, and gave %v", taken.id, result.Error)
	} else {
		d.t.Logf("the command that it took gave %v", result.Error)
	}
	testenv.Eventually(d.t, "its return to be reported", func() bool { return consumer.Metric("sandmeter_older_consumers") == 1 })
	for _, u := range users {
		d.open(u, "after-the-return")
	}
}

// checkLedger ends every session and sandbox, and compares the ledger with what the providers saw.
func (d *deployment) checkLedger(users []user) {
	for _, u := range users {
		d.OK(u.Release())
		// One background command is in each spool.
		testenv.Eventually(d.t, "release to end the commands of "+u.UserID, func() bool { return len(d.cloud(u).Processes(u.box.ID)) == 0 })
		d.OK(u.TerminateAll())
	}
	for _, u := range users {
		truth, _ := d.cloud(u).Sandbox(u.box.ID)
		var last events.Reading
		var ms, micros int64
		testenv.Eventually(d.t, "the ledger to have all readings of "+u.UserID, func() bool {
			readings := d.Readings(u.box.Provider, u.box.ID)
			last = readings[len(readings)-1]
			const totals = `SELECT running_ms, amount_micros FROM ledger.sandbox_totals WHERE sandbox_id = $1`
			err := d.DB().QueryRow(context.Background(), totals, u.box.ID).Scan(&ms, &micros)
			return err == nil && last.State == events.StateDestroyed && ms == last.TotalRunningMS && events.Micros(micros) == last.TotalMicros
		})
		if off := (time.Duration(ms)*time.Millisecond - truth.RunningTime()).Abs(); off > time.Second || micros <= 0 {
			d.t.Errorf("%s is charged %d micros for %d ms, and ran %s", u.UserID, micros, ms, truth.RunningTime())
		}
	}
	var faults int
	const count = `SELECT (SELECT count(*) FROM ledger.gaps) + (SELECT count(*) FROM ledger.rejected_events)`
	if err := d.DB().QueryRow(context.Background(), count).Scan(&faults); err != nil || faults != 0 {
		d.t.Errorf("the ledger has %d gaps and rejections, error %v", faults, err)
	}
}
