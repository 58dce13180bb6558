package bench_test

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/guest/wire"
	"github.com/sandmeter/sandmeter/internal/stack/standin"
	"github.com/sandmeter/sandmeter/internal/test/testenv"
	"github.com/sandmeter/sandmeter/internal/test/testenv/rig"
)

const (
	// printer is the command that playBulk has print printedBytes.
	printer      = "cat big.log"
	printedBytes = 4 << 20
	// quietSpacing is the pause between the quiet users' commands.
	quietSpacing = 10 * time.Millisecond
)

var bulk = bytes.Repeat([]byte("0123456789abcde\n"), events.MaxFileChunk/16)

// playBulk plays a read of any file and the printer, and reports whether the call was one of those.
func playBulk(c standin.Command) bool {
	nonce := c.Env[wire.Prefix+"NONCE"]
	send := func(frame string) { _, _ = io.WriteString(c.Stdout, frame) } // the caller may have left
	switch {
	case c.Env[wire.Prefix+"OP"] == wire.OpRead:
		send(wire.DataFrame(nonce, wire.Stdout, bulk) + wire.Frame(nonce, wire.Done, strconv.Itoa(len(bulk))))
	case c.Env[wire.Prefix+"COMMAND"] == printer:
		send(wire.Frame(nonce, wire.Started, "2", "2f"))
		for range printedBytes / len(bulk) {
			send(wire.DataFrame(nonce, wire.Stdout, bulk))
		}
		send(wire.Frame(nonce, wire.Ended, string(events.StatusExited), "0", "0"))
	default:
		return false
	}
	return true
}

// BenchmarkNeighbours times quiet users' execs and releases, by turns with and without a noisy user on the same consumer and provider.
func BenchmarkNeighbours(b *testing.B) {
	const rounds = 4
	perTurn := scaled(150)
	s := newSite(b, synced)
	consumer := s.Consumer()
	quiet := s.open(b, events.E2B, 16)
	noisy := &noisyUser{site: s, working: s.open(b, events.E2B, 1)[0]}
	var alone, beside quietTimes
	for range rounds {
		alone.take(b, s, quiet, perTurn)
		stop := noisy.start(b)
		beside.take(b, s, quiet, perTurn)
		stop()
	}
	const baseline = "The same without that user"
	work := fmt.Sprintf("Others' exec, p99, beside a user who ran %d execs, downloaded %d MiB, printed %d MiB and has a deaf sandbox",
		noisy.execs.Load(), noisy.reads.Load()/2, noisy.prints.Load()*printedBytes>>20)
	record(b, comparison{work, baseline, "ms", p99(beside.execs), p99(alone.execs), atMost(3)})
	record(b, comparison{"Their exec, p50", baseline, "ms", beside.execs, alone.execs, target{}})
	record(b, comparison{"Their release, p99", baseline, "ms", p99(beside.releases), p99(alone.releases), atMost(3)})
	record(b, comparison{"The consumer's peak memory", "The limit", "MB", []float64{peakMemoryMB(consumer.PID())}, []float64{1024}, atMost(1)})
}

func p99(samples []float64) []float64 {
	return []float64{slices.Sorted(slices.Values(samples))[len(samples)*99/100]}
}

// quietTimes is in milliseconds. Any refusal fails the benchmark.
type quietTimes struct{ execs, releases []float64 }

func (q *quietTimes) take(b *testing.B, s *site, users []rig.Session, n int) {
	for i := range n {
		session := rig.Session{UserID: users[i%len(users)].UserID, ID: rand.Text()}
		must(b, s.acquire(b.Context(), session, events.E2B))
		time.Sleep(quietSpacing)
		q.execs = append(q.execs, timeEach(b, 1, func(ctx context.Context) error { return s.execTrue(ctx, session) })...)
		time.Sleep(quietSpacing)
		q.releases = append(q.releases, timeEach(b, 1, func(ctx context.Context) error { return s.do(ctx, session.Release()) })...)
	}
}

// noisyUser counts what it was served.
type noisyUser struct {
	site                 *site
	working              rig.Session
	execs, reads, prints atomic.Int64
}

