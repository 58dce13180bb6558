package state_test

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/sandmeter/sandmeter/internal/consumer/state"
	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/providers"
)

// microsPerHour are the published prices of the sizes in the test's policy.
var microsPerHour = map[string]int64{events.MIOSA: 89_262, events.E2B: 108_900}

func TestEntriesSumToRunningTimeAtTheRate(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		w := newWorld(t)
		// The model: which sandboxes truly run, and for how long each has.
		running, ran := map[state.Ref]bool{}, map[state.Ref]time.Duration{}
		session := rapid.SampledFrom([]string{"a", "b", "c", "d", "e", "f"})
		pick := func(t *rapid.T) *state.Sandbox {
			live := slices.DeleteFunc(slices.Clone(w.Sandboxes), func(b *state.Sandbox) bool { return b.State == providers.Gone })
			if len(live) == 0 {
				t.Skip()
			}
			return live[rapid.IntRange(0, len(live)-1).Draw(t, "sandbox")]
		}
		t.Repeat(map[string]func(*rapid.T){
			"wait": func(t *rapid.T) {
				d := millis(t, "ms", 0, 200_000)
				w.pass(d)
				for ref, on := range running {
					if on {
						ran[ref] += d
					}
				}
			},
			"acquire or move": func(t *rapid.T) {
				var budget *events.Micros
				if rapid.Bool().Draw(t, "budgeted") {
					budget = new(events.Micros(rapid.IntRange(1, 20_000).Draw(t, "budget")))
				}
				provider := rapid.SampledFrom([]string{events.MIOSA, events.E2B}).Draw(t, "provider")
				o := state.Opening{SessionID: session.Draw(t, "session"), Budget: budget, Workspace: rapid.SampledFrom([]string{"", "", "task"}).Draw(t, "workspace")}
				if ref, err := w.acquireAs(o, provider); err == nil {
					running[ref] = true
				}
			},
			"start or end commands": func(t *rapid.T) {
				if s := w.Session(session.Draw(t, "session"), w.Now); s != nil && s.Open() {
					w.SetUses(s, "consumer", rapid.SampledFrom([][]state.Ref{nil, {s.Binding.Ref}}).Draw(t, "uses"))
				}
			},
			"set a limit": func(t *rapid.T) {
				w.SetLimit(new(events.Micros(rapid.IntRange(0, 200_000).Draw(t, "limit"))), w.Now)
			},
			"release or lapse": func(t *rapid.T) {
				if s := w.Session(session.Draw(t, "session"), w.Now); s != nil {
					w.Close(s, rapid.SampledFrom([]state.Ending{state.Released, state.Lapsed, state.Lapsed}).Draw(t, "why"), w.Now)
				}
			},
			"pause or wake": func(t *rapid.T) {
				box := pick(t)
				if running[box.Ref] = !running[box.Ref]; running[box.Ref] {
					w.cause(box.Ref, providers.Running)
				} else {
					w.cause(box.Ref, providers.Paused)
				}
			},
			"terminate": func(t *rapid.T) {
				box := pick(t)
				w.Terminate(fmt.Sprint("t", box.ID), state.Scope{Sandbox: box.Ref})
				w.cause(box.Ref, providers.Gone)
				running[box.Ref] = false
			},
			"tick":  func(*rapid.T) { w.tick() },
			"flush": func(*rapid.T) { w.flush() },
			"": func(t *rapid.T) {
				for _, s := range w.Sessions {
					for _, box := range w.Sandboxes {
						needed := box.Ref == s.Binding.Ref || slices.ContainsFunc(s.Uses, func(u state.Use) bool { return u.Ref == box.Ref })
						mayWork := s.Open() && !s.Exhausted && !s.OverLimit
						if box.Meter.Held(s.Holder) && (!needed || !mayWork || box.Workspace != s.Workspace) {
							t.Fatalf("session %+v holds %s", s, box.Ref)
						}
					}
				}
			},
		})

		promised, month := map[string]events.Micros{}, w.UserCost().TotalMicros
		for _, s := range w.Sessions {
			promised[s.ID] = w.Cost(s).TotalMicros
		}
		for ref := range running {
			const msPerHour = 3_600_000
			got, amount := w.charged(ref)
			if want := (ran[ref].Milliseconds()*microsPerHour[ref.Provider] + msPerHour/2) / msPerHour; got != ran[ref] || int64(amount) != want {
				t.Fatalf("%s was charged %d for %s, want %d for %s", ref, amount, got, want, ran[ref])
			}
		}
		for _, r := range w.stream {
			for _, e := range r.Entries {
				if month -= e.AmountMicros; e.SessionID != "" {
					promised[e.SessionID] -= e.AmountMicros
				}
			}
		}
		if month != 0 {
			t.Fatalf("the user was told a total %d above their entries", month)
		}
		for id, off := range promised {
			if off != 0 {
				t.Fatalf("session %s was told a cost %d above its entries", id, off)
			}
		}
	})
}
