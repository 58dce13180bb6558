package state_test

import (
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/sandmeter/sandmeter/internal/consumer/state"
	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/meter"
	"github.com/sandmeter/sandmeter/internal/providers"
	"github.com/sandmeter/sandmeter/internal/streams"
)

func isCode(err error, code events.Code) bool { return errors.Is(err, &events.Error{Code: code}) }

func TestUnreachableSandboxIsMeteredToItsDeadlineThenCorrected(t *testing.T) {
	w := newWorld(t)
	ref, started := w.open("s", events.E2B), w.Now
	w.pass(ttl + 24*time.Hour)
	w.wantRan(ref, ttl)
	w.see(ref, providers.Sandbox{State: providers.Paused, RunStarted: started.UTC(), RunEnded: started.Add(time.Hour).UTC()}, false)
	w.wantRan(ref, time.Hour)
}

func TestHistoryGivesTheRunsThatNobodySaw(t *testing.T) {
	for _, late := range []bool{false, true} {
		t.Run(fmt.Sprint("history comes late: ", late), func(t *testing.T) {
			w := newWorld(t)
			ref, start := w.open("s", events.E2B), w.Now
			at := func(s int) time.Time { return start.Add(time.Duration(s) * time.Second).UTC() }
			runs := []providers.Run{{From: at(0), To: at(10)}, {From: at(30), To: at(35)}}
			w.pass(100 * time.Second)
			observation := state.Observation{Sandbox: providers.Sandbox{State: providers.Running, RunStarted: at(80)}, Generation: w.Sandbox(ref).Generation, At: w.Now, TTL: ttl}
			if !late {
				observation.Runs = runs
			}
			w.Observe(w.Sandbox(ref), observation)
			w.settle()
			w.ApplyHistory(w.Sandbox(ref), runs, nil)
			w.ApplyHistory(w.Sandbox(ref), runs, nil)
			w.wantRan(ref, 35*time.Second)
			if !w.Sandbox(ref).Running(w.Now) {
				t.Fatal("its latest run was ended too")
			}
		})
	}
}

func TestRunWhoseEndIsToldBeforeItsStartEndsOnTime(t *testing.T) {
	w := newWorld(t)
	ref := w.open("s", events.E2B)
	w.pass(time.Minute)
	w.cause(ref, providers.Paused)
	w.pass(time.Minute)
	woke := w.Now.UTC()
	w.pass(time.Minute)
	w.ApplyHistory(w.Sandbox(ref), []providers.Run{{From: woke, To: w.Now.UTC()}}, nil)
	w.see(ref, providers.Sandbox{State: providers.Running, RunStarted: woke}, false)
	w.pass(time.Hour)
	w.see(ref, providers.Sandbox{State: providers.Gone}, false)
	w.wantRan(ref, 2*time.Minute)
}

func TestFalseWordOfAKillIsTakenBack(t *testing.T) {
	w := newWorld(t)
	ref, started := w.open("s", events.E2B), w.Now.UTC()
	w.pass(time.Minute)
	w.see(ref, providers.Sandbox{State: providers.Gone}, false)
	w.settle()
	w.pass(time.Minute)
	w.see(ref, providers.Sandbox{State: providers.Running, RunStarted: started}, false)
	w.wantRan(ref, 2*time.Minute)
	if next := w.open("next", events.E2B); next != ref {
		t.Fatalf("the next session got %s, without the files in %s", next, ref)
	}
}

func TestReopenedSessionIsToldWhereTheUserWorkedSince(t *testing.T) {
	w := newWorld(t)
	w.open("s", events.MIOSA)
	w.Close(w.Session("s", w.Now), state.Lapsed, w.Now)
	since := w.open("other", events.E2B)
	if w.open("s", events.MIOSA); w.Session("s", w.Now).Binding.LeftBehind != since {
		t.Fatalf("got %+v", w.Session("s", w.Now).Binding)
	}
}

func TestEpochThatOneSessionFindsHoldsForAllInItsSandbox(t *testing.T) {
	w := newWorld(t)
	ref := w.open("a", events.MIOSA)
	w.open("b", events.MIOSA)
	w.open("elsewhere", events.E2B)
	w.Bind(w.Session("a", w.Now), state.Binding{Ref: ref, Epoch: "after a restart"}, w.Now)
	for id, want := range map[string]string{"a": "after a restart", "b": "after a restart", "elsewhere": ""} {
		if got := w.Session(id, w.Now).Binding.Epoch; got != want {
			t.Errorf("session %s has the epoch %q, want %q", id, got, want)
		}
	}
}

