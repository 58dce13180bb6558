package state_test

import (
	"slices"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/sandmeter/sandmeter/internal/consumer/state"
	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/meter"
	"github.com/sandmeter/sandmeter/internal/providers"
)

// skewed is one sandbox at a provider like E2B, whose clock is ahead by skew. The world's clock is the true one.
type skewed struct {
	*world
	ref  state.Ref
	skew time.Duration
	// dated says whether its replies have a Date header on that clock, and latency is how long each way takes.
	dated   bool
	latency time.Duration

	shown   providers.Sandbox
	began   state.Time
	ran     time.Duration
	runs    int
	history []providers.Run
	// snapshot is how the sandbox was shown after its last good pause.
	snapshot providers.Sandbox
}

// newSkewed makes the sandbox, which takes boot to start, and gives it to the session "s".
func newSkewed(t fataler, skew time.Duration, dated bool, latency, boot time.Duration) *skewed {
	p := &skewed{world: newWorld(t), skew: skew, dated: dated, latency: latency}
	s, _ := p.Open(state.Opening{SessionID: "s"})
	p.Want("", events.E2B, "token")
	p.pass(latency + boot)
	p.start()
	p.pass(latency)
	p.ref = p.CompleteCreate("token", p.answer(0, true)).Ref
	p.Bind(s, state.Binding{Ref: p.ref}, p.Now)
	return p
}

func (p *skewed) theirNow() time.Time { return p.Now.Add(p.skew).UTC() }

func (p *skewed) running() bool { return p.shown.State == providers.Running }

func (p *skewed) start() {
	p.shown = providers.Sandbox{ID: "box", State: providers.Running, VCPUs: 2, RunStarted: p.theirNow(), Deadline: p.theirNow().Add(ttl)}
	p.began = p.Now
	p.runs++
}

func (p *skewed) pause() {
	p.ran += p.Now.Sub(p.began)
	p.shown.State, p.shown.RunEnded, p.shown.Deadline = providers.Paused, p.theirNow(), time.Time{}
	p.snapshot, p.history = p.shown, append(p.history, providers.Run{From: p.shown.RunStarted, To: p.theirNow()})
}

func (p *skewed) loseHost() {
	p.ran += p.Now.Sub(p.began)
	p.shown = p.snapshot
}

func (p *skewed) answer(asked state.Time, caused bool) state.Observation {
	o := state.Observation{Sandbox: p.shown, Asked: asked, At: p.Now, Caused: caused, TTL: ttl}
	if box := p.Sandbox(p.ref); box != nil {
		o.Generation = box.Generation
	}
	if p.dated {
		date := meter.At(p.theirNow().Add(-p.latency).Truncate(time.Second))
		o.Clock = &state.ClockBounds{Low: date - p.Now, High: date.Add(time.Second+2*p.latency) - p.Now}
	}
	return o
}

// call sends a request that does change at the provider, or only looks if that is nil.
func (p *skewed) call(change func()) {
	asked := p.Now
	if p.pass(p.latency); change != nil {
		change()
	}
	p.pass(p.latency)
	o := p.answer(asked, change != nil)
	if change == nil {
		o.Runs = p.history
	}
	if !p.Observe(p.Sandbox(p.ref), o) {
		p.t.Fatalf("the answer %+v was not taken", o)
	}
}

// failPause is a pause that ends the run and leaves no snapshot of it.
func (p *skewed) failPause() {
	box := p.Sandbox(p.ref)
	p.Take(box, state.Pause)
	started := p.shown.RunStarted
	p.loseHost()
	p.shown.RunStarted = started
	p.Finish(box, state.Pause, false)
}

func millis(t *rapid.T, name string, least, most int) time.Duration {
	return time.Duration(rapid.IntRange(least, most).Draw(t, name)) * time.Millisecond
}

func TestChargesHoldWhateverTheProvidersClockSays(t *testing.T) {
	skews := []time.Duration{0, 2 * time.Second, 30 * time.Second, 90 * time.Second, 10 * time.Minute}
	rapid.Check(t, func(t *rapid.T) {
		skew := rapid.SampledFrom(skews).Draw(t, "skew")*time.Duration(rapid.SampledFrom([]int{-1, 1}).Draw(t, "sign")) + millis(t, "jitter", 0, 999)
		p := newSkewed(t, skew, true, millis(t, "latency", 1, 200), millis(t, "boot", 0, 5000))
		for range rapid.IntRange(1, 12).Draw(t, "steps") {
			p.pass(millis(t, "wait", 3000, 40_000))
			p.settle()
			toggle := p.start
			if p.running() {
				toggle = p.pause
			}
			canRollBack := p.running() && p.snapshot.ID != ""
			switch step := rapid.SampledFrom([]string{"ours", "unseen", "look", "failed pause", "lost host"}).Draw(t, "step"); {
			case step == "ours":
				p.call(nil)
				p.call(toggle)
			case step == "unseen":
				toggle()
			case step == "failed pause" && canRollBack:
				p.call(nil)
				p.failPause()
			case step == "lost host" && canRollBack:
				p.call(nil)
				p.loseHost()
				p.call(nil)
			default:
				p.call(nil)
			}
			if cost := p.Cost(p.Session("s", p.Now)).TotalMicros; cost <= 0 {
				t.Fatalf("the session costs %d after work", cost)
			}
		}
		if p.pass(time.Second); p.running() {
			p.pause()
		}
		p.call(nil)
		if got, _ := p.charged(p.ref); (got - p.ran).Abs() > time.Duration(p.runs)*time.Second {
			t.Fatalf("charged %s for %d runs of %s", got, p.runs, p.ran)
		}
	})
}

