package sessions_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/sandmeter/sandmeter/internal/consumer/state"
	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/guest"
	"github.com/sandmeter/sandmeter/internal/providers"
	"github.com/sandmeter/sandmeter/internal/test/testenv/inprocess"
)

const miosa, e2b = events.MIOSA, events.E2B

func setup(t *testing.T, fallbacks string) *inprocess.Core {
	t.Parallel()
	return inprocess.New(t, fallbacks)
}

// failing makes the named calls fail: those to one sandbox or, with id "", all. Each failure takes 2 s.
func failing(c *inprocess.Core, kind error, id string, names ...string) func(context.Context, inprocess.Call) error {
	return func(_ context.Context, call inprocess.Call) error {
		if !slices.Contains(names, call.Name) || (id != "" && call.ID != id) {
			return nil
		}
		c.Pass(2 * time.Second)
		return inprocess.Refusal(kind)
	}
}

func keep(a *events.Acquire) { a.KeepWorkspace = true }

func wantRefusal(t *testing.T, err error, code events.Code, retryable bool) {
	t.Helper()
	if got, _ := errors.AsType[*events.Error](err); got == nil || got.Code != code || got.Retryable != retryable {
		t.Fatalf("got %#v (%v), want %s with retryable %t", got, err, code, retryable)
	}
}

func equal[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Fatalf("%s is %v, want %v", what, got, want)
	}
}

// paused gives ada a sandbox that has been paused for being idle.
func paused(c *inprocess.Core, provider string) *events.Sandbox {
	box := c.Open("ada", "first", provider)
	c.Release("ada", "first")
	c.Pass(c.Policy.IdlePauseAfter)
	c.Work("ada")
	return box
}

func TestFallbacksCanGoBothWays(t *testing.T) {
	c := setup(t, "miosa:e2b,e2b:miosa")
	c.E2B.Before(failing(c, providers.ErrUnavailable, "", "create"))
	box := c.Open("ada", "s", e2b)
	equal(t, "the provider and fallback_from", box.Provider+" "+box.FallbackFrom, "miosa e2b")

	c.MIOSA.SetState(box.ID, providers.Gone)
	c.MIOSA.Before(failing(c, providers.ErrUnavailable, "", "create"))
	_, err := c.Acquire("ada", "s", "")
	wantRefusal(t, err, events.CodeProviderUnavailable, true)
	equal(t, "the creates at each provider", [2]int{c.MIOSA.Count("create"), c.E2B.Count("create")}, [2]int{2, 2})

	c.E2B.Before(nil)
	equal(t, "the provider once it is back", c.Open("ada", "s", "").Provider, e2b)
}

func TestWithoutFallbacksNobodyMoves(t *testing.T) {
	c := setup(t, "none")
	c.MIOSA.Before(failing(c, providers.ErrUnavailable, "", "create"))
	_, err := c.Acquire("ada", "s", miosa)
	wantRefusal(t, err, events.CodeProviderUnavailable, true)
	equal(t, "the creates at E2B", c.E2B.Count("create"), 0)
}

func TestCapOpensNoBreaker(t *testing.T) {
	c := setup(t, "")
	c.MIOSA.Before(failing(c, providers.ErrAtCap, "", "create"))
	for user := range 5 {
		equal(t, "fallback_from", c.Open(fmt.Sprint("u", user), "s", miosa).FallbackFrom, miosa)
	}
	c.MIOSA.Before(nil)
	equal(t, "the provider once there is room", c.Open("ada", "s", miosa).Provider, miosa)
}