func TestStaleAnswerIsIgnored(t *testing.T) {
	w := newWorld(t)
	ref := w.open("s", events.MIOSA)
	asked := w.Sandbox(ref).Generation
	w.cause(ref, providers.Paused)
	if w.Observe(w.Sandbox(ref), state.Observation{Sandbox: providers.Sandbox{State: providers.Running}, Generation: asked, At: w.Now, TTL: ttl}) {
		t.Fatal("an answer from before the pause woke the sandbox")
	}
}

// MIOSA gives no times, so its count of running time settles what happened unseen, where that count can be believed.
func TestCounterSettlesAnUnseenWindow(t *testing.T) {
	for name, c := range map[string]struct {
		state         providers.State
		counter, want time.Duration
	}{
		"paused meanwhile":           {providers.Paused, 14 * time.Minute, 14 * time.Minute},
		"paused and woken meanwhile": {providers.Running, 25 * time.Minute, 25 * time.Minute},
		"counter frozen":             {providers.Running, 10 * time.Minute, 70 * time.Minute},
		"counter flat":               {providers.Paused, 0, 70 * time.Minute},
		"counter far too high":       {providers.Paused, 900 * time.Minute, 70 * time.Minute},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t)
			ref := w.open("s", events.MIOSA)
			for range 10 {
				w.pass(time.Minute)
				w.see(ref, providers.Sandbox{State: providers.Running}, false)
			}
			w.report(ref, min(c.counter, 10*time.Minute), 0)
			w.pass(time.Hour)
			w.settle()
			w.see(ref, providers.Sandbox{State: c.state}, false)
			w.report(ref, c.counter, 0)
			w.wantRan(ref, c.want)
		})
	}
}

func TestPauseThatTheCounterShowsFirstIsCutOnce(t *testing.T) {
	w := newWorld(t)
	ref := w.open("s", events.MIOSA)
	w.pass(time.Hour)
	w.see(ref, providers.Sandbox{State: providers.Running}, false)
	answer := state.Observation{Sandbox: providers.Sandbox{State: providers.Paused}, Generation: w.Sandbox(ref).Generation, At: w.Now, Caused: true}
	// The pause's sender is held up, and a read of the counter is recorded before it.
	w.pass(10 * time.Second)
	w.report(ref, time.Hour, 0)
	w.Observe(w.Sandbox(ref), answer)
	w.report(ref, time.Hour, 0)
	w.wantRan(ref, time.Hour)
}

func TestWakeThatTheCounterShowsFirstIsCharged(t *testing.T) {
	w := newWorld(t)
	ref := w.open("s", events.MIOSA)
	w.pass(time.Minute)
	w.see(ref, providers.Sandbox{State: providers.Paused}, false)
	// It wakes at once, and the read that the pause called for comes before any look.
	w.pass(time.Minute)
	w.report(ref, 2*time.Minute, 0)
	w.pass(time.Minute)
	w.see(ref, providers.Sandbox{State: providers.Running}, false)
	w.report(ref, 3*time.Minute, 0)
	w.wantRan(ref, 3*time.Minute)
}

func TestFinalCountThatIsRecordedTwiceChargesOnce(t *testing.T) {
	w := newWorld(t)
	ref := w.open("s", events.MIOSA)
	asked := w.Now
	w.Take(w.Sandbox(ref), state.Destroy)
	w.pass(time.Minute)
	gone := providers.Sandbox{State: providers.Gone, Runtime: new(time.Minute)}
	answer := state.Observation{Sandbox: gone, At: w.Now, Asked: asked, Caused: true}
	// A check records the end before the destroy's own answer does.
	w.pass(time.Hour)
	w.see(ref, gone, false)
	answer.Generation = w.Sandbox(ref).Generation
	w.Observe(w.Sandbox(ref), answer)
	w.wantRan(ref, time.Minute)
}

