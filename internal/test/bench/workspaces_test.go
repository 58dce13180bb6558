package bench_test

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/sandmeter/sandmeter/internal/consumer/workspace/objects"
	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/stack/standin"
	"github.com/sandmeter/sandmeter/internal/test/testenv"
	"github.com/sandmeter/sandmeter/internal/test/testenv/rig"
)

// BenchmarkWorkspaces checkpoints on MIOSA's stand-in and restores on E2B's, through NATS's object store.
// The sandboxes run real processes. It needs zstd and restic.
func BenchmarkWorkspaces(b *testing.B) {
	for _, tool := range []string{"zstd", "restic"} {
		if _, err := exec.LookPath(tool); err != nil {
			b.Fatalf("install %s, from Debian or conda-forge: %v", tool, err)
		}
	}
	source := newTree(b, scaled(20_000), 25_000)
	b.Run("tar", func(b *testing.B) { newFileSite(b).againstTar(source) })
	b.Run("restic", func(b *testing.B) { newFileSite(b).againstRestic(source) })
	b.Run("exec", func(b *testing.B) { newFileSite(b).execMeanwhile(source) })
	b.Run("many", func(b *testing.B) { newFileSite(b).manySmallFiles() })
}

// fileSite is a deployment that takes a checkpoint only when asked, or at a release.
type fileSite struct {
	*rig.Rig
	*caller
	b        *testing.B
	consumer *rig.Service
}

func newFileSite(b *testing.B) *fileSite {
	r := rig.New(b, rig.Options{NATS: []testenv.NATSOption{testenv.SyncAlways()}, Env: []string{
		"WORKSPACE_STORE=nats", "CHECKPOINT_INTERVAL=1h", "IDLE_PAUSE_AFTER=1h", "METER_INTERVAL=60s", "ACK_WAIT=15s", "ACQUIRE_TIMEOUT=60s",
	}})
	return &fileSite{Rig: r, b: b, consumer: r.Consumer(), caller: newCaller(b, r.JS, events.StreamCommands, events.CommandPrefix, events.ResultPrefix)}
}

// ok waits for as long as the largest tree may take on a slow disk.
func (s *fileSite) ok(command events.Command) (result events.Result) {
	s.b.Helper()
	answer, err := s.send(s.b.Context(), command)
	must(s.b, err)
	select {
	case body := <-answer:
		must(s.b, json.Unmarshal(body, &result))
		if !result.OK || (result.Exec != nil && (result.Exec.ExitCode == nil || *result.Exec.ExitCode != 0)) {
			s.b.Fatalf("a command failed: %s", body)
		}
	case <-time.After(10 * testenv.Patience):
		s.b.Fatalf("%s had no result", command.Op())
	}
	return result
}

// seconds times work, once the disk has caught up with what came before.
func seconds(work func()) float64 {
	syscall.Sync()
	began := time.Now()
	work()
	return time.Since(began).Seconds()
}

// owner is a new user whose sandbox on MIOSA has a tree that no checkpoint has.
type owner struct {
	rig.Session
	site *fileSite
	box  *events.Sandbox
	tree tree
	// dir is where the tree is meanwhile.
	dir string
}

func (s *fileSite) lend(t tree) *owner {
	o := &owner{Session: newUserSession(), site: s, tree: t}
	o.box = s.ok(o.Acquire(events.MIOSA)).Sandbox
	o.dir = filepath.Join(s.MIOSA.Home(o.box.ID), "tree")
	must(s.b, os.Rename(t.dir, o.dir))
	return o
}

// leave takes the tree back, and destroys the user's sandboxes and checkpoints.
func (o *owner) leave() {
	must(o.site.b, os.Rename(o.dir, o.tree.dir))
	o.site.ok(o.TerminateAll())
}

func (o *owner) checkpoint() {
	got := o.site.ok(&events.Checkpoint{InSandbox: o.Box()}).Checkpoint
	if got.Files != o.tree.files {
		o.site.b.Fatalf("the checkpoint has %d files, want %d", got.Files, o.tree.files)
	}
}

// restore times the acquire of the user's first sandbox on E2B.
func (o *owner) restore() float64 {
	s, next := o.site, rig.Session{UserID: o.UserID, ID: "run-2"}
	const unchanged = `sandmeter_checkpoints_total{outcome="unchanged"}`
	before := s.consumer.Metric(unchanged)
	s.ok(o.Release())
	testenv.Eventually(s.b, "the checkpoint at the release", func() bool { return s.consumer.Metric(unchanged) > before })
	var box *events.Sandbox
	took := seconds(func() { box = s.ok(next.Acquire(events.E2B)).Sandbox })
	o.tree.checkAndRemove(s.b, s.E2B.Home(box.ID))
	return took
}

func (s *fileSite) againstTar(t tree) {
	const rounds = 3
	const baseline = "tar and zstd -1, by the same routes and store"
	save := comparison{work: "First checkpoint of " + t.String(), baseline: baseline, unit: "MB/s", target: atLeast(0.6)}
	restore := comparison{work: "Restore of " + t.String() + " into a new sandbox", baseline: baseline, unit: "MB/s", target: atLeast(0.6)}
	mb, plain := float64(t.bytes)/1e6, newPlainTar(s)
	for range rounds {
		o := s.lend(t)
		save.theirs = append(save.theirs, mb/seconds(func() { plain.save(o) }))
		save.ours = append(save.ours, mb/seconds(o.checkpoint))
		other := newUserSession()
		var box *events.Sandbox
		restore.theirs = append(restore.theirs, mb/seconds(func() { box = plain.restore(other) }))
		t.checkAndRemove(s.b, s.E2B.Home(box.ID))
		restore.ours = append(restore.ours, mb/o.restore())
		s.ok(other.TerminateAll())
		must(s.b, plain.store.Delete(s.b.Context(), plain.object))
		o.leave()
	}
	record(s.b, save)
	record(s.b, restore)
}