func TestOpenBreakerTakesNobodyOffASandboxThatWorks(t *testing.T) {
	c := setup(t, "")
	asleep, running := paused(c, miosa), c.Open("bob", "first", miosa)
	c.MIOSA.Before(failing(c, providers.ErrUnavailable, "", "create"))
	for user := range 5 {
		c.Open(fmt.Sprint("u", user), "s", miosa)
	}
	equal(t, "the creates, three of them failed", c.MIOSA.Count("create"), 2+3)
	equal(t, "bob's sandbox", c.Open("bob", "s", miosa).Identity, running.Identity)
	equal(t, "ada's sandbox", c.Open("ada", "s", miosa).Identity, asleep.Identity)

	c.MIOSA.Before(nil)
	c.Pass(30 * time.Second)
	equal(t, "the provider after the breaker's pause", c.Open("eve", "s", miosa).Provider, miosa)
}

func TestOneUserCannotOpenTheBreaker(t *testing.T) {
	c := setup(t, "")
	c.MIOSA.Before(failing(c, providers.ErrUnavailable, "", "create"))
	for session := range 5 {
		c.Open("ada", fmt.Sprint("s", session), miosa)
	}
	c.MIOSA.Before(nil)
	equal(t, "another user's provider", c.Open("bob", "s", miosa).Provider, miosa)
}

func TestSandboxBeyondUseIsReplacedUnlessItIsKept(t *testing.T) {
	t.Parallel()
	for name, ruin := range map[string]func(*inprocess.Core, string){
		"destroyed":    func(c *inprocess.Core, id string) { c.E2B.SetState(id, providers.Gone) },
		"broken":       func(c *inprocess.Core, id string) { c.E2B.SetState(id, providers.Broken) },
		"unrestorable": func(c *inprocess.Core, id string) { c.E2B.Before(failing(c, providers.ErrUnrestorable, id, "resume")) },
		"unfit":        func(c *inprocess.Core, id string) { c.E2B.Before(failing(c, guest.ErrUnfit, id, "exec")) },
	} {
		t.Run(name, func(t *testing.T) {
			c := setup(t, "")
			old := paused(c, e2b)
			ruin(c, old.ID)
			for range 2 {
				_, err := c.Acquire("ada", "kept", "", keep)
				wantRefusal(t, err, events.CodeWorkspaceUnavailable, false)
			}
			equal(t, "left_behind", c.Open("ada", "s", e2b).LeftBehind, old.Identity)
			c.Work("ada")
			equal(t, "destroys", c.E2B.Count("destroy"), 0)
		})
	}
}

func TestUnfitImageIsNotRetryable(t *testing.T) {
	c := setup(t, "")
	old := c.Open("ada", "first", e2b)
	c.E2B.Before(failing(c, guest.ErrUnfit, "", "exec"))
	_, err := c.Acquire("ada", "s", e2b)
	wantRefusal(t, err, events.CodeProviderUnavailable, false)
	c.Work("ada")
	equal(t, "destroys, of the new sandbox", c.E2B.Count("destroy"), 1)
	c.E2B.Before(nil)
	equal(t, "the sandbox afterwards", c.Open("ada", "s", e2b).Identity, old.Identity)
}

func TestDeadAgentGetsOneRestart(t *testing.T) {
	t.Parallel()
	for _, mends := range []bool{true, false} {
		t.Run(fmt.Sprint("which mends it: ", mends), func(t *testing.T) {
			c := setup(t, "")
			home := c.Open("ada", "first", miosa)
			dead := failing(c, providers.ErrAgentDown, "", "exec")
			c.MIOSA.Before(func(ctx context.Context, call inprocess.Call) error {
				if mends && c.MIOSA.Count("restart") > 0 {
					return nil
				}
				return dead(ctx, call)
			})
			for _, session := range []string{"s1", "s2"} {
				equal(t, "being at home", c.Open("ada", session, miosa).Identity == home.Identity, mends)
			}
			equal(t, "restarts", c.MIOSA.Count("restart"), 1)
		})
	}
}

