package e2e

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/stack/standin"
	"github.com/sandmeter/sandmeter/internal/stack/standin/e2b"
	"github.com/sandmeter/sandmeter/internal/stack/standin/miosa"
	"github.com/sandmeter/sandmeter/internal/test/testenv"
	"github.com/sandmeter/sandmeter/internal/test/testenv/rig"
)

// clockSkews is how far ahead of this machine's clock, which is the consumers', the others are.
type clockSkews struct{ providers, nats time.Duration }

func TestChargesHoldWhenClocksAreOff(t *testing.T) {
	checkClockSkews(t, clockSkews{providers: -90 * time.Second, nats: 10 * time.Minute}, clockSkews{providers: 10 * time.Minute, nats: -30 * time.Second})
}

func checkClockSkews(t *testing.T, cases ...clockSkews) {
	t.Parallel()
	for _, skews := range cases {
		t.Run(fmt.Sprint("providers ", skews.providers, ", NATS ", skews.nats), func(t *testing.T) {
			t.Parallel()
			r := rig.New(t, rig.Options{Env: []string{"IDLE_PAUSE_AFTER=1s"}})
			r.E2B.Set(func(s *e2b.Switches) { s.ClockSkew = skews.providers })
			r.MIOSA.Set(func(s *miosa.Switches) { s.ClockSkew = skews.providers })
			w := &world{Rig: r, t: t, consumer: r.Consumer("NATS_URL=" + r.NATS.Skewed(t, skews.nats))}
			for run := 1; run <= 2; run++ {
				w.workOnBoth(run)
			}
			for clock, want := range map[string]time.Duration{"consumer": -skews.nats, "e2b": skews.providers - skews.nats, "miosa": skews.providers - skews.nats} {
				got := time.Duration(w.consumer.Metric(`sandmeter_clock_offset_seconds{clock="`+clock+`"}`) * float64(time.Second))
				if (got - want).Abs() > time.Second {
					t.Errorf("the metric has %s ahead by %s, want %s", clock, got, want)
				}
			}
			testenv.Eventually(t, "the log to report the offset", func() bool { return strings.Contains(w.consumer.Output(), "check NTP") })
		})
	}
}

// workOnBoth gives each provider's sandbox its next run, and checks what that is charged.
func (w *world) workOnBoth(run int) {
	w.t.Helper()
	var boxes []*events.Sandbox
	var sessions []rig.Session
	var commands []string
	for _, provider := range []string{events.E2B, events.MIOSA} {
		s := rig.Session{UserID: provider, ID: fmt.Sprint("s", run)}
		boxes, sessions = append(boxes, w.OK(s.Acquire(provider)).Sandbox), append(sessions, s)
		commands = append(commands, w.Send(s.Exec("sleep 2")))
	}
	for i, s := range sessions {
		w.ended(w.Result(commands[i]), events.StatusExited)
		w.OK(s.Release())
	}
	for i, box := range boxes {
		w.waitState(box, standin.StatePaused)
		w.waitMetered(box, events.StatePaused, time.Duration(run)*time.Second)
		if cost := costOf(w.OK(sessions[i].Usage()), box); cost.RunningMS < 1500 || cost.AmountMicros <= 0 {
			w.t.Errorf("2 s of work cost %+v", cost)
		}
	}
}

func TestLostRunIsChargedAndTheCallerIsToldOfTheRollback(t *testing.T) {
	w := setup(t, "IDLE_PAUSE_AFTER=1s")
	w.E2B.Set(func(s *e2b.Switches) { s.KeepSnapshots = true })
	box := w.OK(s1.Acquire(events.E2B)).Sandbox
	w.OK(s1.Exec("echo kept >f"))
	w.OK(s1.Release())
	w.waitMetered(box, events.StatePaused, time.Second)

	w.OK(s2.Acquire(events.E2B))
	id := w.started(s2.Exec("echo lost >>f; echo begun; sleep 600"))
	w.waitRan(box, 2*time.Second)
	w.must(w.E2B.LoseHost(box.ID))
	w.refused(w.Result(id), events.CodeOutcomeUnknown)
	next := w.Do(s2.Exec("cat f"))
	equal(t, "the file", w.ended(next, events.StatusExited).Stdout, "kept\n")
	if next.Sandbox.ID != box.ID || next.Sandbox.RolledBackTo.IsZero() {
		t.Errorf("after a lost host the result has %+v", next.Sandbox)
	}

	w.E2B.Set(func(s *e2b.Switches) { s.PauseFails = true })
	w.waitRan(box, 3*time.Second)
	w.OK(s2.Release())
	w.waitState(box, standin.StatePaused)
	w.waitMetered(box, events.StatePaused, 2*time.Second)
	if again := w.OK(rig.Session{UserID: s1.UserID, ID: "s3"}.Acquire(events.E2B)).Sandbox; again.ID != box.ID || again.RolledBackTo.IsZero() {
		t.Errorf("after a failed pause the result has %+v", again)
	}
}
