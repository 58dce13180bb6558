package bench_test

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/test/testenv"
	"github.com/sandmeter/sandmeter/internal/test/testenv/rig"
)

const cancelSpacing = 200 * time.Millisecond

// BenchmarkFollowing has one consumer follow thousands of silent execs, ten to a
// sandbox. The stand-ins speak HTTP/1.1, so each exec has a connection of its own.
func BenchmarkFollowing(b *testing.B) {
	for _, provider := range bothProviders {
		b.Run(provider, func(b *testing.B) { followMany(b, provider) })
	}
}

func followMany(b *testing.B, provider string) {
	n := scaled(5000)
	s := newSite(b, synced)
	follower := s.Consumer()
	sessions, own := s.open(b, provider, (n+9)/10), s.open(b, provider, 1)[0]

	// The load cannot come and go by turns, so the idle samples are taken on either side of it.
	idle := timeCancels(b, s, own, scaled(40))
	started, answers := s.guests.started.Load(), make([]<-chan []byte, n)
	runAll(b, n, func(ctx context.Context, i int) (err error) {
		answers[i], err = s.send(ctx, sessions[i%len(sessions)].Exec("sleep 1d"))
		return err
	})
	testenv.Eventually(b, "every exec to start", func() bool { return s.guests.started.Load() == started+int64(n) })
	// Memory peaks just before a garbage collection, and those come up to two minutes apart.
	loaded := timeCancels(b, s, own, scaled(int(2*time.Minute/cancelSpacing)))
	if open := s.MIOSA.OpenStreams() + s.E2B.OpenStreams(); open < n {
		b.Fatalf("the consumer follows %d execs, want %d", open, n)
	}
	memory := peakMemoryMB(follower.PID())

	runAll(b, len(sessions), func(ctx context.Context, i int) error { return s.do(ctx, sessions[i].Release()) })
	for _, answer := range answers {
		must(b, awaitCancelled(answer))
	}
	s.drain(b)
	idle = append(idle, timeCancels(b, s, own, scaled(40))...)

	work := fmt.Sprintf("The consumer's peak memory, following %d execs on %s", n, provider)
	record(b, comparison{work, "The limit", "MB", []float64{memory}, []float64{500}, atMost(1)})
	record(b, comparison{"A cancel among them", "A cancel with nothing else running", "ms", loaded, idle, atMost(3)})
}

// timeCancels starts and cancels n execs. They are spaced out, so that the
// samples meet several rounds of heartbeats and of progress reports to the queue.
func timeCancels(b *testing.B, s *site, session rig.Session, n int) (took []float64) {
	for range n {
		target, started := session.Exec("sleep 1d"), s.guests.started.Load()
		answer, err := s.send(b.Context(), target)
		must(b, err)
		testenv.Eventually(b, "the exec to start", func() bool { return s.guests.started.Load() > started })
		time.Sleep(cancelSpacing)
		took = append(took, timeEach(b, 1, func(ctx context.Context) error {
			result, err := s.call(ctx, session.Cancel(target.ID))
			if err == nil && result.Cancel.Status != events.CancelCancelled {
				return fmt.Errorf("cancel gave %s", result.Cancel.Status)
			}
			return err
		})...)
		must(b, awaitCancelled(answer))
	}
	return took
}

func awaitCancelled(answer <-chan []byte) error {
	result, err := awaitResult(answer)
	if err == nil && result.Exec.Status != events.StatusCancelled {
		return fmt.Errorf("exec %s ended as %s, want cancelled", result.ID, result.Exec.Status)
	}
	return err
}
