package state_test

import (
	"testing"
	"time"

	"github.com/sandmeter/sandmeter/internal/consumer/state"
	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/meter"
	"github.com/sandmeter/sandmeter/internal/providers"
	"github.com/sandmeter/sandmeter/internal/streams"
)

// follow ticks only when the plan says so, as the scheduler does, until done.
func (w *world) follow(done func() bool) {
	w.t.Helper()
	for ticks := 0; !done(); ticks++ {
		next := w.Plan(0).Tick
		if next == meter.Forever || ticks > 1000 {
			w.t.Fatalf("it never came about, in %d ticks", ticks)
		}
		w.Now = max(w.Now, next)
		w.tick()
		w.flush()
	}
}

func TestMonthlyLimitStopsAllWorkspacesOnTime(t *testing.T) {
	w := newWorld(t)
	w.Policy.MonthlyLimit = new(events.Micros(10_000))
	boxes := []state.Ref{w.openIn("a", "a", events.E2B), w.openIn("b", "b", events.MIOSA), w.openIn("idle", "idle", events.E2B)}
	w.release("idle")
	tag := w.Session("a", w.Now).Tag

	w.follow(func() bool { return w.Spending.Reached })
	if over := w.UserCost().TotalMicros - 10_000; over < 0 || over > 3 {
		t.Errorf("it stopped %d micros past the limit", over)
	}
	if stops := w.Sandbox(boxes[0]).Stops; len(stops) != 1 || stops[0] != (state.Stop{Tag: tag, Reason: events.StatusBudgetExceeded}) {
		t.Errorf("the stops are %v", stops)
	}
	var charged events.Micros
	for _, ref := range boxes {
		if w.Sandbox(ref).Stops = nil; !w.due(state.Pause, ref) {
			t.Errorf("%v is not being paused", ref)
		}
		w.cause(ref, providers.Paused)
		_, amount := w.charged(ref)
		charged += amount
	}
	if got := w.UserCost(); got.TotalMicros != charged || got.Month != "2026-12" {
		t.Errorf("the user's cost is %+v, and the readings add up to %d", got, charged)
	}
	_, err := w.Working("a")
	wantCode(t, err, events.CodeUserLimitExceeded)
	_, err = w.acquire("new", events.E2B, nil)
	wantCode(t, err, events.CodeUserLimitExceeded)

	w.SetLimit(new(events.Micros(20_000)), w.Now)
	w.SetLimit(nil, w.Now-1) // an older command, delivered late
	if w.open("a", events.E2B) != boxes[0] || w.Session("a", w.Now).Tag == tag || w.due(state.Pause, boxes[0]) {
		t.Error("the session does not work again under a higher limit")
	}
}

func TestMonthlyTotalStartsAgainWhenTheMonthTurns(t *testing.T) {
	w := newWorld(t)
	w.Now = meter.At(time.Date(2026, 12, 31, 23, 0, 0, 0, time.UTC))
	w.SetLimit(new(events.Micros(1000)), w.Now)
	ref := w.open("s", events.E2B)
	w.follow(func() bool { return w.Spending.Reached })
	w.cause(ref, providers.Paused)
	w.pass(time.Hour)
	if got := w.UserCost(); got.Month != "2027-01" || got.TotalMicros != 0 || *got.LimitMicros != 1000 {
		t.Fatalf("the new month has %+v", got)
	}
	w.open("s", events.E2B)
	w.follow(func() bool { return w.Spending.Reached })
	if got := w.UserCost().TotalMicros; got < 1000 || got > 1001 {
		t.Errorf("the new month stopped at %d", got)
	}
}

func TestMonthlyTotalCatchesUpWithTheStreamAfterARestore(t *testing.T) {
	w := newWorld(t)
	ref := w.open("s", events.E2B)
	backup, _ := streams.Encode(w.Record)
	w.pass(3 * time.Minute)
	w.settle()
	var missed state.Missed
	for _, r := range w.stream {
		missed.Add(r, w.Now)
	}
	w.Record, _ = streams.Decode[state.Record](backup)
	w.pass(time.Minute)
	w.tick() // takes a reading whose number the stream already has
	w.CatchUp(w.Sandbox(ref), missed)
	if _, want := w.charged(ref); w.UserCost().TotalMicros != want || want != 4*1815 {
		t.Errorf("the user's total is %d, and the stream's %d", w.UserCost().TotalMicros, want)
	}
}

func TestSessionPaysForACommandThatItMovedFrom(t *testing.T) {
	for name, noted := range map[string]bool{"noted before the move": true, "noted after it": false} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t)
			old := w.open("s", events.MIOSA)
			s := w.Session("s", w.Now)
			if w.pass(800 * time.Millisecond); noted {
				w.SetUses(s, "one", []state.Ref{old})
			}
			w.open("s", events.E2B)
			w.pass(200 * time.Millisecond)
			w.SetUses(s, "one", []state.Ref{old})
			w.SetUses(s, "two", []state.Ref{old})
			w.pass(4 * time.Second)
			w.SetUses(s, "two", nil)
			w.pass(10 * time.Second)
			w.SetUses(s, "one", nil)
			w.pass(time.Minute)
			if got := w.Cost(s).BySandbox; got[0].RunningMS != 15_000 || got[1].RunningMS != 74_200 {
				t.Errorf("the session pays %+v", got)
			}
		})
	}
}

func TestBudgetCoversBothSandboxesOfASessionThatMoved(t *testing.T) {
	w := newWorld(t)
	old, _ := w.acquire("s", events.MIOSA, new(events.Micros(1000)))
	w.SetUses(w.Session("s", w.Now), "one", []state.Ref{old})
	w.open("s", events.E2B)
	w.follow(func() bool { return w.Session("s", w.Now).Exhausted })
	w.pass(time.Minute)
	if got := w.Cost(w.Session("s", w.Now)).TotalMicros; got < 1000 || got > 1002 || len(w.Sandbox(old).Stops) != 1 {
		t.Errorf("it cost %d, and the stops are %v", got, w.Sandbox(old).Stops)
	}
}

func TestHoldForADeadConsumersCommandEnds(t *testing.T) {
	w := newWorld(t)
	old, began := w.open("s", events.MIOSA), w.Now
	w.SetUses(w.Session("s", w.Now), "dead", []state.Ref{old})
	w.open("s", events.E2B)
	w.follow(func() bool { return w.Sandbox(old).Meter.Holders() == nil })
	if got := w.Now.Sub(began); got != w.Policy.TouchEvery()+w.Policy.TakeoverTime() {
		t.Errorf("it was held for %s", got)
	}
}

func TestSessionLapsesByItsOwnLease(t *testing.T) {
	for lease, lapsesAfter := range map[time.Duration]time.Duration{time.Second: 1500 * time.Millisecond, 24 * time.Hour: 24*time.Hour + 210*time.Second} {
		w := newWorld(t)
		w.Policy.SessionLease, w.Policy.MeterInterval = 7*time.Minute, time.Hour
		w.open("s", events.E2B)
		if _, err := w.acquireAs(state.Opening{SessionID: "s", Lease: lease}, events.E2B); err != nil {
			t.Fatal(err)
		}
		began := w.Now
		w.open("s", events.E2B) // an acquire that gives no lease leaves it
		w.follow(func() bool { return w.Session("s", w.Now) == nil || !w.Session("s", w.Now).Open() })
		if got := w.Now.Sub(began); got != lapsesAfter {
			t.Errorf("a lease of %s lapsed after %s", lease, got)
		}
	}
}
