//go:build slow

package faulttest

import (
	"math/rand/v2"
	"testing"

	"github.com/sandmeter/sandmeter/internal/events"
)

// A few users go to and fro between the providers under one round of faults, and none of them sends a terminate.
func TestCheckpointedFilesOutliveEveryFault(t *testing.T) {
	size := size{sessions: 48, atOnce: 10, rounds: 1, minFiles: 20, attended: true, workspaces: true, noise: noise{flood: 1}}
	rng := rand.New(rand.NewPCG(*seed, 1))
	sessions := planSessions(rng, size)
	for i := range sessions {
		s := &sessions[i]
		s.provider, s.ending = weighted(rng, []string{events.MIOSA, events.E2B}, 1, 1), release
		s.steps[0].action, s.steps[0].script = checkpoint, weighted(rng, []func(*rand.Rand) script{brief, slow}, 3, 1)(rng)
		s.steps[0].script.keepsFile = true
	}
	w := newWorld(t, size)
	w.setQuirks(rand.New(rand.NewPCG(*seed, 3)))
	w.play(sessions, planFaults(rand.New(rand.NewPCG(*seed, 2)), size))
	w.judgeFiles()
	w.comeToRest()
	w.judgeCommands()
	w.judgeLedger()
	w.history.summarize(t)
}
