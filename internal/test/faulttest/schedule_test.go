//go:build slow

package faulttest

import (
	"context"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"
)

// fault is one thing that is going to go wrong.
type fault struct {
	kind string
	// before is the session whose start it precedes.
	before int
	// targets are the programs and servers that it takes down.
	targets []string
	lasts   time.Duration
	// lingers means that only a long silence gives it away.
	lingers bool
	// pick chooses among the sandboxes that suit it when its time comes.
	pick int
	// strike returns once the fault is over. busy ends with the workload.
	strike func(busy context.Context, w *world, f fault)
}

// planFaults spreads rounds of every kind of fault evenly over the sessions, in a new order each round.
func planFaults(rng *rand.Rand, size size) (faults []fault) {
	for range size.rounds {
		round := slices.Concat(processFaults(rng), providerFaults(rng), quirkFaults(rng))
		rng.Shuffle(len(round), func(i, j int) { round[i], round[j] = round[j], round[i] })
		// A fault that takes long to notice goes in the round's first third, or the run would end by waiting for it alone.
		for i, f := range round {
			if f.lingers && i >= len(round)/3 {
				j := rng.IntN(len(round) / 3)
				for round[j].lingers {
					j = rng.IntN(len(round) / 3)
				}
				round[i], round[j] = round[j], f
			}
		}
		faults = append(faults, round...)
	}
	// The first sessions start together, and faults need something under way to strike.
	for i := range faults {
		faults[i].before = size.atOnce + i*(size.sessions-size.atOnce)/len(faults)
		faults[i].pick = rng.IntN(1 << 20)
	}
	return faults
}

// history is the faults that struck. One that found nothing to strike is not in it.
type history struct {
	mu     sync.Mutex
	struck []blow
}

type blow struct {
	kind, detail string
	from, to     time.Time
}

// note records a fault that began at from and is now over.
func (h *history) note(f fault, from time.Time, detail string) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.struck = append(h.struck, blow{f.kind, detail, from, time.Now()})
}

// summarize logs how often each kind struck, and gives the total.
func (h *history) summarize(t *testing.T) int {
	counts := map[string]int{}
	for _, b := range h.struck {
		counts[b.kind]++
	}
	t.Logf("%d faults: %s", len(h.struck), listCounts(counts))
	return len(h.struck)
}

func listCounts(counts map[string]int) string {
	var parts []string
	for _, name := range slices.Sorted(maps.Keys(counts)) {
		parts = append(parts, fmt.Sprintf("%s %d", name, counts[name]))
	}
	return strings.Join(parts, ", ")
}