func TestSandboxThatWasNeverSeenRunningIsNotChargedForItsBoot(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		p := &skewed{world: newWorld(t), skew: millis(t, "skew", -600_000, 600_000), dated: rapid.Bool().Draw(t, "dated at first")}
		p.Want("", events.E2B, "token")
		p.pass(millis(t, "boot", 0, 60_000))
		p.start()
		bare := p.answer(0, true)
		bare.Sandbox = providers.Sandbox{ID: "box", State: providers.Running}
		p.ref, p.dated = p.CompleteCreate("token", bare).Ref, true
		p.pass(millis(t, "run", 1, 30_000))
		p.settle()
		p.pause()
		history := func() { p.ApplyHistory(p.Sandbox(p.ref), p.history, p.answer(0, false).Clock) }
		switch rapid.SampledFrom([]string{"destroyed", "seen paused", "history first", "resumed"}).Draw(t, "what follows") {
		case "destroyed":
			p.cause(p.ref, providers.Gone)
			p.pass(millis(t, "wait", 0, 30_000))
			history()
		case "seen paused":
			p.pass(millis(t, "wait", 0, 30_000))
			p.history = nil
			p.call(nil)
		case "history first":
			p.pass(millis(t, "wait", 0, 30_000))
			history()
			p.call(nil)
		case "resumed":
			p.cause(p.ref, providers.Paused)
			p.pass(millis(t, "wait", 3000, 30_000))
			p.call(p.start)
			p.pass(millis(t, "second run", 3000, 30_000))
			p.call(p.pause)
			history()
		}
		history()
		if got, _ := p.charged(p.ref); (got - p.ran).Abs() > time.Duration(p.runs)*time.Second {
			t.Fatalf("charged %s for %d runs of %s", got, p.runs, p.ran)
		}
	})
}

func TestOurOwnCallsPlaceAClockThatNoHeaderTells(t *testing.T) {
	for _, skew := range []time.Duration{-90 * time.Second, 90 * time.Second} {
		p := newSkewed(t, skew, false, 0, 0)
		p.pass(13 * time.Second)
		p.pause()
		p.pass(time.Minute)
		p.call(nil)
		p.wantRan(p.ref, 13*time.Second)
	}
}

func TestClockThatIsSetDuringARunChangesNoCharge(t *testing.T) {
	for _, step := range []time.Duration{-10 * time.Minute, -30 * time.Second, 30 * time.Second, 10 * time.Minute} {
		p := newSkewed(t, 0, true, 0, 0)
		p.pass(13 * time.Second)
		p.skew = step
		p.pause()
		p.history = nil
		p.pass(time.Minute)
		p.call(nil)
		if got, _ := p.charged(p.ref); (got-13*time.Second).Abs() > time.Second || p.RolledBackSince(p.Session("s", p.Now).Binding) {
			t.Errorf("after a step of %s, charged %s for 13s: %+v", step, got, p.Sandbox(p.ref).Run)
		}
	}
}

func TestLostRunIsChargedAndItsRollbackTold(t *testing.T) {
	for name, lose := range map[string]func(*skewed){"lost host": (*skewed).loseHost, "failed pause": (*skewed).failPause} {
		t.Run(name, func(t *testing.T) {
			p := newSkewed(t, 0, true, 0, 0)
			p.pass(3 * time.Second)
			p.call(p.pause)
			pausedAt := p.Now
			p.pass(time.Minute)
			p.call(p.start)
			sent := p.Session("s", p.Now).Binding
			p.pass(14 * time.Second)
			lose(p)
			p.call(nil)
			p.pass(time.Hour)
			p.wantRan(p.ref, 17*time.Second)
			if !p.RolledBackSince(sent) || p.due(state.Check, p.ref) {
				t.Fatalf("before the resume, the record has %+v", p.Sandbox(p.ref))
			}

			p.call(p.start)
			p.open("next", events.E2B)
			p.open("later", events.E2B)
			for _, s := range p.Sessions {
				told := s.Binding.Describe().RolledBackTo.Equal(pausedAt.UTC())
				if told != slices.Contains([]string{"s", "next"}, s.ID) || p.RolledBackSince(s.Binding) {
					t.Errorf("session %s has %+v", s.ID, s.Binding)
				}
			}
			if !p.RolledBackSince(sent) {
				t.Error("a command of the lost run is believed again")
			}
		})
	}
}

func TestFalseWordOfAnEarlierSnapshotRollsNothingBack(t *testing.T) {
	p := newSkewed(t, 0, true, 0, 0)
	p.pass(3 * time.Second)
	p.call(p.pause)
	p.pass(time.Minute)
	p.call(p.start)
	p.pass(5 * time.Second)
	truth := p.shown
	p.shown = p.snapshot
	p.call(nil)
	p.pass(5 * time.Second)
	p.shown = truth
	p.call(nil)
	p.call(p.pause)
	if p.wantRan(p.ref, 13*time.Second); p.RolledBackSince(p.Session("s", p.Now).Binding) {
		t.Error("a sandbox that never stopped is taken to have rolled back")
	}
}
