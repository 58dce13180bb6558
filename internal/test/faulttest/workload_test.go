//go:build slow

package faulttest

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"time"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/test/testenv/rig"
)

// session is what one agent is going to do.
type session struct {
	rig.Session
	provider string
	steps    []step
	ending   ending
}

type ending int

const (
	release ending = iota
	// releaseBusy releases the session while a command runs.
	releaseBusy
	// overspend runs a command until the session's budget ends it.
	overspend
	lapse
	terminateOwn
	terminateAll
)

type action int

const (
	execute action = iota
	cancel
	timeOut
	background
	writeAndRead
	askUsage
	// checkpoint asks for one after its exec.
	checkpoint
)

type step struct {
	action action
	script script
	// delay is how long a cancel comes after its target.
	delay  time.Duration
	resend resend
}

// resend is when a command is sent a second time.
type resend int

const (
	never resend = iota
	atOnce
	afterResult
)

// script is a piece of shell, and all that it does.
type script struct {
	text, stdout, stderr string
	exitCode             int
	// keepsFile has it write a file into home first.
	keepsFile bool
}

// endless outlasts any run, and has a child for a careless kill to miss.
var endless = script{text: "echo waiting; sleep 3600 & sleep 3600", stdout: "waiting\n", exitCode: -1}

// userPrefix has a character that neither a subject nor E2B's metadata takes as it is.
const userPrefix = "auth0|"

func planSessions(rng *rand.Rand, size size) (sessions []session) {
	for i := range size.sessions {
		// Users come and go, so that to the end some sandboxes are being made, some shared and some resumed.
		user := i/16 + rng.IntN(size.atOnce*2/3)
		s := session{
			Session:  rig.Session{UserID: fmt.Sprint(userPrefix, user), ID: fmt.Sprintf("s%04d", i)},
			provider: weighted(rng, []string{"", events.MIOSA, events.E2B}, 8, 1, 1),
			ending:   weighted(rng, []ending{release, releaseBusy, overspend, lapse, terminateOwn, terminateAll}, 70, 7, 5, 10, 4, 4),
		}
		if s.ending == lapse && i > size.sessions-2*size.atOnce {
			s.ending = release // it would lapse after the last fault, and only make the run longer
		}
		for range 1 + rng.IntN(3) {
			s.steps = append(s.steps, planStep(rng))
		}
		sessions = append(sessions, s)
	}
	return sessions
}

func planStep(rng *rand.Rand) step {
	s := step{
		action: weighted(rng, []action{execute, cancel, timeOut, background, writeAndRead, askUsage, checkpoint}, 47, 8, 3, 4, 3, 25, 10),
		resend: weighted(rng, []resend{never, atOnce, afterResult}, 8, 1, 1),
		delay:  weighted(rng, []time.Duration{0, between(rng, 0, 1500*time.Millisecond)}, 1, 3),
		script: weighted(rng, []func(*rand.Rand) script{brief, bulky, slow}, 6, 1, 3)(rng),
	}
	if s.action == timeOut || s.action == background || s.action == cancel && rng.IntN(3) > 0 {
		s.script = endless
	}
	s.script.keepsFile = s.action == checkpoint || s.action == execute && rng.IntN(3) == 0
	return s
}

// brief prints what is no text, and no final newline.
func brief(rng *rand.Rand) script {
	word, code := rng.Uint32(), rng.IntN(2)*rng.IntN(256)
	return script{
		text:   fmt.Sprintf(`printf '%d\r\n\0\377é'; printf %x >&2; exit %d`, word, word, code),
		stdout: fmt.Sprintf("%d\r\n\x00\xffé", word), stderr: fmt.Sprintf("%x", word), exitCode: code,
	}
}

// bulky prints up to 280 kB.
func bulky(rng *rand.Rand) script {
	first, lines := rng.IntN(900_000), 1+rng.IntN(40_000)
	var out strings.Builder
	for i := range lines {
		fmt.Fprintln(&out, first+i)
	}
	return script{text: fmt.Sprintf("seq %d %d", first, first+lines-1), stdout: out.String()}
}

// slow prints on both streams for up to twice ACK_WAIT.
func slow(rng *rand.Rand) script {
	word, lines, code := rng.Uint32(), 2+rng.IntN(7), rng.IntN(256)
	s := script{exitCode: code}
	s.text = fmt.Sprintf("for i in {1..%d}; do echo %d $i; sleep 0.5; echo $i >&2; done; exit %d", lines, word, code)
	for i := 1; i <= lines; i++ {
		s.stdout += fmt.Sprintln(word, i)
		s.stderr += fmt.Sprintln(i)
	}
	return s
}

func weighted[T any](rng *rand.Rand, choices []T, weights ...int) T {
	total := 0
	for _, weight := range weights {
		total += weight
	}
	i := 0
	for n := rng.IntN(total); n >= weights[i]; i++ {
		n -= weights[i]
	}
	return choices[i]
}