func TestPauseAfterAWakeWaitsForWhatIsLeftToKill(t *testing.T) {
	w := newWorld(t)
	ref := w.open("s", events.E2B)
	w.release("s")
	w.Finish(w.Sandbox(ref), state.Kill, false)
	w.cause(ref, providers.Paused)
	w.cause(ref, providers.Running)
	w.pass(time.Hour)
	if !w.due(state.Kill, ref) || w.due(state.Pause, ref) {
		t.Fatalf("due: %v; want the kill and not yet the pause", w.Plan(0).Tasks)
	}
}

func TestReadingThatAnotherConsumerSentIsNotNews(t *testing.T) {
	w := newWorld(t)
	ref := w.open("s", events.E2B)
	w.pass(time.Minute)
	w.release("s")
	stored := w.Outbox[len(w.Outbox)-1].Event("u", nil).Data
	if !w.Awaits(ref, stored) {
		t.Fatal("the outbox's own reading is not recognised")
	}
	if stored.TotalMicros++; w.Awaits(ref, stored) {
		t.Fatal("another reading under the same number is taken for ours")
	}
}

func TestPauseThatOnlyAListSawIsNotCharged(t *testing.T) {
	w := newWorld(t)
	ref := w.open("s", events.MIOSA)
	w.pass(time.Minute)
	w.NoteListMismatch(w.Sandbox(ref), w.Now, 0, false)
	// An exec wakes it before the check.
	w.pass(30 * time.Second)
	w.see(ref, providers.Sandbox{State: providers.Running}, false)
	w.report(ref, 20*time.Second, 0)
	w.wantRan(ref, 20*time.Second)
}

func TestLostRunEndsAtTheFirstListThatLackedIt(t *testing.T) {
	for name, test := range map[string]struct {
		listWasWrong bool
		want         time.Duration
	}{"the check is late": {false, time.Minute}, "a check has found it running since": {true, 3 * time.Minute}} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t)
			ref, started := w.open("s", events.E2B), w.Now.UTC()
			for range 2 {
				w.pass(time.Minute)
				w.NoteListMismatch(w.Sandbox(ref), w.Now, 0, true)
			}
			if test.listWasWrong {
				w.see(ref, providers.Sandbox{State: providers.Running, RunStarted: started}, false)
			}
			w.pass(time.Minute)
			w.see(ref, providers.Sandbox{State: providers.Gone}, false)
			w.wantRan(ref, test.want)
		})
	}
}

// A count that is short by just the earlier runs' length looks like one that began again at the resume.
func TestPauseThatIsNotYetKnownIsNotTakenForAResetCounter(t *testing.T) {
	for name, sign := range map[string]func(*world, state.Ref){
		"the count has agreed in this run": func(w *world, ref state.Ref) { w.report(ref, 80*time.Second, 0) },
		"a list has lacked it":             func(w *world, ref state.Ref) { w.NoteListMismatch(w.Sandbox(ref), w.Now, 0, true) },
		"we have asked for the pause":      func(w *world, ref state.Ref) { w.Take(w.Sandbox(ref), state.Pause) },
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t)
			ref := w.open("s", events.MIOSA)
			w.pass(20 * time.Second)
			w.cause(ref, providers.Paused)
			w.report(ref, 20*time.Second, 0)
			w.pass(time.Minute)
			w.cause(ref, providers.Running)
			w.pass(time.Minute)
			sign(w, ref)
			w.pass(20 * time.Second)
			w.report(ref, 80*time.Second, 0)
			w.see(ref, providers.Sandbox{State: providers.Paused}, false)
			w.report(ref, 80*time.Second, 0)
			w.wantRan(ref, 80*time.Second)
		})
	}
}

func TestCounterThatResetsAtAResumeStillDatesAPause(t *testing.T) {
	for _, firstRun := range []time.Duration{40 * time.Second, time.Hour} {
		w := newWorld(t)
		ref := w.open("s", events.MIOSA)
		w.pass(firstRun)
		w.cause(ref, providers.Paused)
		w.report(ref, firstRun, 0)
		w.pass(time.Minute)
		w.cause(ref, providers.Running)
		w.pass(time.Minute)
		w.see(ref, providers.Sandbox{State: providers.Running}, false)
		w.report(ref, time.Minute, 0)
		w.pass(30 * time.Second)
		w.see(ref, providers.Sandbox{State: providers.Paused}, false)
		w.report(ref, 70*time.Second, 0)
		w.wantRan(ref, firstRun+70*time.Second)
	}
}

