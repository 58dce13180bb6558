package state_test

import (
	"encoding/json"
	"flag"
	"fmt"
	"os"
	"testing"
	"time"

	"github.com/sandmeter/sandmeter/internal/consumer/state"
	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/meter"
	"github.com/sandmeter/sandmeter/internal/meter/metertest"
	"github.com/sandmeter/sandmeter/internal/providers"
)

func TestMain(m *testing.M) {
	if err := flag.Set("rapid.seed", "1"); err != nil {
		panic(err)
	}
	os.Exit(m.Run())
}

const ttl = 48 * time.Hour

// fataler is what testing.T and rapid.T share.
type fataler interface {
	Helper()
	Fatalf(string, ...any)
}

// world is one user's record, a clock, and the stream that the record's readings went to.
type world struct {
	state.Change
	t      fataler
	stream []events.Reading
	made   int
}

func newWorld(t fataler) *world {
	return &world{t: t, Change: state.Change{
		Record: &state.Record{UserID: "u"},
		Now:    meter.At(time.Date(2026, 12, 1, 23, 50, 0, 0, time.UTC)),
		Policy: &state.Policy{
			Rates: metertest.Rates(),
			Traits: map[string]providers.Traits{
				events.MIOSA: {VCPUs: 2, MemoryMB: 4096, ReportsUsage: true},
				events.E2B:   {VCPUs: 2, MemoryMB: 512, KeepsHistory: true},
			},
			MeterInterval: time.Minute, IdlePauseAfter: 2 * time.Minute, SessionLease: 7 * time.Hour, AcquireTimeout: time.Minute, AckWait: 15 * time.Second,
		},
	}}
}

func (w *world) pass(d time.Duration) { w.Now = w.Now.Add(d) }

func (w *world) tick() { w.Tick(0, func(string) state.Time { return 0 }) }

// flush sends the outbox, and takes the record through its stored form.
func (w *world) flush() {
	for len(w.Outbox) > 0 {
		u := w.Outbox[0]
		w.stream = append(w.stream, u.Event("u", nil).Data)
		w.Sent(u.Sandbox, u.Reading.Seq, uint64(len(w.stream)))
	}
	raw, err := json.Marshal(w.Record)
	w.Record = &state.Record{}
	if err != nil || json.Unmarshal(raw, w.Record) != nil {
		w.t.Fatalf("the record does not survive storing: %v", err)
	}
}

// settle ticks and flushes until nothing is owed.
func (w *world) settle() {
	for _, box := range w.Sandboxes {
		box.ReadingAt = w.Now
	}
	for w.tick(); len(w.Outbox) > 0; w.tick() {
		w.flush()
	}
}

// see applies a provider's answer.
func (w *world) see(ref state.Ref, seen providers.Sandbox, caused bool) {
	w.t.Helper()
	box := w.Sandbox(ref)
	if !w.Observe(box, state.Observation{Sandbox: seen, Generation: box.Generation, At: w.Now, Caused: caused, TTL: ttl}) {
		w.t.Fatalf("the observation %+v was not taken", seen)
	}
}

// cause pauses, resumes or destroys a sandbox now.
func (w *world) cause(ref state.Ref, state providers.State) {
	w.see(ref, providers.Sandbox{State: state}, true)
}

// acquire opens a session on the current sandbox at a provider, making or resuming it.
func (w *world) acquire(id, provider string, budget *events.Micros) (state.Ref, error) {
	w.t.Helper()
	return w.acquireAs(state.Opening{SessionID: id, Budget: budget}, provider)
}

func (w *world) acquireAs(o state.Opening, provider string) (state.Ref, error) {
	w.t.Helper()
	o.Stored = w.Now
	s, err := w.Open(o)
	if err == nil {
		err = w.Refusal(s)
	}
	if err != nil {
		return state.Ref{}, err
	}
	w.made++
	box, intent := w.Want(s.Workspace, provider, fmt.Sprint("token", w.made))
	if intent != nil {
		seen := providers.Sandbox{ID: fmt.Sprint("box", w.made), State: providers.Running, FirstStarted: w.Now.UTC(), VCPUs: 2}
		if provider == events.E2B {
			seen.RunStarted = w.Now.UTC()
		}
		box = w.CompleteCreate(intent.Token, state.Observation{Sandbox: seen, At: w.Now, Caused: true, TTL: ttl})
	} else if !box.Awake() {
		w.cause(box.Ref, providers.Running)
	}
	if !w.Bind(s, state.Binding{Ref: box.Ref}, w.Now) {
		w.t.Fatalf("could not bind %s to %s", s.ID, box.Ref)
	}
	return box.Ref, nil
}

func (w *world) open(id, provider string) state.Ref {
	w.t.Helper()
	ref, err := w.acquire(id, provider, nil)
	if err != nil {
		w.t.Fatalf("acquire %s: %v", id, err)
	}
	return ref
}

func (w *world) release(id string) { w.Close(w.Session(id, w.Now), state.Released, w.Now) }

func (w *world) report(ref state.Ref, runtime time.Duration, cost events.Micros) {
	w.Report(w.Sandbox(ref), providers.Usage{Runtime: &runtime, Cost: &cost}, meter.Span{From: w.Now, To: w.Now})
}

// charged sums the stream's entries for a sandbox, and checks each reading's number and totals on the way.
func (w *world) charged(ref state.Ref) (ran time.Duration, amount events.Micros) {
	w.t.Helper()
	w.settle()
	var seq, ms int64
	for _, r := range w.stream {
		if r.SandboxID != ref.ID {
			continue
		}
		for _, e := range r.Entries {
			ms, amount = ms+e.RunningMS, amount+e.AmountMicros
		}
		if seq++; r.Seq != seq || r.TotalRunningMS != ms || r.TotalMicros != amount {
			w.t.Fatalf("reading %d is %+v, but the entries so far sum to %d ms and %d", seq, r, ms, amount)
		}
	}
	return time.Duration(ms) * time.Millisecond, amount
}

func (w *world) wantRan(ref state.Ref, want time.Duration) {
	w.t.Helper()
	if got, _ := w.charged(ref); got != want {
		w.t.Fatalf("charged for %s, want %s", got, want)
	}
}

func (w *world) due(kind state.TaskKind, ref state.Ref) bool {
	at, ok := w.Plan(0).Tasks[state.Task{TaskKind: kind, Ref: ref}]
	return ok && at <= w.Now
}
