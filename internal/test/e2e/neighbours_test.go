package e2e

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/stack/standin"
	"github.com/sandmeter/sandmeter/internal/streams"
	"github.com/sandmeter/sandmeter/internal/test/testenv"
	"github.com/sandmeter/sandmeter/internal/test/testenv/rig"
)

// setupSmall has the least COMMAND_STORE_BYTES, in a NATS store of twice that.
func setupSmall(t *testing.T) *world {
	t.Helper()
	t.Parallel()
	r := rig.New(t, rig.Options{
		Env:  []string{"COMMAND_STORE_BYTES=12MiB"},
		NATS: []testenv.NATSOption{testenv.Tune(func(o *server.Options) { o.JetStreamMaxStore = 24 << 20 })},
	})
	return &world{r, t, r.Consumer()}
}

func (w *world) streamBytes(names ...string) (total uint64) {
	for _, name := range names {
		stream, err := w.JS.Stream(w.t.Context(), name)
		w.must(err)
		total += stream.CachedInfo().State.Bytes
	}
	return total
}

// doctor gives what `sandmeter doctor` prints.
func (w *world) doctor() string {
	p := testenv.Start(w.t, testenv.Build(w.t, "sandmeter"), append(w.Env(), "HOME="+w.t.TempDir()), "doctor")
	p.Wait()
	return p.Stdout()
}

// reported checks that /readyz, the log and doctor all name a cause.
func (w *world) reported(cause string) {
	w.t.Helper()
	w.waitNotReady(cause)
	testenv.Eventually(w.t, "the log to say "+cause, func() bool { return strings.Contains(w.consumer.Output(), cause) })
	if said := w.doctor(); !strings.Contains(said, cause) {
		w.t.Fatalf("doctor does not say %q:\n%s", cause, said)
	}
}

func TestOnlyTheUserWhoDownloadsTooMuchIsRefused(t *testing.T) {
	w := setupSmall(t)
	for _, s := range []rig.Session{s1, other} {
		w.OK(s.Acquire(""))
		w.OK(s.Exec("head -c 512K /dev/zero > big"))
	}
	victim := w.started(other.Exec("echo begun; sleep 600"))
	var ids []string
	for range 35 {
		ids = append(ids, w.Send(&events.FileRead{AtPath: s1.At("big")}))
	}
	served := 0
	for _, id := range ids {
		if result := w.Result(id); result.OK {
			served++
		} else {
			w.refused(result, events.CodeLimitExceeded)
		}
	}
	for w.Do(&events.FileRead{AtPath: s1.At("big")}).OK {
		served++
	}
	if served < 5 || served > 8 {
		t.Errorf("%d reads were served; the user's share has room for 7", served)
	}

	equal(t, "the other's download", len(w.OK(&events.FileRead{AtPath: other.At("big")}).File.Content), events.MaxFileChunk)
	w.OK(other.Exec("true"))
	w.OK(other.Cancel(victim))
	w.OK(other.Release())
	w.OK(s1.Release())
	if total := w.streamBytes(events.StreamResults, events.StreamOutput, events.StreamDead, streams.BucketStream(streams.BucketJournal)); total > 12<<20 {
		t.Errorf("the streams hold %d bytes", total)
	}
	w.consumer.WaitReady()
}

func TestWhoeverPrintsTooMuchLosesTheirOwnOutput(t *testing.T) {
	w := setupSmall(t)
	w.OK(other.Acquire(""))
	w.OK(s1.Acquire(""))
	modest := w.OK(other.Exec("seq 5000"))
	var floods []string
	for range 5 {
		result := w.OK(s1.Exec("head -c 1M /dev/zero | tr '\\0' x"))
		equal(t, "the bytes printed", result.Exec.StdoutBytes, 1<<20)
		floods = append(floods, result.ID)
	}
	stdout, _ := w.Output(modest.ID)
	equal(t, "the other's output is whole", stdout == modest.Exec.Stdout, true)
	equal(t, "messages of the first flood", len(w.Messages(events.StreamOutput, events.OutputSubject(floods[0]))), 0)
	stdout, _ = w.Output(floods[4])
	equal(t, "the bytes of the last", len(stdout), 1<<20)
}

