//go:build slow

package e2e

import (
	"fmt"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/test/testenv"
	"github.com/sandmeter/sandmeter/internal/test/testenv/rig"
)

func TestClusterSurvivesTheLossOfAnyNode(t *testing.T) {
	t.Parallel()
	cluster := testenv.Cluster(t)
	r := rig.New(t, rig.Options{NATSURL: cluster.URL(), JetStream: cluster.JetStream(t), Env: []string{"NATS_REPLICAS=3"}})
	w := &world{r, t, r.Consumer()}
	w.Settler("NATS_REPLICAS=3")
	box := w.OK(s1.Acquire(events.E2B)).Sandbox
	id := w.started(s1.Exec(inTwoHalves))
	for node := range 3 {
		cluster.Stop(node)
		w.ended(w.Do(s1.Exec("echo ran >> others")), events.StatusExited)
		cluster.Start(node)
	}
	w.letGo(box)
	w.wantWhole(id, box)
	equal(t, "the other commands' runs", w.file(box, "others"), "ran\nran\nran\n")
	w.OK(s1.TerminateAll())
	w.waitMetered(box, events.StateDestroyed, time.Second)
	testenv.Eventually(t, "the ledger to catch up", func() bool { return w.ledgerTotal(box) == w.last(box).TotalMicros })
	equal(t, "gaps", w.number("SELECT count(*) FROM ledger.gaps"), 0)
}

func TestFullUsageStreamLosesNoCharge(t *testing.T) {
	w := setup(t)
	box := w.OK(s1.Acquire("")).Sandbox
	testenv.Eventually(t, "a reading", func() bool { return w.last(box).Seq > 0 })
	w.tune(events.StreamUsage, func(i *jetstream.StreamInfo) { i.Config.MaxMsgs = int64(i.State.Msgs) })
	w.waitNotReady("SANDBOX_USAGE is full")
	users := 0
	testenv.Eventually(t, "acquires to be refused", func() bool {
		w.waitRan(box, 2*time.Second)
		users++
		result := w.Do(rig.Session{UserID: fmt.Sprint("u", users), ID: "s"}.Acquire(""))
		return result.Error != nil && result.Error.Code == events.CodeLimitExceeded
	})
	equal(t, "some readings being unsent", w.consumer.Metric("sandmeter_unsent_readings") > 0, true)
	w.OK(s1.Release())
	w.OK(s1.TerminateAll())

	// A consumer that starts now leaves the operator's limit alone.
	w.consumer.Kill()
	w.consumer = w.StartConsumer()
	w.waitNotReady("SANDBOX_USAGE is full")
	w.tune(events.StreamUsage, func(i *jetstream.StreamInfo) { i.Config.MaxMsgs = -1 })
	w.waitMetered(box, events.StateDestroyed, time.Second)
	for i, r := range w.Readings(box.Provider, box.ID) {
		equal(t, "a reading's number", r.Seq, int64(i+1))
	}
	w.consumer.WaitReady()
	w.OK(s2.Acquire(""))
}
