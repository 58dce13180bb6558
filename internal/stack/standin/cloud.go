package standin

import (
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sandmeter/sandmeter/internal/stack/standin/machine"
)

var errClosed = errors.New("the stand-in is closed")

// provider is where the two providers' lifecycles differ. Apart from common
// and blank, its methods are called with the cloud's lock held.
type provider interface {
	common() Switches
	// blank is a sandbox with a new ID and the default template and size.
	blank() *sandbox
	// entered follows every change of state.
	entered(sb *sandbox, from State)
	// expire acts on a deadline or an idle timeout.
	expire(sb *sandbox)
	// shelves are the lists in which a sandbox now belongs.
	shelves(sb *sandbox) []shelf
}

// sandbox is guarded by the cloud's lock. Its exported fields are the stored format.
type sandbox struct {
	Sandbox
	Env map[string]string `json:"env,omitempty"`
	// TTL is counted afresh from each start. Zero is for ever, as it is for Idle.
	TTL  time.Duration `json:"ttl"`
	Idle time.Duration `json:"idle,omitempty"`
	// Ephemeral is destroyed at its deadline instead of paused.
	Ephemeral bool `json:"ephemeral,omitempty"`
	AgentDown bool `json:"agent_down,omitempty"`
	// AgentCrashed says that a restart mends AgentDown.
	AgentCrashed bool          `json:"agent_crashed,omitempty"`
	Unrestorable bool          `json:"unrestorable,omitempty"`
	PriorCents   int64         `json:"prior_cents,omitempty"`
	PriorRuntime time.Duration `json:"prior_runtime,omitempty"`
	CreateKey    string        `json:"create_key,omitempty"`
	// These times are what the provider reports.
	FirstStarted time.Time `json:"first_started,omitzero"`
	RunStarted   time.Time `json:"run_started,omitzero"`
	RunEnded     time.Time `json:"run_ended,omitzero"`
	Destroyed    time.Time `json:"destroyed,omitzero"`
	KillReason   string    `json:"kill_reason,omitempty"`
	// Order is its place in lists.
	Order int64 `json:"order"`

	// Own points to what only this sandbox's provider knows. Its fields are stored beside these.
	Own any `json:"-"`

	machine *machine.Machine
	active  time.Time
	timer   *time.Timer
	moved   chan struct{} // closed at the next change of state
	streams map[*stream]struct{}
	shelved []shelf
}

// cloud is what the providers have in common: sandboxes that change state.
type cloud struct {
	*server
	provider provider
	options  Options
	dir      string
	key      string
	url      string
	hook     atomic.Pointer[func(Request) Fault]
	log      requestLog
	closing  sync.Once
	closeErr error

	mu        sync.Mutex
	all       []*sandbox
	byID      map[string]*sandbox
	byKey     map[string]*sandbox
	index     map[shelf][]*sandbox
	inState   map[State]int
	order     int64
	changes   int
	closed    bool
	unsettled []*machine.Machine
}

func newCloud(name, keyPrefix string, p provider, options Options) (*cloud, error) {
	if options.Persist && options.Dir == "" {
		return nil, errors.New("a stand-in needs Options.Dir to persist in")
	}
	if options.Exec == nil {
		if err := machine.Supported(); err != nil {
			return nil, err
		}
	}
	dir, err := filepath.Abs(filepath.Join(options.Dir, name))
	if options.Dir == "" {
		dir, err = os.MkdirTemp("", "sandmeter-"+name+"-")
	}
	if err == nil {
		err = os.MkdirAll(dir, 0o700)
	}
	if err != nil {
		return nil, fmt.Errorf("make the %s stand-in's folder: %w", name, err)
	}
	return &cloud{
		server: newServer(), provider: p, options: options, dir: dir, key: keyPrefix + randomHex(20),
		log:  requestLog{counts: map[Call]int{}},
		byID: map[string]*sandbox{}, byKey: map[string]*sandbox{},
		index: map[shelf][]*sandbox{}, inState: map[State]int{},
	}, nil
}

// listen serves h with the provider's clock in the Date header.
func (c *cloud) listen(h http.Handler) (string, error) {
	return c.server.listen(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if skew := c.provider.common().ClockSkew; skew != 0 {
			w = &skewedWriter{ResponseWriter: w, skew: skew}
		}
		h.ServeHTTP(w, r)
	}))
}

// stamp is a true time as the provider writes it, or null.
func (c *cloud) stamp(t time.Time) any { return stamp(c.skewed(t)) }

func (c *cloud) skewed(t time.Time) time.Time {
	if t.IsZero() {
		return t
	}
	return t.Add(c.provider.common().ClockSkew)
}

// Key is the generated API key.
func (c *cloud) Key() string { return c.key }

// Close pauses what is running, ends every process and connection, and waits
// for them. Sandboxes and Requests still answer. It may be called again.
func (c *cloud) Close() error {
	c.closing.Do(func() {
		c.stop()
		c.mu.Lock()
		c.closed = true
		for _, sb := range c.all {
			c.powerOff(sb, time.Now())
			sb.machine.WantKill()
			c.unsettled = append(c.unsettled, sb.machine)
		}
		c.unlock()
		c.work.Wait()
		deadline := time.Now().Add(10 * time.Second)
		for _, sb := range c.all {
			c.closeErr = errors.Join(c.closeErr, sb.machine.Wait(deadline))
		}
		if c.options.Persist {
			c.closeErr = errors.Join(c.closeErr, c.save())
		} else if c.options.Dir == "" {
			c.closeErr = errors.Join(c.closeErr, machine.RemoveAll(c.dir))
		}
	})
	return c.closeErr
}

func (c *cloud) powerOff(sb *sandbox, at time.Time) {
	if sb.State == StateRunning || sb.State == StatePausing || sb.State.waking() {
		c.enterAt(sb, StatePaused, at)
	}
}

// unlock releases the lock and then freezes, thaws or kills, which can be slow.
func (c *cloud) unlock() {
	machines := c.unsettled
	c.unsettled = nil
	c.mu.Unlock()
	for _, m := range machines {
		m.Settle()
	}
}

func (c *cloud) find(id string) *sandbox {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.byID[id]
}

// add makes a sandbox, which is then starting.
func (c *cloud) add(sb *sandbox) error {
	if c.closed {
		return errClosed
	}
	sb.machine = c.machineOf(sb.ID)
	if err := sb.machine.Prepare(); err != nil {
		return fmt.Errorf("make the sandbox's folder: %w", err)
	}
	sb.Created, sb.State, sb.Order = time.Now(), StateStarting, c.order+1
	c.register(sb)
	return nil
}

func (c *cloud) machineOf(id string) *machine.Machine {
	if c.options.Exec != nil {
		return machine.New("")
	}
	return machine.New(filepath.Join(c.dir, id))
}

func (c *cloud) register(sb *sandbox) {
	c.all, c.byID[sb.ID] = append(c.all, sb), sb
	if sb.CreateKey != "" {
		c.byKey[sb.CreateKey] = sb
	}
	c.order = max(c.order, sb.Order)
	c.inState[sb.State]++
	c.changes++
	c.shelve(sb, c.provider.shelves(sb))
}
