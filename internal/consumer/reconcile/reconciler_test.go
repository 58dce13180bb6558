package reconcile_test

import (
	"context"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/sandmeter/sandmeter/internal/consumer/state"
	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/providers"
	"github.com/sandmeter/sandmeter/internal/streams"
	"github.com/sandmeter/sandmeter/internal/test/testenv"
	"github.com/sandmeter/sandmeter/internal/test/testenv/inprocess"
	"github.com/sandmeter/sandmeter/internal/wait"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func setup(t *testing.T) *inprocess.Core {
	t.Parallel()
	c := inprocess.New(t, "")
	c.Policy.MeterInterval = 100 * time.Millisecond
	return c
}

// start runs a reconciler until the test ends, and gives a way to read its log.
func start(t *testing.T, c *inprocess.Core) (logged func() string) {
	file, err := os.Create(filepath.Join(t.TempDir(), "log"))
	must(t, err)
	log := slog.New(slog.NewTextHandler(file, nil))
	reconciler := c.Reconciler(log)
	ctx, stop := context.WithCancel(wait.WithLog(t.Context(), log))
	var running sync.WaitGroup
	running.Go(func() { reconciler.Run(ctx) })
	t.Cleanup(func() {
		stop()
		running.Wait()
		must(t, file.Close())
	})
	return func() string {
		text, _ := os.ReadFile(file.Name())
		return string(text)
	}
}

func TestUnreadableRecordFailsNoSweep(t *testing.T) {
	c := setup(t)
	c.Open("ada", "s", events.E2B)
	bob := c.Open("bob", "s", events.E2B)
	key := base64.RawURLEncoding.EncodeToString([]byte("ada"))
	must(t, streams.OpenBucket(c.JS, streams.BucketUsers).Put(t.Context(), key, []byte(`{"v":99,"data":{}}`)))
	c.E2B.SetState(bob.ID, providers.Paused)
	c.Pass(time.Second)

	logged := start(t, c)
	health := c.Pools[events.E2B].Health
	testenv.Eventually(t, "a sweep to end", func() bool { return health.Sweep().Swept != 0 || health.Sweep().Failing })
	if health.Sweep().Failing {
		t.Fatal("the provider counts as failing")
	}
	testenv.Eventually(t, "the other user's pause to be noticed", func() bool { return !c.Record("bob").Sandbox(inprocess.Ref(bob)).Awake() })
	if !strings.Contains(logged(), `record of user \"ada\"`) {
		t.Fatalf("the log does not name the user:\n%s", logged())
	}
}

func TestStrayIsMeteredAndLeftRunning(t *testing.T) {
	c := setup(t)
	stray := c.E2B.Seed(providers.Mark{Deployment: inprocess.Deployment, UserID: "ada", Token: "lost"}, providers.Running)
	c.E2B.Seed(providers.Mark{Deployment: "another", UserID: "ada", Token: "theirs"}, providers.Running)
	start(t, c)
	testenv.Eventually(t, "the stray to be recorded", func() bool { return len(c.Record("ada").Sandboxes) > 0 })
	c.Pass(10 * time.Minute)
	testenv.Eventually(t, "it to be charged", func() bool { return c.Record("ada").Sandboxes[0].Meter.Total() == 18_150 })
	if boxes := c.Record("ada").Sandboxes; len(boxes) != 1 || boxes[0].Role != state.Stray || c.E2B.State(stray.ID) != providers.Running {
		t.Fatalf("the record has %+v, and the stray is %s", boxes, c.E2B.State(stray.ID))
	}
}

func TestLabelsReachEveryChargeAndThenLeave(t *testing.T) {
	const sessions = 40
	c := setup(t)
	var box *events.Sandbox
	for i := range sessions {
		id := fmt.Sprint("s", i)
		box = c.Open("ada", id, events.E2B, func(a *events.Acquire) { a.Labels = events.Labels{"run": id} })
		c.Pass(time.Second)
		c.Release("ada", id)
	}
	c.Pass(c.Policy.IdlePauseAfter)
	c.Work("ada")
	start(t, c)
	testenv.Eventually(t, "old sessions to take their labels out of the record", func() bool {
		rec := c.Record("ada")
		return len(rec.Outbox) == 0 && len(rec.Sessions) < sessions && len(rec.LabelSets) == len(rec.Sessions)
	})

	charged, usage := map[string]bool{}, streams.Open(c.JS, events.StreamUsage)
	for after := uint64(0); ; {
		msg, err := usage.Next(t.Context(), events.UsageSubject(box.Provider, box.ID), after)
		if must(t, err); msg == nil {
			break
		}
		var event events.UsageEvent
		must(t, json.Unmarshal(msg.Data, &event))
		for _, entry := range event.Data.Entries {
			if entry.SessionID != "" {
				charged[entry.SessionID] = true
				if entry.Labels["run"] != entry.SessionID {
					t.Errorf("a charge of session %s has the labels %v", entry.SessionID, entry.Labels)
				}
			}
		}
		after = msg.Sequence
	}
	keys, err := streams.OpenBucket(c.JS, streams.BucketIndex).Keys(t.Context(), "labels.>")
	if len(charged) != sessions || len(keys) != 0 || err != nil {
		t.Fatalf("%d sessions were charged, and %d keys are kept for ever (%v)", len(charged), len(keys), err)
	}
}
