//go:build slow

package faulttest

import (
	"context"
	"slices"
	"syscall"
	"time"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/stack/standin"
	"github.com/sandmeter/sandmeter/internal/test/testenv"
)

// comeToRest waits for the deployment to clear up unaided, and then stops it so
// that nothing changes while it is judged. What is still amiss, the judges report.
func (w *world) comeToRest() {
	inTime(w.nothingRuns)
	// A sandbox that its provider paused holds frozen processes, and waking it only to
	// kill them would cost money. They must not outlive its next wake, though.
	for _, c := range w.clouds {
		for _, box := range c.Sandboxes() {
			if box.State == standin.StatePaused && len(c.Processes(box.ID)) > 0 && c.Wake(box.ID) == nil {
				w.t.Logf("woke %s, which was paused with processes in it", box.ID)
			}
		}
	}
	// Corrections come late, so a ledger that looks right must also have stopped changing.
	last, changed := uint64(0), time.Now()
	inTime(func() bool {
		if seq, _ := w.streamState(events.StreamUsage); seq != last || !w.nothingRuns() {
			last, changed = seq, time.Now()
		}
		_, queued := w.streamState(events.StreamCommands)
		quiet := time.Since(changed)
		return quiet > 20*meterInterval || quiet > 2*meterInterval && queued == 0 && w.ledgerPosition() == last &&
			!slices.ContainsFunc(w.accounts(), func(a account) bool { return a.problem() != "" })
	})
	for _, name := range consumers {
		w.programs[name].stop(syscall.SIGTERM)
	}
	last, _ = w.streamState(events.StreamUsage)
	if !inTime(func() bool { return w.ledgerPosition() == last }) {
		w.t.Errorf("the ledger is at message %d of %d", w.ledgerPosition(), last)
	}
	for _, name := range settlers {
		w.programs[name].stop(syscall.SIGTERM)
	}
}

func (w *world) nothingRuns() bool {
	return !slices.ContainsFunc(w.clouds, func(c *cloud) bool {
		return slices.ContainsFunc(c.Sandboxes(), func(box standin.Sandbox) bool { return box.State == standin.StateRunning })
	})
}

func (w *world) streamState(name string) (lastSeq, messages uint64) {
	testenv.Eventually(w.t, "the state of "+name, func() bool {
		stream, err := w.JS.Stream(context.Background(), name)
		if err == nil {
			lastSeq, messages = stream.CachedInfo().State.LastSeq, stream.CachedInfo().State.Msgs
		}
		return err == nil
	})
	return lastSeq, messages
}

func (w *world) ledgerPosition() (seq uint64) {
	// The pool may still hold connections to a Postgres that has been restarted.
	testenv.Eventually(w.t, "the ledger's position", func() bool {
		return w.DB().QueryRow(context.Background(), "SELECT stream_seq FROM ledger.status").Scan(&seq) == nil
	})
	return seq
}
