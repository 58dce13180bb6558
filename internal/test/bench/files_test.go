package bench_test

import (
	"fmt"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/test/testenv"
	"github.com/sandmeter/sandmeter/internal/test/testenv/rig"
)

// BenchmarkFiles holds the peak memory for a large file against that for a
// tenth of it, each in new processes. Keeping the file would multiply it.
func BenchmarkFiles(b *testing.B) {
	for _, provider := range []string{events.MIOSA, events.E2B} {
		b.Run(provider, func(b *testing.B) {
			mib := max(10, scaled(100))
			small, large := transferFile(b, provider, mib/10), transferFile(b, provider, mib)
			row := func(whose string, ours, theirs float64) comparison {
				return comparison{
					work: fmt.Sprintf("%s's peak memory, %d MiB up and down on %s", whose, mib, provider), baseline: fmt.Sprintf("%d MiB", mib/10),
					unit: "MB", ours: []float64{ours}, theirs: []float64{theirs}, target: atMost(1.5),
				}
			}
			record(b, row("Consumer", large.consumerMB, small.consumerMB))
			record(b, row("Client", large.clientMB, small.clientMB))
			b.ReportMetric(float64(mib)/large.upSeconds, "MiB/s-up")
			b.ReportMetric(float64(mib)/large.downSeconds, "MiB/s-down")
		})
	}
}

type fileTransfer struct{ upSeconds, downSeconds, consumerMB, clientMB float64 }

func transferFile(b *testing.B, provider string, mib int) (f fileTransfer) {
	r := rig.New(b, rig.Options{NATS: []testenv.NATSOption{testenv.SyncAlways()}})
	consumer := r.Consumer("ACK_WAIT=15s")
	defer consumer.Kill()
	client := testenv.Start(b, testenv.Build(b, "./testdata/transfer"), []string{"NATS_URL=" + r.NATSURL()}, provider, strconv.Itoa(mib<<20))
	defer client.Kill()
	// Each of the client's waits has its own end, so this one needs none.
	for !strings.HasSuffix(client.Stdout(), "\n") {
		select {
		case <-client.Done():
			b.Fatalf("the transfer failed: %s", client.Output())
		case <-time.After(50 * time.Millisecond):
		}
	}
	_, err := fmt.Sscan(client.Stdout(), &f.upSeconds, &f.downSeconds)
	must(b, err)
	f.consumerMB, f.clientMB = peakMemoryMB(consumer.PID()), peakMemoryMB(client.PID())
	return f
}
