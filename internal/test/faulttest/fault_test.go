//go:build slow

package faulttest

import (
	"context"
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"sync"
	"testing"
	"time"

	"github.com/sandmeter/sandmeter/internal/test/testenv"
)

var (
	seed       = flag.Uint64("seed", 1, "fixes the workload and the schedule of faults")
	long       = flag.Bool("long", false, "do the long run: at least 5,000 commands and 300 faults")
	workspaces = flag.Bool("workspaces", true, "give the long run a WORKSPACE_STORE, and judge the users' files")
)

// The consumers' timings, short so that everything falls due many times in a run.
const (
	meterInterval      = time.Second
	idlePauseAfter     = time.Second
	ackWait            = 2 * time.Second
	sessionLease       = 6 * time.Second
	acquireTimeout     = 6 * time.Second
	checkpointInterval = 10 * time.Second
)

// size is how much a run does, and the least that must come of it.
type size struct {
	sessions, atOnce int
	// rounds is how often each kind of fault comes.
	rounds                           int
	minCommands, minFaults, minFiles int
	// attended has an operator enable a provider that is being skipped, which saves waiting 30 s for it.
	attended bool
	// noise is what the noisy user does once a round.
	noise noise
	// workspaces gives the consumers a store for checkpoints.
	workspaces bool
}

// acquiresAtOnce lets a busy machine slow the workload down. An acquire that restores files is
// dear: too many time out together, each is sent anew, and the run does little else.
func (s size) acquiresAtOnce() int {
	if s.workspaces {
		return 8
	}
	return s.atOnce
}

var (
	someNoise = noise{flood: 20, deafFor: 5 * time.Second, downloads: 10, prints: 2}
	shortRun  = size{sessions: 160, atOnce: 32, rounds: 1, minCommands: 600, minFaults: 44, attended: true, noise: someNoise}
	longRun   = size{sessions: 1300, atOnce: 32, rounds: 7, minCommands: 5000, minFaults: 300, minFiles: 60, noise: someNoise}
)

func TestMain(m *testing.M) {
	if store := os.Getenv(natsStoreVar); store != "" {
		serveNATS(store)
	}
	testenv.Main(m)
}

func TestNothingIsLostAndNothingRunsTwice(t *testing.T) {
	size := shortRun
	if *long {
		size = longRun
		size.workspaces = *workspaces
	}
	t.Logf("seed %d", *seed)
	sessions := planSessions(rand.New(rand.NewPCG(*seed, 1)), size)
	faults := planFaults(rand.New(rand.NewPCG(*seed, 2)), size)

	w := newWorld(t, size)
	w.setQuirks(rand.New(rand.NewPCG(*seed, 3)))
	w.play(sessions, faults)
	if size.workspaces {
		w.judgeFiles()
	}
	w.comeToRest()

	commands := w.judgeOutcomes(w.judgeCommands())
	w.judgeLedger()
	struck := w.history.summarize(t)
	if commands < size.minCommands || struck < size.minFaults {
		t.Errorf("%d commands and %d faults prove too little; want %d and %d", commands, struck, size.minCommands, size.minFaults)
	}
}

// play starts sessions and faults in their planned order. Going by that order
// and not by the clock, a slow machine meets as many faults per command as a fast one.
func (w *world) play(sessions []session, faults []fault) {
	defer func() { w.t.Logf("the workload ended at %s", w.clock(time.Now())) }()
	size := w.size
	busy, workloadEnded := context.WithCancel(context.Background())
	var agents, saboteurs sync.WaitGroup
	defer saboteurs.Wait()
	defer workloadEnded()
	defer agents.Wait()

	slots := make(chan struct{}, size.atOnce)
	for i, s := range sessions {
		if perRound := len(sessions) / size.rounds; i%perRound == size.atOnce {
			w.t.Logf("round %d of %d is under way at %s", i/perRound+1, size.rounds, w.clock(time.Now()))
			agents.Go(func() { w.makeNoise(i/perRound, size.noise) })
		}
		for ; len(faults) > 0 && faults[0].before <= i; faults = faults[1:] {
			f := faults[0]
			saboteurs.Go(func() {
				defer w.reserve(f.targets)()
				f.strike(busy, w, f)
			})
		}
		slots <- struct{}{}
		agents.Go(func() {
			defer func() { <-slots }()
			w.work(s)
		})
	}
}

// clock gives a time as seconds into the run.
func (w *world) clock(at time.Time) string {
	if at.IsZero() {
		return "never"
	}
	return fmt.Sprintf("%.3fs", at.Sub(w.began).Seconds())
}

// inTime is testenv.Eventually for a wait whose failure the caller explains.
func inTime(done func() bool) bool {
	ctx, cancel := context.WithTimeout(context.Background(), testenv.Patience)
	defer cancel()
	return until(ctx, done)
}

// until reports whether done came true before ctx ended.
func until(ctx context.Context, done func() bool) bool {
	for !done() {
		select {
		case <-ctx.Done():
			return false
		case <-time.After(100 * time.Millisecond):
		}
	}
	return true
}

func between(rng *rand.Rand, least, most time.Duration) time.Duration {
	return (least + time.Duration(rng.Int64N(int64(most-least)))).Round(time.Millisecond)
}
