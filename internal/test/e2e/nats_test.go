package e2e

import (
	"context"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/test/testenv"
	"github.com/sandmeter/sandmeter/internal/test/testenv/rig"
)

func (w *world) waitNotReady(why string) {
	w.t.Helper()
	testenv.Eventually(w.t, "/readyz to say "+why, func() bool {
		status, body := w.consumer.Get("/readyz")
		return status == http.StatusServiceUnavailable && strings.Contains(body, why)
	})
}

// tune changes a stream as an operator might.
func (w *world) tune(name string, change func(*jetstream.StreamInfo)) {
	w.t.Helper()
	stream, err := w.JS.Stream(context.Background(), name)
	w.must(err)
	change(stream.CachedInfo())
	_, err = w.JS.UpdateStream(context.Background(), stream.CachedInfo().Config)
	w.must(err)
}

func TestWorkResumesAfterNATSRestarts(t *testing.T) {
	w := setup(t)
	box := w.OK(s1.Acquire("")).Sandbox
	id := w.started(s1.Exec(inTwoHalves))
	w.NATS.Stop()
	w.waitNotReady("not connected to NATS")
	status, _ := w.consumer.Get("/healthz")
	equal(t, "/healthz", status, http.StatusOK)
	w.letGo(box)
	w.waitRan(box, 2*time.Second)
	w.NATS.Start()
	w.wantWhole(id, box)
	w.OK(s1.TerminateAll())
	w.waitMetered(box, events.StateDestroyed, time.Second)
	w.consumer.WaitReady()
}

func TestDeletedDurablesAndStreamsAreMadeAgain(t *testing.T) {
	w := setup(t)
	box := w.OK(s1.Acquire("")).Sandbox
	id := w.started(s1.Exec(inTwoHalves))
	for _, durable := range []string{"sandmeter-work", "sandmeter-urgent"} {
		w.must(w.JS.DeleteConsumer(t.Context(), events.StreamCommands, durable))
	}
	w.OK(s1.Exec("touch go"))
	w.wantWhole(id, box)
	w.must(w.JS.DeleteStream(t.Context(), events.StreamCommands))
	w.OK(s1.Release())
}

func TestResultWaitsForRoomInItsStream(t *testing.T) {
	w := setup(t)
	box := w.OK(s1.Acquire("")).Sandbox
	w.tune(events.StreamResults, func(i *jetstream.StreamInfo) { i.Config.MaxMsgs = 1 })
	w.letGo(box)
	id := w.Send(s1.Exec(inTwoHalves))
	w.waitNotReady("results cannot be stored")
	w.tune(events.StreamResults, func(i *jetstream.StreamInfo) { i.Config.MaxMsgs = -1 })
	w.wantWhole(id, box)
	w.consumer.WaitReady()
}

// This is the runbook's restore: NATS comes back from an old backup, or empty, and the ledger's archive fills it in.
func TestRecordCatchesUpFromImportedReadings(t *testing.T) {
	onBoth(t, func(t *testing.T, name string) {
		t.Parallel()
		for _, restored := range []bool{true, false} {
			t.Run(fmt.Sprint("from a backup: ", restored), func(t *testing.T) {
				w := setup(t)
				settler := w.Settler()
				box := w.OK(s1.Acquire(name)).Sandbox
				backup := filepath.Join(t.TempDir(), "backup")
				w.NATS.Stop()
				w.must(os.CopyFS(backup, os.DirFS(w.NATS.StoreDir())))
				w.NATS.Start()
				then := w.last(box).Seq
				testenv.Eventually(t, "more readings", func() bool { return w.last(box).Seq >= then+3 })
				w.consumer.Kill()
				testenv.Eventually(t, "the ledger to catch up", func() bool { return w.ledgerTotal(box) == w.last(box).TotalMicros })
				settler.Kill()

				w.NATS.Stop()
				w.must(os.RemoveAll(w.NATS.StoreDir()))
				if restored {
					w.must(os.CopyFS(w.NATS.StoreDir(), os.DirFS(backup)))
				}
				w.NATS.Start()
				archive := filepath.Join(t.TempDir(), "events.jsonl")
				w.must(os.WriteFile(archive, []byte(w.verb("archive")), 0o600))
				w.verb("import", archive)
				w.Settler()
				w.Consumer()

				then = w.last(box).Seq
				testenv.Eventually(t, "metering to go on", func() bool { return w.last(box).Seq > then })
				w.OK(s1.TerminateAll())
				w.waitMetered(box, events.StateDestroyed, time.Second)
				testenv.Eventually(t, "the ledger to catch up", func() bool { return w.ledgerTotal(box) == w.last(box).TotalMicros })
				equal(t, "gaps and rejected events", w.number("SELECT (SELECT count(*) FROM ledger.gaps) + (SELECT count(*) FROM ledger.rejected_events)"), 0)
			})
		}
	})
}

// verb runs one of the settler's verbs, and gives its standard output.
func (w *world) verb(args ...string) string {
	w.t.Helper()
	p := testenv.Start(w.t, testenv.Build(w.t, "settler"), []string{"NATS_URL=" + w.NATSURL(), "DATABASE_URL=" + w.DatabaseURL()}, args...)
	equal(w.t, "the exit code of "+args[0], p.Wait(), 0)
	return p.Stdout()
}

func TestNATSThatIsTooOldIsNamed(t *testing.T) {
	t.Parallel()
	server := testenv.NATS(t)
	w := &world{Rig: rig.New(t, rig.Options{NATSURL: server.AsVersion(t, "2.9.25"), JetStream: server.JetStream(t)}), t: t}
	w.consumer = w.StartConsumer()
	w.reported("NATS 2.9.25 is too old")
}