func TestDeafSandboxHoldsUpNobodyElse(t *testing.T) {
	w := setup(t, "METER_INTERVAL=60s")
	deaf := w.OK(s1.Acquire(events.E2B)).Sandbox
	w.OK(other.Acquire(events.E2B))
	target := w.started(s1.Exec("echo begun; sleep 600"))
	before := w.E2B.Count(standin.CallExec)
	w.E2B.SetFault(func(r standin.Request) standin.Fault {
		return standin.Fault{Hang: r.Call == standin.CallExec && r.Sandbox == deaf.ID}
	})
	var stuck []string
	for range 100 {
		stuck = append(stuck, w.Send(&events.FileList{AtPath: s1.At(".")}))
	}
	for range 1100 {
		stuck = append(stuck, w.Send(s1.Cancel(target)))
	}
	testenv.Eventually(t, "the reads to wait for memory", func() bool { return w.consumer.Metric(`sandmeter_limited_total{limit="reads"}`) > 0 })

	w.OK(&events.FileList{AtPath: other.At(".")})
	w.OK(other.Release())
	for _, id := range []string{stuck[0], stuck[100]} {
		equal(t, "results that the other user waited for", len(w.Messages(events.StreamResults, events.ResultSubject(id))), 0)
	}
	if calls := w.E2B.Count(standin.CallExec) - before; calls > 100 {
		t.Errorf("the provider got %d calls", calls)
	}
}

func TestCallThatGetsNoAnswerEndsWithItsSession(t *testing.T) {
	w := setup(t)
	w.OK(s1.Acquire(events.E2B))
	before := w.E2B.Count(standin.CallExec)
	w.E2B.SetFault(faulty(standin.Fault{Hang: true}, standin.CallExec))
	// A removal would otherwise wait for two minutes, which is longer than a test does.
	remove, read := w.Send(&events.FileRemove{AtPath: s1.At("f")}), w.Send(&events.FileRead{AtPath: s1.At("f")})
	testenv.Eventually(t, "both calls", func() bool { return w.E2B.Count(standin.CallExec) >= before+2 })
	w.OK(s1.Release())
	w.refused(w.Result(remove), events.CodeOutcomeUnknown)
	w.refused(w.Result(read), events.CodeSessionClosed)
}

func TestFullStoreIsReported(t *testing.T) {
	w := setupSmall(t)
	w.OK(s1.Acquire(""))
	empty := w.fillStore()
	w.reported("the NATS store is full")
	equal(t, "the metric", w.consumer.Metric("sandmeter_store_full"), 1)
	empty()
	w.consumer.WaitReady()
	equal(t, "the metric afterwards", w.consumer.Metric("sandmeter_store_full"), 0)
	w.OK(s1.Exec("true"))
}

func TestHostedNATSWithLimitsWorks(t *testing.T) {
	t.Parallel()
	config := filepath.Join(t.TempDir(), "nats.conf")
	if err := os.WriteFile(config, []byte(`
		jetstream { limits { max_request_batch: 50 } }
		accounts { HOSTED { users: [{user: u, password: p}], jetstream { max_file: 256MB, max_bytes_required: true } } }
		no_auth_user: u`), 0o600); err != nil {
		t.Fatal(err)
	}
	r := rig.New(t, rig.Options{NATS: []testenv.NATSOption{testenv.ConfigFile(config)}})
	w := &world{r, t, r.Consumer()}
	w.Settler()
	box := w.OK(s1.Acquire("")).Sandbox
	equal(t, "the output", w.OK(s1.Exec("echo hi")).Exec.Stdout, "hi\n")
	testenv.Eventually(t, "a charge in the ledger", func() bool { return w.ledgerTotal(box) > 0 })
	equal(t, "the room for output", w.consumer.Metric(`sandmeter_command_store_limit_bytes{part="output"}`), 32<<20)
}

func TestForeignConsumerOnTheQueueIsNamed(t *testing.T) {
	t.Parallel()
	w := &world{Rig: rig.New(t, rig.Options{}), t: t}
	w.must(streams.Ensure(t.Context(), w.JS, 1, streams.All()...))
	_, err := w.JS.CreateConsumer(t.Context(), events.StreamCommands, jetstream.ConsumerConfig{Durable: "my-debugger"})
	w.must(err)
	w.consumer = w.StartConsumer()
	w.reported("my-debugger")
	w.must(w.JS.DeleteConsumer(t.Context(), events.StreamCommands, "my-debugger"))
	w.OK(s1.Acquire(""))
}
