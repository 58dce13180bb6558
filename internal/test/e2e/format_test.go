package e2e

import (
	"encoding/json"
	"flag"
	"os"
	"strings"
	"testing"

	"github.com/nats-io/nats.go"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/stack/standin"
	"github.com/sandmeter/sandmeter/internal/streams"
	"github.com/sandmeter/sandmeter/internal/test/testenv"
	"github.com/sandmeter/sandmeter/internal/test/testenv/rig"
)

var writeFormat = flag.String("write-format", "", "write this release's stored records to a new fixture file")

type storedValue struct {
	Subject string          `json:"subject"`
	Value   json.RawMessage `json:"value"`
}

var formatOwner = rig.Session{UserID: "auth0|42", ID: "kept"}

// A fixture is never rewritten: a new format gets a new file, and every earlier one must still open.
func TestStoredFormat1Opens(t *testing.T) {
	t.Parallel()
	if *writeFormat != "" {
		writeFixture(t)
	}
	raw, err := os.ReadFile("testdata/format-1.json")
	r := rig.New(t, rig.Options{})
	w := &world{Rig: r, t: t}
	w.must(err)
	var values []storedValue
	w.must(json.Unmarshal(raw, &values))
	w.must(streams.Ensure(t.Context(), w.JS, 1, streams.All()...))
	for _, v := range values {
		compact, err := events.Marshal(v.Value)
		w.must(err)
		_, err = w.JS.PublishMsg(t.Context(), &nats.Msg{Subject: v.Subject, Data: compact})
		w.must(err)
	}
	w.Consumer()

	// The stored user has an open session on a paused sandbox, which these stand-ins have never had.
	// That session lapses, and is forgotten if the fixture is old; what it owed is sent either way.
	var first events.Reading
	testenv.Eventually(t, "the stored outbox to be sent", func() bool {
		messages := w.Messages(events.StreamUsage, "sandbox.usage.miosa.*")
		var event events.UsageEvent
		if len(messages) > 0 {
			w.must(json.Unmarshal(messages[0].Data, &event))
		}
		first = event.Data
		return len(messages) > 0
	})
	if first.Seq != 1 || first.UserID != formatOwner.UserID || first.Entries[0].SessionID != formatOwner.ID ||
		first.Entries[0].Labels["org"] != "acme" || first.USDPerHour != "0.089262" || first.TotalMicros != first.Entries[0].AmountMicros {
		t.Fatalf("its first reading is %+v", first)
	}
	next := w.OK(rig.Session{UserID: formatOwner.UserID, ID: "next"}.Acquire(events.E2B)).Sandbox
	equal(t, "left_behind", next.LeftBehind, events.Identity(events.MIOSA, first.SandboxID))
}

func writeFixture(t *testing.T) {
	r := rig.New(t, rig.Options{})
	w := &world{Rig: r, t: t}
	// The usage stream takes nothing, so that the record keeps its readings.
	full := streams.Usage()
	full.MaxMsgSize = 1
	w.must(streams.Ensure(t.Context(), w.JS, 1, full))
	w.consumer = w.Consumer()
	opening := formatOwner.Acquire(events.MIOSA)
	opening.Labels, opening.Env, opening.BudgetMicros = events.Labels{"org": "acme"}, events.Env{"A": "1"}, new(dollar)
	box := w.OK(opening).Sandbox
	w.must(w.MIOSA.Pause(box.ID))
	testenv.Eventually(t, "the pause to be seen", func() bool { return w.MIOSA.Count(standin.CallUsage) > 0 })
	w.OK(formatOwner.Usage())
	w.consumer.Kill()
	var values []storedValue
	for _, bucket := range []string{streams.BucketUsers, streams.BucketJournal, streams.BucketSessions, streams.BucketIndex} {
		for _, msg := range w.Messages(streams.BucketStream(bucket), streams.BucketPrefix(bucket)+">") {
			if !strings.Contains(msg.Subject, ".sweep.") && !strings.Contains(string(msg.Data), w.MIOSA.Home(box.ID)) {
				values = append(values, storedValue{msg.Subject, msg.Data})
			}
		}
	}
	raw, err := json.MarshalIndent(values, "", " ")
	w.must(err)
	w.must(os.WriteFile(*writeFormat, append(raw, '\n'), 0o644))
}
