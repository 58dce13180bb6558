package sandboxes_test

import (
	"context"
	"slices"
	"testing"
	"time"

	"github.com/sandmeter/sandmeter/internal/consumer/sandboxes"
	"github.com/sandmeter/sandmeter/internal/consumer/state"
	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/providers"
	"github.com/sandmeter/sandmeter/internal/test/testenv"
	"github.com/sandmeter/sandmeter/internal/test/testenv/inprocess"
)

// world is ada's one sandbox, which the session "s" holds.
type world struct {
	*inprocess.Core
	t   *testing.T
	ref state.Ref
}

func setup(t *testing.T) world {
	t.Parallel()
	c := inprocess.New(t, "")
	return world{Core: c, t: t, ref: inprocess.Ref(c.Open("ada", "s", events.E2B))}
}

func (w world) workAfter(d time.Duration) {
	w.Pass(d)
	w.Work("ada")
}

func (w world) box() *state.Sandbox { return w.Record("ada").Sandbox(w.ref) }

func (w world) want(want providers.State) {
	w.t.Helper()
	if truth, recorded := w.E2B.State(w.ref.ID), w.box().State; truth != want || recorded != want {
		w.t.Fatalf("the sandbox is %s and recorded as %s, want %s", truth, recorded, want)
	}
}

// onCall has do answer the calls of one name.
func (w world) onCall(name string, do func(context.Context) error) {
	w.E2B.Before(func(ctx context.Context, call inprocess.Call) error {
		if call.Name != name {
			return nil
		}
		return do(ctx)
	})
}

func TestIdleSandboxIsPausedAndChargedUntilThen(t *testing.T) {
	w := setup(t)
	w.workAfter(time.Minute)
	w.Release("ada", "s")
	w.workAfter(w.Policy.IdlePauseAfter - time.Millisecond)
	w.want(providers.Running)
	w.workAfter(time.Millisecond)
	w.want(providers.Paused)
	w.workAfter(time.Hour)
	// Three minutes at $0.1089 an hour.
	if got := w.box().Meter.Total(); got != 5445 {
		t.Fatalf("it costs %d micros, want 5445", got)
	}
}

func TestPauseThatWasSentIsWaitedForAtShutdown(t *testing.T) {
	w := setup(t)
	w.Release("ada", "s")
	w.Pass(w.Policy.IdlePauseAfter)
	running, shutDown := context.WithCancel(t.Context())
	w.onCall("pause", func(ctx context.Context) error {
		shutDown()
		if deadline, _ := ctx.Deadline(); time.Until(deadline) < sandboxes.PauseTimeout-10*time.Second {
			t.Errorf("the pause has %s", time.Until(deadline))
		}
		return ctx.Err()
	})
	task := state.Task{TaskKind: state.Pause, Ref: w.ref}
	w.Pools[events.E2B].Do(running, w.Claim("ada", task), task)
	w.want(providers.Paused)
}

func TestSlowPauseKeepsItsClaim(t *testing.T) {
	w := setup(t)
	w.Policy.AckWait = time.Second
	claim := w.Policy.ClaimFor(state.Pause)
	w.Release("ada", "s")
	w.onCall("pause", func(context.Context) error {
		w.Pass(claim - time.Second)
		testenv.Eventually(t, "the claim to be extended", func() bool { return w.box().Claimed(state.Pause, w.Now().Add(2*time.Second)) })
		return nil
	})
	w.workAfter(w.Policy.IdlePauseAfter)
	w.want(providers.Paused)
}

func TestFailedPauseIsTriedLessAndLessOften(t *testing.T) {
	w := setup(t)
	w.Release("ada", "s")
	var tries []state.Time
	w.onCall("pause", func(context.Context) error {
		tries = append(tries, w.Now())
		return inprocess.Refusal(providers.ErrBusy)
	})
	w.workAfter(w.Policy.IdlePauseAfter)
	for len(tries) < 9 {
		w.workAfter(w.box().Waits[state.Pause].Until.Sub(w.Now()))
		w.want(providers.Running)
	}
	var gaps []float64
	for i := range tries[1:] {
		gaps = append(gaps, tries[i+1].Sub(tries[i]).Seconds())
	}
	if want := []float64{0.5, 1, 2, 4, 8, 16, 30, 30}; !slices.Equal(gaps, want) {
		t.Fatalf("the tries are %v s apart, want %v", gaps, want)
	}
	w.E2B.Before(nil)
	w.workAfter(30 * time.Second)
	w.want(providers.Paused)
}

func TestSandboxPausedByItsProviderIsResumedOnlyForABackgroundCommand(t *testing.T) {
	w := setup(t)
	providerPauses := func() {
		w.E2B.SetState(w.ref.ID, providers.Paused)
		if _, err := w.Store.Records.ChangeSandbox(t.Context(), "ada", w.ref, state.Change.CheckNow); err != nil {
			t.Fatal(err)
		}
		w.workAfter(time.Second)
	}
	providerPauses()
	w.want(providers.Paused)

	w.Open("ada", "s", "")
	if err := w.Sessions.NoteBackground(t.Context(), "ada", "s"); err != nil {
		t.Fatal(err)
	}
	providerPauses()
	w.want(providers.Running)

	w.Release("ada", "s")
	w.workAfter(w.Policy.IdlePauseAfter)
	w.workAfter(time.Hour)
	w.want(providers.Paused)
}

func TestHeldSandboxIsRenewedBeforeItsDeadline(t *testing.T) {
	w := setup(t)
	for range 12 {
		w.workAfter(5 * time.Minute)
		if left := w.box().Run.To.Sub(w.Now()); left < 5*time.Minute {
			t.Fatalf("the provider would stop it in %s", left)
		}
		w.Open("ada", "s", "")
	}
	if got := w.E2B.Count("renew"); got != 6 {
		t.Fatalf("%d renewals in an hour, want 6", got)
	}
}

func TestCreateWhoseAnswerIsLostIsFoundAndDestroyed(t *testing.T) {
	w := setup(t)
	w.onCall("create", func(context.Context) error {
		return &providers.Error{Kind: providers.ErrUnavailable, Permanent: true}
	})
	if _, err := w.Acquire("bob", "s", events.E2B); err == nil {
		t.Fatal("the acquire succeeded")
	}
	w.Work("bob")
	mark := providers.Mark{Deployment: inprocess.Deployment, UserID: "bob", Token: w.Record("bob").Creates[0].Token}
	late := w.E2B.Seed(mark, providers.Running)
	w.Pass(time.Second)
	w.Work("bob")
	if box := w.Record("bob").Sandboxes[0]; w.E2B.State(late.ID) != providers.Gone || box.Meter.Total() == 0 {
		t.Fatalf("it is %s and costs %d; want it charged and destroyed", w.E2B.State(late.ID), box.Meter.Total())
	}
}
