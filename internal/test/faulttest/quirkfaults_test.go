//go:build slow

package faulttest

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net/http"
	"os"
	"slices"
	"time"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/stack/standin"
	"github.com/sandmeter/sandmeter/internal/stack/standin/e2b"
	"github.com/sandmeter/sandmeter/internal/stack/standin/miosa"
	"github.com/sandmeter/sandmeter/internal/stack/standin/posthog"
)

// setQuirks throws the switches that last for the whole run.
func (w *world) setQuirks(rng *rand.Rand) {
	skew := func() time.Duration {
		return weighted(rng, []time.Duration{2 * time.Second, 30 * time.Second, 10 * time.Minute}, 1, 1, 1) * time.Duration(1-2*rng.IntN(2))
	}
	w.MIOSA.Set(func(s *miosa.Switches) {
		s.ClockSkew, s.SOMAByDefault = skew(), true
		s.SnapshotMissing = weighted(rng, []int{0, http.StatusConflict, http.StatusUnprocessableEntity}, 1, 1, 1)
		w.t.Logf("MIOSA's clock is %s ahead", s.ClockSkew)
	})
	w.E2B.Set(func(s *e2b.Switches) {
		s.ClockSkew, s.KeepSnapshots, s.Workdir = skew(), true, "app"
		w.t.Logf("E2B's clock is %s ahead", s.ClockSkew)
	})
}

// quirkFaults is one round of what the providers' own sources say that they do.
func quirkFaults(rng *rand.Rand) (faults []fault) {
	add := func(name, kind string, strike func(context.Context, *world, *cloud, fault) string) {
		faults = append(faults, fault{kind: kind, lasts: between(rng, 500*time.Millisecond, 2*time.Second), strike: at(name, strike)})
	}
	afterDelivery := func(replies []standin.Reply) spell {
		replies = slices.DeleteFunc(replies, func(r standin.Reply) bool { return r.Unforwarded })
		fault := replies[rng.IntN(len(replies))].Fault
		fault.LoseReply = true
		return spell{calls: []standin.Call{standin.CallExec}, nth: 2, most: 4, fault: fault}
	}
	add(events.MIOSA, "start fails after delivery", cast(afterDelivery(miosa.Replies())))
	add(events.E2B, "start fails after delivery", cast(afterDelivery(e2b.Replies())))
	add(events.E2B, "port is not open after delivery", cast(afterDelivery(
		slices.DeleteFunc(e2b.Replies(), func(r standin.Reply) bool { return r.Name != "port is not open" }))))
	add(weighted(rng, []string{events.MIOSA, events.E2B}, 1, 1), "provider unplugged", unplug)
	for _, name := range []string{events.MIOSA, events.E2B} {
		add(name, "snapshot lost", spoiled.strike)
		add(name, homeRemoved, homeless.strike)
	}

	wakes := []standin.Call{standin.CallCreate, standin.CallResume}
	add(events.MIOSA, "at its cap", onMIOSA(wakes, func(s *miosa.Switches, on bool) { s.MaxRunning = when(on, 1) }))
	add(events.MIOSA, "agent crashed", func(busy context.Context, w *world, c *cloud, f fault) string {
		crash := func(_ provider, id string) error { return w.MIOSA.CrashAgent(id) }
		return mishap{name: "crashed", from: standin.StateRunning, act: ifEmpty(crash)}.strike(busy, w, c, f)
	})
	way := rng.IntN(3)
	add(events.MIOSA, "env dropped or capped", onMIOSA([]standin.Call{standin.CallExec}, func(s *miosa.Switches, on bool) {
		s.DropEnv, s.MaxEnvValue, s.CutEnvValues = on && way == 0, when(on && way > 0, 4096), way == 2
	}))

	pauses := []standin.Call{standin.CallPause}
	add(events.E2B, "at its cap", onE2B(wakes, func(s *e2b.Switches, on bool) { s.MaxRunning = when(on, 1) }))
	add(events.E2B, "pause fails", onE2B(pauses, func(s *e2b.Switches, on bool) { s.PauseFails = on }))
	add(events.E2B, "pause loses to a resume", onE2B(pauses, func(s *e2b.Switches, on bool) { s.PauseRace = on }))
	add(events.E2B, "pause is slow", onE2B(pauses, func(s *e2b.Switches, on bool) {
		s.PauseDelay, s.HangUpFailsPause = when(on, 2*time.Second), on
	}))
	add(events.E2B, "longest run", onE2B(wakes, func(s *e2b.Switches, on bool) { s.PauseRunsAt = when(on, 4*time.Second) }))
	add(events.E2B, "host lost", loseHost)

	leftOut := rng.IntN(2) == 0
	return append(faults, fault{kind: "PostHog past its quota", lasts: 2 * time.Second, strike: func(_ context.Context, w *world, f fault) {
		defer w.history.note(f, time.Now(), "")
		w.PostHog.Set(func(s *posthog.Switches) { s.QuotaLimited, s.FlagsLeftOut = !leftOut, leftOut })
		time.Sleep(f.lasts)
		w.PostHog.Set(func(s *posthog.Switches) { *s = posthog.Switches{} })
	}})
}

