package state_test

import (
	"testing"
	"time"

	"github.com/sandmeter/sandmeter/internal/consumer/state"
	"github.com/sandmeter/sandmeter/internal/events"
)

func (w *world) tickUpSince(up state.Time) { w.Tick(up, func(string) state.Time { return 0 }) }

func TestOutageLapsesNoLease(t *testing.T) {
	w := newWorld(t)
	w.open("busy", events.E2B)
	w.open("quiet", events.E2B)
	busy, quiet := w.Session("busy", w.Now), w.Session("quiet", w.Now)
	busy.Busy = true
	w.pass(20 * time.Hour)
	up := w.Now
	w.pass(w.Policy.SessionLease - time.Second)
	if w.tickUpSince(up); !busy.Open() || !quiet.Open() {
		t.Fatal("a session lapsed less than a lease after the outage")
	}
	w.pass(time.Second)
	if w.tickUpSince(up); busy.Open() || quiet.Open() {
		t.Fatal("a whole lease has passed since the outage, yet a session stays open")
	}
	// They stayed open, and so shared the sandbox for those 27 h.
	if got := time.Duration(w.Cost(quiet).BySandbox[0].RunningMS) * time.Millisecond; got.Round(time.Minute) != 27*time.Hour/2 {
		t.Fatalf("it pays for %s, want 13.5 h", got)
	}
}

func TestSessionOpenedAfterAnOutageLapsesOnTime(t *testing.T) {
	w := newWorld(t)
	w.Policy.SessionLease = 2 * time.Second
	up := w.Now
	w.open("s", events.E2B)
	w.pass(3 * time.Second)
	if w.tickUpSince(up); w.Session("s", w.Now).Open() {
		t.Fatal("it is still open after 1.5 leases")
	}
}

func TestBudgetsHoldThroughAnOutage(t *testing.T) {
	w := newWorld(t)
	budgets := map[string]events.Micros{"small": 450, "large": 900}
	for id, budget := range budgets {
		if _, err := w.acquire(id, events.E2B, &budget); err != nil {
			t.Fatal(err)
		}
	}
	if w.OwesStops() {
		t.Fatal("commands are to be killed before any budget is reached")
	}
	w.pass(time.Hour)
	if !w.OwesStops() {
		t.Fatal("no command is to be killed an hour past the budgets")
	}
	w.CatchUpLimits()
	w.tick()
	for id, budget := range budgets {
		// Rounding may go either way by a micro.
		if s := w.Session(id, w.Now); !s.Exhausted || max(w.Cost(s).TotalMicros-budget, budget-w.Cost(s).TotalMicros) > 1 {
			t.Errorf("with a budget of %d, session %s costs %d", budget, id, w.Cost(s).TotalMicros)
		}
	}
	// The sandbox's whole hour is still charged, at $0.1089.
	if box := w.Sandboxes[0]; box.Meter.Total() != 108_900 || len(box.Stops) != 2 {
		t.Errorf("the sandbox costs %d and has %d stops, want 108900 and 2", box.Meter.Total(), len(box.Stops))
	}
}