func TestWakeThatAListFindsIsChargedFromWhenItHappened(t *testing.T) {
	w := newWorld(t)
	ref := w.open("s", events.MIOSA)
	w.pass(time.Minute)
	w.cause(ref, providers.Paused)
	lastList := w.Now
	w.pass(time.Hour)
	box := w.Sandbox(ref)
	w.NoteListMismatch(box, w.Now, lastList, false)
	// By the time of the check, the list that found it is the latest.
	w.Observe(box, state.Observation{Sandbox: providers.Sandbox{State: providers.Running}, Generation: box.Generation, At: w.Now, Swept: w.Now, TTL: ttl})
	w.report(ref, 41*time.Minute, 0)
	w.wantRan(ref, 41*time.Minute)
}

func TestLateAnswerToADestroyIsPutRight(t *testing.T) {
	for _, provider := range []string{events.MIOSA, events.E2B} {
		w := newWorld(t)
		ref, start := w.open("s", provider), w.Now
		w.pass(time.Minute)
		asked := w.Now
		w.pass(20 * time.Second)
		box := w.Sandbox(ref)
		w.Observe(box, state.Observation{Sandbox: providers.Sandbox{State: providers.Gone}, Generation: box.Generation, Asked: asked, At: w.Now, Caused: true})
		if provider == events.MIOSA {
			w.report(ref, time.Minute, 0)
		} else {
			w.ApplyHistory(box, []providers.Run{{From: start.UTC(), To: asked.UTC(), Killed: true}}, nil)
		}
		w.wantRan(ref, time.Minute)
	}
}

func TestCounterThatIncludesPausesChargesNoPausedTime(t *testing.T) {
	w := newWorld(t)
	ref := w.open("s", events.MIOSA)
	w.pass(time.Minute)
	w.cause(ref, providers.Paused)
	w.pass(time.Hour)
	w.open("s", events.MIOSA)
	w.pass(time.Minute)
	w.report(ref, 62*time.Minute, 0)
	w.wantRan(ref, 2*time.Minute)
}

func TestAdoptedSandboxCountsFromTheFirstSuccessfulRead(t *testing.T) {
	const dollar = 100 * events.Cent
	w := newWorld(t)
	ref := state.Ref{Provider: events.MIOSA, ID: "old"}
	seen := providers.Sandbox{ID: ref.ID, State: providers.Running, FirstStarted: w.Now.Add(-56 * time.Hour).UTC()}
	if err := w.Adopt(ref.Provider, state.Observation{Sandbox: seen, At: w.Now, TTL: ttl}); err != nil {
		t.Fatal(err)
	}
	w.pass(time.Hour)
	if w.Report(w.Sandbox(ref), providers.Usage{}, meter.Span{From: w.Now, To: w.Now}) {
		t.Fatal("a read with no cost counted as one")
	}
	w.report(ref, 57*time.Hour, 5*dollar)
	if ran, amount := w.charged(ref); ran != time.Hour || amount != 89_262 {
		t.Fatalf("charged %d for %s, want one hour's rate", amount, ran)
	}
	w.report(ref, 57*time.Hour, 6*dollar)
	if _, amount := w.charged(ref); amount != 89_262+dollar {
		t.Fatalf("charged %d, want only the dollar since the first read on top", amount)
	}
}

func TestBudgetFallsDueWhenItIsReached(t *testing.T) {
	w := newWorld(t)
	ref, _ := w.acquire("s", events.E2B, new(events.Micros(121))) // half of 8 s
	w.open("other", events.E2B)
	w.settle()
	if got := w.Plan(0).Tick.Sub(w.Now); got != 8*time.Second {
		t.Fatalf("the next tick is in %s, want 8s", got)
	}
	w.pass(8 * time.Second)
	w.tick()
	s := w.Session("s", w.Now)
	if stopped := s.Tag; !isCode(w.Refusal(s), events.CodeBudgetExceeded) || w.Held(s) != nil || !w.due(state.Kill, ref) {
		t.Fatalf("the session goes on: %+v", s)
	} else if _, err := w.acquire("s", events.E2B, new(events.Micros(500))); err != nil || s.Tag == stopped {
		t.Fatalf("a higher budget gave %v and the tag %s", err, s.Tag)
	}
}