// loseHost strikes while the consumers are listing E2B's sandboxes, and no other fault stops them.
// E2B keeps no record of such a run's end, so without a list no tolerance could be met.
func loseHost(busy context.Context, w *world, c *cloud, f fault) string {
	defer c.spare(standin.CallList, standin.CallEvents)()
	// Each sweep ends by reading the events of all sandboxes.
	sweeps := func() int {
		return len(slices.DeleteFunc(c.Requests(), func(r standin.Request) bool { return r.Call != standin.CallEvents || r.Sandbox != "" }))
	}
	awaitWholeSweep := func() {
		if before := sweeps(); !inTime(func() bool { return sweeps() >= before+2 }) {
			w.t.Error("no consumer lists E2B's sandboxes")
		}
	}
	awaitWholeSweep() // other faults need not wait for a list that hangs already
	defer w.reserve(append(slices.Clone(consumers), natsServer))()
	awaitWholeSweep()
	defer awaitWholeSweep()
	lose := func(_ provider, id string) error { return w.E2B.LoseHost(id) }
	return mishap{name: "lost", from: standin.StateRunning, execs: 1, act: lose}.strike(busy, w, c, f)
}

func when[T any](on bool, value T) (zero T) {
	if on {
		return value
	}
	return zero
}

const homeRemoved = "home removed"

var (
	spoiled  = mishap{name: "spoiled", from: standin.StatePaused, act: provider.MakeUnrestorable}
	homeless = mishap{name: "homeless", from: standin.StatePaused, act: func(p provider, id string) error { return os.RemoveAll(p.Home(id)) }}
)

// ifEmpty spares a sandbox that has a process, whose end no judge would expect.
func ifEmpty(act func(provider, string) error) func(provider, string) error {
	return func(p provider, id string) error {
		if len(p.Processes(id)) > 0 {
			return os.ErrExist
		}
		return act(p, id)
	}
}

func unplug(_ context.Context, w *world, c *cloud, f fault) string {
	c.Unplug()
	time.Sleep(f.lasts)
	if err := c.Plug(); err != nil {
		w.t.Error(err)
	}
	return "for " + f.lasts.String()
}

func onMIOSA(calls []standin.Call, set func(*miosa.Switches, bool)) func(context.Context, *world, *cloud, fault) string {
	return throw(calls, func(w *world, on bool) { w.MIOSA.Set(func(s *miosa.Switches) { set(s, on) }) })
}

func onE2B(calls []standin.Call, set func(*e2b.Switches, bool)) func(context.Context, *world, *cloud, fault) string {
	return throw(calls, func(w *world, on bool) { w.E2B.Set(func(s *e2b.Switches) { set(s, on) }) })
}

// throw keeps a switch on for the fault's length, and beyond that until one of the calls has met it.
func throw(calls []standin.Call, set func(*world, bool)) func(context.Context, *world, *cloud, fault) string {
	return func(busy context.Context, w *world, c *cloud, f fault) string {
		set(w, true)
		defer set(w, false)
		before := c.Count(calls...)
		time.Sleep(f.lasts)
		if !until(busy, func() bool { return c.Count(calls...) > before }) {
			return ""
		}
		return fmt.Sprint(c.Count(calls...)-before, " requests")
	}
}