func TestRestartThatTheProviderDidNotTakeIsAskedForAgain(t *testing.T) {
	c := setup(t, "")
	home := c.Open("ada", "first", miosa)
	dead, refused := failing(c, providers.ErrAgentDown, "", "exec"), failing(c, providers.ErrUnavailable, "", "restart")
	c.MIOSA.Before(func(ctx context.Context, call inprocess.Call) error {
		if c.MIOSA.Count("restart") > 1 {
			return nil
		}
		return errors.Join(dead(ctx, call), refused(ctx, call))
	})
	equal(t, "the provider while the restart fails", c.Open("ada", "s1", miosa).Provider, e2b)
	equal(t, "the sandbox afterwards", c.Open("ada", "s2", miosa).Identity, home.Identity)
	equal(t, "restarts", c.MIOSA.Count("restart"), 2)
}

// acquireUntil tries once a minute, and gives the sandbox and the number of the try that got it.
func acquireUntil(t *testing.T, c *inprocess.Core, most int) (*events.Sandbox, int) {
	t.Helper()
	for try := 1; try <= most; try++ {
		box, err := c.Acquire("ada", "s", e2b)
		if err == nil {
			return box, try
		}
		wantRefusal(t, err, events.CodeProviderUnavailable, true)
		c.Pass(time.Minute)
	}
	return nil, 0
}

func TestSandboxThatNeverWorksIsReplacedInTheEnd(t *testing.T) {
	t.Parallel()
	for name, fault := range map[string]struct {
		calls string
		kind  error
		tries int
	}{
		"its resume is refused":  {"resume", providers.ErrInvalid, 4},
		"its resume fails":       {"resume", providers.ErrUnavailable, 4},
		"it cannot be looked up": {"get", providers.ErrUnavailable, 4},
		"it never ends starting": {"ready exec", context.DeadlineExceeded, 4},
		"it starts no process":   {"exec", providers.ErrInvalid, 2},
	} {
		t.Run(name, func(t *testing.T) {
			c := setup(t, "")
			old := paused(c, e2b)
			c.E2B.Before(failing(c, fault.kind, old.ID, strings.Fields(fault.calls)...))
			box, tries := acquireUntil(t, c, 5)
			equal(t, "the acquire that succeeded", tries, fault.tries)
			equal(t, "left_behind", box.LeftBehind, old.Identity)
			equal(t, "the old sandbox's role", c.Record("ada").Sandbox(inprocess.Ref(old)).Role, state.Retired)
		})
	}
}

func TestOutageCostsNobodyTheirSandbox(t *testing.T) {
	c := setup(t, "")
	home := c.Open("ada", "first", e2b)
	down := failing(c, providers.ErrNotRunning, "", "exec")
	c.E2B.Before(down)
	if box, _ := acquireUntil(t, c, 2); box != nil || c.E2B.Count("create") != 2 {
		t.Fatalf("got %v after %d creates; want one replacement tried, in vain", box, c.E2B.Count("create"))
	}

	// The outage ends while the next replacement is being made.
	var over atomic.Bool
	c.E2B.Before(func(ctx context.Context, call inprocess.Call) error {
		if over.CompareAndSwap(false, call.Name == "create"); over.Load() {
			return nil
		}
		return down(ctx, call)
	})
	equal(t, "the sandbox", c.Open("ada", "s", e2b).Identity, home.Identity)
	c.Work("ada")
	equal(t, "destroys, of the two replacements", c.E2B.Count("destroy"), 2)
	equal(t, "the state of the user's own", c.E2B.State(home.ID), providers.Running)
}

func TestSandboxWokenUnderACommandPausesOnTime(t *testing.T) {
	c := setup(t, "")
	c.Policy.IdlePauseAfter = time.Second
	box := c.Open("ada", "s", e2b)
	c.E2B.SetState(box.ID, providers.Paused)
	callCtx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	if _, err := c.Sessions.Recover(t.Context(), callCtx, "ada", "s", inprocess.Ref(box)); err != nil {
		t.Fatal(err)
	}
	equal(t, "its state", c.E2B.State(box.ID), providers.Running)
	c.Release("ada", "s")
	c.Pass(time.Second)
	c.Work("ada")
	equal(t, "its state after IDLE_PAUSE_AFTER", c.E2B.State(box.ID), providers.Paused)
}