func TestLateCreateIsMeteredThenDestroyed(t *testing.T) {
	w := newWorld(t)
	w.Want("", events.E2B, "token")
	w.Terminate("t", state.Scope{})
	w.pass(30 * time.Second)
	seen := providers.Sandbox{ID: "late", State: providers.Running, VCPUs: 2, Mark: providers.Mark{Token: "token"}, RunStarted: w.Now.Add(-20 * time.Second).UTC()}
	ref := w.Discover(events.E2B, state.Observation{Sandbox: seen, At: w.Now, TTL: ttl}).Ref
	if w.wantRan(ref, 20*time.Second); !w.due(state.Destroy, ref) || len(w.Creates) > 0 {
		t.Fatalf("it is not to be destroyed: %+v", w.Plan(0))
	}
}

func TestSandboxIsNotUsedUntilItsSizeIsKnown(t *testing.T) {
	w := newWorld(t)
	w.Want("", events.E2B, "token")
	box := w.CompleteCreate("token", state.Observation{Sandbox: providers.Sandbox{ID: "big", State: providers.Running}, At: w.Now, Caused: true, TTL: ttl})
	if box.Running(w.Now) {
		t.Fatal("it counts as ready")
	}
	w.see(box.Ref, providers.Sandbox{State: providers.Running, VCPUs: 4, MemoryMB: 4096, RunStarted: w.Now.UTC()}, true)
	w.pass(time.Hour)
	if _, amount := w.charged(box.Ref); amount != 266_400 {
		t.Fatalf("an hour cost %d, want that of 4 vCPUs and 4 GiB", amount)
	}
}

func TestTerminateDeliveredAgainSparesWhatCameSince(t *testing.T) {
	w := newWorld(t)
	w.open("old", events.E2B)
	w.Terminate("t", state.Scope{})
	ref := w.open("new", events.E2B)
	if w.Terminate("t", state.Scope{}); w.Sandbox(ref).Dead() || !w.Session("new", w.Now).Open() {
		t.Fatal("it was terminated twice")
	}
}

func TestBackedUpRecordStaysSmallAndLosesNothing(t *testing.T) {
	w := newWorld(t)
	id := func(i int) string { return fmt.Sprintf("%03d", i) + strings.Repeat("x", 125) }
	var ref state.Ref
	for i := range events.MaxOpenSessions {
		ref = w.open(id(i), events.E2B)
	}
	if _, err := w.acquire("one more", events.E2B, nil); !isCode(err, events.CodeLimitExceeded) {
		t.Fatalf("session 257 gave %v", err)
	}
	for i := range events.MaxOpenSessions {
		w.pass(time.Second)
		w.release(id(i))
	}
	if _, err := w.acquire("next", events.E2B, nil); !isCode(err, events.CodeLimitExceeded) {
		t.Fatalf("an acquire with the outbox full gave %v", err)
	}
	if raw, err := streams.Encode(w.Record); err != nil || len(raw) > 512<<10 {
		t.Fatalf("the record has %d bytes (%v)", len(raw), err)
	}
	w.wantRan(ref, 256*time.Second)
	w.see(ref, providers.Sandbox{State: providers.Running}, false)
	if w.tick(); len(w.Archivable()) < 230 {
		t.Fatalf("only %d closed sessions can leave the record", len(w.Archivable()))
	}
}

func TestPausedUserWaitsForNothing(t *testing.T) {
	w := newWorld(t)
	ref := w.open("s", events.MIOSA)
	w.pass(time.Minute)
	w.release("s")
	w.Sandbox(ref).Stops = nil
	if w.pass(2*time.Minute - time.Millisecond); w.due(state.Pause, ref) {
		t.Fatal("the pause is due early")
	}
	if w.pass(time.Millisecond); !w.due(state.Pause, ref) {
		t.Fatal("the pause is not due")
	}
	w.cause(ref, providers.Paused)
	w.report(ref, 3*time.Minute, events.Cent)
	if w.settle(); !w.Plan(0).Idle() {
		t.Fatalf("it still waits for %+v", w.Plan(0))
	}
}