// start keeps 64 execs, 8 downloads and 4 printers going, and 100 removals and 100 cancels stuck in a sandbox that answers nothing.
// Stuck reads would use up this user's memory for reads, and so stop the downloads.
func (u *noisyUser) start(b *testing.B) (stop func()) {
	deaf := rig.Session{UserID: u.working.UserID, ID: rand.Text()}
	opening := deaf.Acquire(events.E2B)
	opening.Workspace = "deaf"
	opened, err := u.site.call(b.Context(), opening)
	must(b, err)
	target, started := deaf.Exec("sleep 1d"), u.site.guests.started.Load()
	_, err = u.site.send(b.Context(), target)
	must(b, err)
	testenv.Eventually(b, "the exec to start", func() bool { return u.site.guests.started.Load() > started })
	hearing := make(chan struct{})
	u.site.E2B.SetFault(func(r standin.Request) (fault standin.Fault) {
		if r.Call == standin.CallExec && r.Sandbox == opened.Sandbox.ID {
			fault.LateUntil = hearing
		}
		return fault
	})
	for range 100 {
		_, removeErr := u.site.send(b.Context(), &events.FileRemove{AtPath: deaf.At("big")})
		_, cancelErr := u.site.send(b.Context(), deaf.Cancel(target.ID))
		must(b, errors.Join(removeErr, cancelErr))
	}

	var stopping atomic.Bool
	var floods sync.WaitGroup
	flood := func(atOnce int, served *atomic.Int64, next func() events.Command) {
		for range atOnce {
			floods.Go(func() {
				for !stopping.Load() {
					if u.site.do(b.Context(), next()) == nil { // this user may be refused
						served.Add(1)
					}
				}
			})
		}
	}
	flood(inFlight, &u.execs, func() events.Command { return u.working.Exec("true") })
	flood(8, &u.reads, func() events.Command { return &events.FileRead{AtPath: u.working.At("big")} })
	flood(4, &u.prints, func() events.Command { return u.working.Exec(printer) })
	return func() {
		stopping.Store(true)
		floods.Wait()
		close(hearing)
		must(b, u.site.do(b.Context(), deaf.Release()))
		u.site.drain(b)
	}
}

// BenchmarkLargeCommands sends far more of the largest legal execs than a consumer's memory holds.
func BenchmarkLargeCommands(b *testing.B) {
	n := max(scaled(1000), 100)
	s := newSite(b, unsynced)
	consumer := s.Consumer()
	session, other := s.open(b, events.E2B, 1)[0], s.open(b, events.E2B, 1)[0]
	answers := make([]<-chan []byte, n)
	runAll(b, n, func(ctx context.Context, i int) (err error) {
		c := session.Exec("sleep 1d #" + strings.Repeat("'", events.MaxCommandBytes-10))
		c.Env, c.Stdin = events.Env{"A": strings.Repeat("'", events.MaxEnvBytes-10)}, bulk
		answers[i], err = s.send(ctx, c)
		return err
	})
	testenv.Eventually(b, "the rest to wait in the queue", func() bool {
		return s.guests.started.Load() > 0 && consumer.Metric(`sandmeter_limited_total{limit="memory"}`) >= float64(n)
	})
	running := s.guests.started.Load()
	must(b, s.execTrue(b.Context(), other))
	work := fmt.Sprintf("The consumer's peak memory, with %d of the largest execs sent and %d running", n, running)
	record(b, comparison{work, "The limit", "MB", []float64{peakMemoryMB(consumer.PID())}, []float64{1024}, atMost(1)})
}

// BenchmarkUnstoredResults has users read far more than a consumer's memory holds, while no result can be stored.
func BenchmarkUnstoredResults(b *testing.B) {
	n := max(scaled(1000), 200)
	s := newSite(b, unsynced)
	consumer := s.Consumer()
	sessions := slices.Concat(s.open(b, events.E2B, 10), s.open(b, events.MIOSA, 10))
	stream, err := s.JS.Stream(b.Context(), events.StreamResults)
	must(b, err)
	roomy := stream.CachedInfo().Config
	full := roomy
	full.MaxMsgs, full.Discard = int64(stream.CachedInfo().State.Msgs), jetstream.DiscardNew
	_, err = s.JS.UpdateStream(b.Context(), full)
	must(b, err)

	runAll(b, n, func(ctx context.Context, i int) error {
		_, err := s.send(ctx, &events.FileRead{AtPath: sessions[i%len(sessions)].At("big")})
		return err
	})
	testenv.Eventually(b, "most reads to wait for memory", func() bool {
		return consumer.Metric(`sandmeter_limited_total{limit="reads"}`) >= float64(n/2)
	})
	_, err = s.JS.UpdateStream(b.Context(), roomy)
	must(b, err)
	s.drain(b)
	work := fmt.Sprintf("The consumer's peak memory, with %d reads of 512 KiB whose results had to wait", n)
	record(b, comparison{work, "The limit", "MB", []float64{peakMemoryMB(consumer.PID())}, []float64{1024}, atMost(1)})
}
