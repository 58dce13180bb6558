//go:build slow

package faulttest

import (
	"math/rand/v2"
	"testing"
	"time"

	"github.com/sandmeter/sandmeter/internal/events"
)

// With limits that the noisy user reaches, and no other fault, nothing excuses a neighbour's failure.
func TestNeighboursOfANoisyUserAreNeverRefused(t *testing.T) {
	size := size{sessions: 40, atOnce: 3, rounds: 1, noise: noise{flood: 240, deafFor: 8 * time.Second, downloads: 100, prints: 12}}
	sessions := planSessions(rand.New(rand.NewPCG(*seed, 1)), size)
	for i := range sessions {
		sessions[i].ending = release
	}
	w := newWorld(t, size, "MAX_RUNNING=70", "COMMAND_STORE_BYTES=40MiB", "SESSION_LEASE=1m", "ACQUIRE_TIMEOUT=30s")
	w.play(sessions, nil)
	w.comeToRest()

	refused := map[events.Op]int{}
	for _, tried := range w.judgeCommands() {
		switch {
		case tried.noisy() && tried.refusedForRoom():
			refused[tried.Op()]++
		case !tried.noisy() && !tried.result.OK:
			w.failCommand(tried, "of a neighbour failed")
		}
	}
	if refused[events.OpExec] == 0 || refused[events.OpFileRead] == 0 {
		t.Errorf("the noisy user did not reach both limits; refused were %v", refused)
	}
	w.judgeLedger()
}