func (s *fileSite) againstRestic(t tree) {
	const rounds = 5
	o, repository := s.lend(t), s.b.TempDir()
	defer o.leave()
	restic := func(args ...string) {
		cmd := exec.CommandContext(s.b.Context(), "restic", args...)
		cmd.Env = []string{"RESTIC_PASSWORD=bench", "RESTIC_REPOSITORY=" + repository + "/data", "RESTIC_CACHE_DIR=" + repository + "/cache"}
		if out, err := cmd.CombinedOutput(); err != nil {
			s.b.Fatalf("restic %s: %v: %s", args[0], err, out)
		}
	}
	restic("init")
	restic("backup", o.dir)
	o.checkpoint()

	took := comparison{work: "Checkpoint after one small file changed", baseline: "restic backup", unit: "s", target: atMost(1)}
	stored := comparison{work: "Stored by that checkpoint", baseline: "The limit", unit: "kB", theirs: []float64{100}, target: atMost(1)}
	for i := range rounds {
		must(s.b, os.WriteFile(filepath.Join(o.dir, t.name(i)), fmt.Appendf(nil, "package edited // %02000d\n", i), 0o644))
		took.theirs = append(took.theirs, seconds(func() { restic("backup", o.dir) }))
		before := s.storeWrites()
		took.ours = append(took.ours, seconds(o.checkpoint))
		stored.ours = append(stored.ours, float64(s.storedSince(before))/1000)
	}
	record(s.b, took)
	record(s.b, stored)

	requests := func() int { return s.MIOSA.Count(standin.CallExec, standin.CallFiles, standin.CallUpload) }
	before := requests() + int(s.storeWrites())
	o.checkpoint()
	record(s.b, comparison{
		work: "Requests to the sandbox and writes to the store, for a checkpoint of no change", baseline: "One request", unit: "calls",
		ours: []float64{float64(requests() + int(s.storeWrites()) - before)}, theirs: []float64{1}, target: atMost(1),
	})
}

func (s *fileSite) storeStream() jetstream.Stream {
	stream, err := s.JS.Stream(s.b.Context(), objects.Stream)
	must(s.b, err)
	return stream
}

// storeWrites counts the messages that the store has been given.
func (s *fileSite) storeWrites() uint64 { return s.storeStream().CachedInfo().State.LastSeq }

// storedSince adds up what the store was given after a sequence number, whatever the checkpoint says of itself.
func (s *fileSite) storedSince(seq uint64) (bytes int) {
	stream := s.storeStream()
	for last := stream.CachedInfo().State.LastSeq; seq < last; seq++ {
		msg, err := stream.GetMsg(s.b.Context(), seq+1)
		must(s.b, err)
		bytes += len(msg.Data)
	}
	if bytes == 0 {
		s.b.Fatal("the checkpoint of a change stored nothing")
	}
	return bytes
}

// execMeanwhile runs its commands in the very sandbox that is being packed.
func (s *fileSite) execMeanwhile(t tree) {
	const rounds = 3
	c := comparison{work: "exec true during that first checkpoint, p50", baseline: "Without one", unit: "ms", target: atMost(1.5)}
	for range rounds {
		o := s.lend(t)
		execTrue := func(ctx context.Context) error { return s.execTrue(ctx, o.Session) }
		syscall.Sync()
		c.theirs = append(c.theirs, timeEach(s.b, 30, execTrue)...)
		answer, err := s.send(s.b.Context(), &events.Checkpoint{InSandbox: o.Box()})
		must(s.b, err)
		for len(answer) == 0 {
			c.ours = append(c.ours, timeEach(s.b, 1, execTrue)...)
		}
		_, err = awaitResult(answer)
		must(s.b, err)
		o.leave()
	}
	record(s.b, c)
}

func (s *fileSite) manySmallFiles() {
	const rounds = 3
	perFile := func(t tree, save, restore *[]float64) {
		microseconds, o := 1e6/float64(t.files), s.lend(t)
		defer o.leave()
		*save = append(*save, microseconds*seconds(o.checkpoint))
		*restore = append(*restore, microseconds*o.restore())
	}
	few, many := newTree(s.b, scaled(20_000), 500), newTree(s.b, scaled(200_000), 500)
	save := comparison{work: fmt.Sprintf("Checkpoint of %d small files, per file", many.files), baseline: fmt.Sprint(few.files, " files"), unit: "µs", target: atMost(1.3)}
	restore := save
	restore.work = fmt.Sprintf("Restore of %d small files, per file", many.files)
	for range rounds {
		perFile(few, &save.theirs, &restore.theirs)
		perFile(many, &save.ours, &restore.ours)
	}
	record(s.b, save)
	record(s.b, restore)
	record(s.b, comparison{
		work: "Consumer's peak memory over those", baseline: "The limit", unit: "MB",
		ours: []float64{peakMemoryMB(s.consumer.PID())}, theirs: []float64{200}, target: atMost(1),
	})
}
