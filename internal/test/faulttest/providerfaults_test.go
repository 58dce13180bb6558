//go:build slow

package faulttest

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net/http"
	"slices"
	"sync"
	"time"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/stack/standin"
)

// provider is what both stand-ins offer.
type provider interface {
	Sandboxes() []standin.Sandbox
	Processes(id string) []standin.Process
	Requests() []standin.Request
	Home(id string) string
	Pause(id string) error
	Wake(id string) error
	Kill(id string) error
	SetFault(func(standin.Request) standin.Fault)
	OpenStreams() int
	CutStreams()
	SilenceStreams()
	MakeUnrestorable(id string) error
	Count(...standin.Call) int
	Unplug()
	Plug() error
}

// cloud is a provider, and the spells that it is under.
type cloud struct {
	provider
	name   string
	mu     sync.Mutex
	spells []*spell
	// spared are calls that no spell affects for now.
	spared []standin.Call
}

// spell is a time in which a provider mistreats requests.
type spell struct {
	fault standin.Fault
	// sandbox, if set, is the only one affected.
	sandbox string
	// calls are those affected; nil is all. Of them every nth is hit, up to most if that is set.
	calls      []standin.Call
	nth, most  int
	seen, hits int
}

func newCloud(name string, p provider) *cloud {
	c := &cloud{provider: p, name: name}
	p.SetFault(c.mistreat)
	return c
}

func (c *cloud) put(s *spell) (lift func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.spells = append(c.spells, s)
	return func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.spells = slices.DeleteFunc(c.spells, func(other *spell) bool { return other == s })
	}
}

func (c *cloud) spare(calls ...standin.Call) (end func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.spared = calls
	return func() { c.spare() }
}

func (c *cloud) mistreat(r standin.Request) standin.Fault {
	c.mu.Lock()
	defer c.mu.Unlock()
	if slices.Contains(c.spared, r.Call) {
		return standin.Fault{}
	}
	for _, s := range c.spells {
		if s.calls != nil && !slices.Contains(s.calls, r.Call) || s.most > 0 && s.hits == s.most {
			continue
		}
		if s.sandbox != "" && s.sandbox != r.Sandbox {
			continue
		}
		if s.seen++; (s.seen-1)%s.nth == 0 {
			s.hits++
			return s.fault
		}
	}
	return standin.Fault{}
}

func (w *world) cloud(name string) *cloud {
	return w.clouds[slices.IndexFunc(w.clouds, func(c *cloud) bool { return c.name == name })]
}

// providerFaults is one round of what goes wrong at each provider.
func providerFaults(rng *rand.Rand) (faults []fault) {
	creates, execs := []standin.Call{standin.CallCreate}, []standin.Call{standin.CallExec}
	for _, name := range []string{events.MIOSA, events.E2B} {
		add := func(kind string, strike func(context.Context, *world, *cloud, fault) string) *fault {
			faults = append(faults, fault{kind: kind, lasts: between(rng, 500*time.Millisecond, 2*time.Second), strike: at(name, strike)})
			return &faults[len(faults)-1]
		}
		late := between(rng, time.Second, acquireTimeout+2*time.Second)
		add("provider down", cast(spell{nth: 1, fault: weighted(rng, []standin.Fault{
			{Status: http.StatusServiceUnavailable}, {Status: http.StatusTooManyRequests, RetryAfter: time.Second}, {Drop: true},
		}, 2, 1, 1)}))
		add("requests hang", cast(spell{nth: 4, most: 6, fault: standin.Fault{Hang: true}})).lingers = true
		add("replies lost", cast(spell{nth: 2, fault: standin.Fault{LoseReply: true, Status: rng.IntN(2) * http.StatusBadGateway}}))
		add("create's reply lost", cast(spell{calls: creates, nth: 1, most: 1, fault: standin.Fault{LoseReply: true}}))
		add("create lands late", cast(spell{calls: creates, nth: 1, most: 2, fault: standin.Fault{Late: late, Status: rng.IntN(2) * http.StatusGatewayTimeout}}))
		add("exec lands late", cast(spell{calls: execs, nth: 2, most: 4, fault: standin.Fault{Late: between(rng, 0, time.Second), Status: http.StatusGatewayTimeout}}))
		add("streams cut", onStreams(provider.CutStreams))
		add("streams silenced", onStreams(provider.SilenceStreams)).lingers = true
		add("sandbox paused", paused.strike)
		add("sandbox woken", woken.strike)
	}
	name := weighted(rng, []string{events.MIOSA, events.E2B}, 1, 1)
	return append(faults, fault{kind: "sandbox killed", strike: at(name, killed.strike)})
}

// at aims a fault at one provider. strike says what it hit, or gives "".
func at(name string, strike func(context.Context, *world, *cloud, fault) string) func(context.Context, *world, fault) {
	return func(busy context.Context, w *world, f fault) {
		began := time.Now()
		if hit := strike(busy, w, w.cloud(name), f); hit != "" {
			w.history.note(f, began, name+": "+hit)
		}
	}
}

// cast keeps a spell on for the fault's length, and beyond that until it has hit.
func cast(s spell) func(context.Context, *world, *cloud, fault) string {
	return func(busy context.Context, _ *world, c *cloud, f fault) string {
		lift := c.put(&s)
		time.Sleep(f.lasts)
		until(busy, func() bool {
			c.mu.Lock()
			defer c.mu.Unlock()
			return s.hits > 0
		})
		lift()
		if s.hits == 0 {
			return ""
		}
		time.Sleep(s.fault.Late) // it is not over until all has landed
		return fmt.Sprintf("%d requests, status %d, %s late", s.hits, s.fault.Status, s.fault.Late)
	}
}

func onStreams(act func(provider)) func(context.Context, *world, *cloud, fault) string {
	return func(busy context.Context, _ *world, c *cloud, _ fault) string {
		open := 0
		if !until(busy, func() bool { open = c.OpenStreams(); return open > 0 }) {
			return ""
		}
		act(c.provider)
		return fmt.Sprint(open, " streams")
	}
}

// mishap is what a provider does to a sandbox by itself.
type mishap struct {
	name string
	// from and execs are the sandbox's state, and how many execs are under way in it. A kill
	// leaves the outcome of each unknowable, so their number is not left to chance.
	from  standin.State
	execs int
	act   func(provider, string) error
}

var (
	paused = mishap{"paused", standin.StateRunning, 1, provider.Pause}
	woken  = mishap{"woken", standin.StatePaused, 0, provider.Wake}
	killed = mishap{"killed", standin.StateRunning, 1, provider.Kill}
)

func (m mishap) strike(busy context.Context, w *world, c *cloud, f fault) (id string) {
	until(busy, func() bool { id = w.befall(c, m, f.pick); return id != "" })
	return id
}

// befall gives the sandbox that it struck, or "" if none suited.
func (w *world) befall(c *cloud, m mishap, pick int) string {
	busy := w.busyHomes()
	suited := slices.DeleteFunc(c.Sandboxes(), func(box standin.Sandbox) bool {
		return box.State != m.from || busy[c.Home(box.ID)] != m.execs
	})
	if len(suited) == 0 {
		return ""
	}
	id := suited[pick%len(suited)].ID
	if m.act(c.provider, id) != nil {
		return "" // a consumer changed its state first
	}
	return id
}
