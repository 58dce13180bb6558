package bench_test

import (
	"bufio"
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/streams"
	"github.com/sandmeter/sandmeter/internal/test/testenv"
)

// BenchmarkLedgerImport times settler import into an empty stream. What we ship syncs
// every write, which hides the import's own work, so it is also timed without.
func BenchmarkLedgerImport(b *testing.B) {
	importRates(b, usageLoad{sandboxes: scaled(500), months: 1}, true, "syncing every write", atLeast(0.5))
	importRates(b, usageLoad{sandboxes: scaled(10_000), months: 1}, false, "NATS not syncing", atLeast(0.5))
}

func importRates(b *testing.B, load usageLoad, sync bool, name string, goal target) {
	file := filepath.Join(b.TempDir(), "events.jsonl")
	must(b, load.write(file))
	srv := testenv.NATS(b, testenv.Tune(func(o *server.Options) { o.SyncAlways = sync }))
	js := srv.JetStream(b)
	rate := func(publish func()) float64 {
		must(b, streams.Ensure(b.Context(), js, 1, streams.Usage()))
		defer srv.DeleteStream(js, events.StreamUsage)
		began := time.Now()
		publish()
		rate := perSecond(load.events(), began)
		stream, err := js.Stream(b.Context(), events.StreamUsage)
		if must(b, err); int(stream.CachedInfo().State.Msgs) != load.events() {
			b.Fatalf("the stream has %d of %d events", stream.CachedInfo().State.Msgs, load.events())
		}
		return rate
	}
	testenv.Build(b, "settler")
	var ours, plain []float64
	for range ledgerRounds {
		plain = append(plain, rate(func() { publishLines(b, js, file, load) }))
		ours = append(ours, rate(func() {
			verb, _ := startSettler(b, benchLedger{}, srv, "import", file)
			if awaitVerb(b, verb); !strings.Contains(verb.Stderr(), "(100%)") {
				b.Fatalf("the import showed no progress: %s", verb.Output())
			}
		}))
	}
	record(b, comparison{fmt.Sprintf("Import %d events, %s", load.events(), name), "Publishing the lines unread, in batches of 1,000", "/s", ours, plain, goal})
}

func publishLines(b *testing.B, js jetstream.JetStream, path string, load usageLoad) {
	file, err := os.Open(path)
	must(b, err)
	defer func() { _ = file.Close() }()
	lines := bufio.NewScanner(file)
	for i := 0; lines.Scan(); i++ {
		n := i % load.sandboxes
		_, err := js.PublishMsgAsync(&nats.Msg{Subject: events.UsageSubject(loadProvider(n), loadSandbox(n)), Data: bytes.Clone(lines.Bytes())})
		if must(b, err); i%1000 == 999 {
			<-js.PublishAsyncComplete()
		}
	}
	must(b, lines.Err())
	<-js.PublishAsyncComplete()
}
