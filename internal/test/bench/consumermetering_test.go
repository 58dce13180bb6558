package bench_test

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/sandmeter/sandmeter/internal/consumer/state"
	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/meter"
	"github.com/sandmeter/sandmeter/internal/stack/standin"
	"github.com/sandmeter/sandmeter/internal/streams"
)

// BenchmarkMetering watches one consumer meter thousands of sandboxes for two
// real intervals, with more background calls due than MIOSA's limit allows.
func BenchmarkMetering(b *testing.B) {
	const interval, limit = time.Minute, 600
	n := scaled(10_000)
	s := newSite(b, unsynced)
	setUp := s.Consumer()
	s.open(b, events.MIOSA, n)
	s.drain(b)
	stopProcess(b, setUp.Process)
	makeSteady(b, s, interval)
	s.startSyncing(b)

	earlier := s.MIOSA.Count()
	metering := s.Consumer(fmt.Sprint("MIOSA_RATE_LIMIT=", limit))
	from := time.Now()
	time.Sleep(2*interval + interval/6)
	to, requests := time.Now(), s.MIOSA.Requests()[earlier:]
	b.Logf("consumer: %s of CPU, %.0f MB; NATS: %s of CPU", cpuTime(b, metering.Process), peakMemoryMB(metering.PID()), cpuTime(b, s.server))
	stopProcess(b, metering.Process)

	for _, call := range []standin.Call{standin.CallList, standin.CallUsage} {
		if !slices.ContainsFunc(requests, func(r standin.Request) bool { return r.Call == call }) {
			b.Fatalf("the consumer made no %s call", call)
		}
	}
	wait := longestWait(b, s, n, from, to, 2)
	work := fmt.Sprintf("The longest that any of %d running sandboxes waits for a reading", n)
	record(b, comparison{work, "METER_INTERVAL", "s", []float64{wait.Seconds()}, []float64{interval.Seconds()}, atMost(1.1)})
	record(b, comparison{"Requests to MIOSA in the busiest minute of that", "MIOSA_RATE_LIMIT", "/min", []float64{float64(busiestMinute(requests))}, []float64{limit}, atMost(0.5)})
}

// makeSteady turns the records of sandboxes made in one rush, faster than a NATS
// that syncs could take them, into those of a site that has been up for a while:
// readings fall due evenly over the interval, and every cost is due to be read.
func makeSteady(b *testing.B, s *site, interval time.Duration) {
	var keys []string
	s.scan(b, streams.BucketStream(streams.BucketUsers), time.Unix(0, 0), func(msg jetstream.Msg, _ time.Time) {
		keys = append(keys, strings.TrimPrefix(msg.Subject(), streams.BucketPrefix(streams.BucketUsers)))
	})
	users, now := streams.OpenBucket(s.JS, streams.BucketUsers), meter.At(time.Now())
	runAll(b, len(keys), func(ctx context.Context, i int) error {
		_, err := streams.Change(ctx, users, keys[i], func(r *state.Record) error {
			for _, box := range r.Sandboxes {
				box.ReadingAt = now.Add(interval * time.Duration(i) / time.Duration(len(keys)))
				box.CostRead = box.CostRead.Add(-time.Hour)
			}
			return nil
		})
		return err
	})
}

// longestWait is the longest stretch between from and to in which the usage stream
// stored no reading of one of the n sandboxes. It fails if one has fewer than
// least readings in that time, or if its readings leave a gap.
func longestWait(b *testing.B, s *site, n int, from, to time.Time, least int) (longest time.Duration) {
	last, stored := map[string]events.Reading{}, map[string][]time.Time{}
	s.scan(b, events.StreamUsage, from, func(msg jetstream.Msg, at time.Time) {
		var event events.UsageEvent
		must(b, json.Unmarshal(msg.Data(), &event))
		r, before := event.Data, last[event.Data.SandboxID]
		if r.State != events.StateRunning || before.Seq > 0 &&
			(r.Seq != before.Seq+1 || !r.From.Equal(before.To) || r.TotalRunningMS-before.TotalRunningMS != r.To.Sub(r.From).Milliseconds()) {
			b.Fatalf("the reading %+v does not follow from %+v", r, before)
		}
		if last[r.SandboxID] = r; at.Before(to) {
			stored[r.SandboxID] = append(stored[r.SandboxID], at)
		}
	})
	if len(stored) != n {
		b.Fatalf("%d sandboxes have readings, want %d", len(stored), n)
	}
	short := 0
	for _, times := range stored {
		if len(times) < least {
			short++
		}
		previous := from
		for _, at := range append(times, to) {
			longest, previous = max(longest, at.Sub(previous)), at
		}
	}
	if short > 0 {
		b.Errorf("%d of %d sandboxes have fewer than %d readings in %s", short, n, least, to.Sub(from))
	}
	return longest
}

// busiestMinute is the most requests in any 60 seconds.
func busiestMinute(requests []standin.Request) (most int) {
	slices.SortFunc(requests, func(x, y standin.Request) int { return x.Time.Compare(y.Time) })
	first := 0
	for i, r := range requests {
		for r.Time.Sub(requests[first].Time) >= time.Minute {
			first++
		}
		most = max(most, i-first+1)
	}
	return most
}
