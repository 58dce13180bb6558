// Package cloud is what the stand-in providers share: sandboxes that change state,
// their storage, the request log and faults. A provider embeds [Cloud] and adds its API.
package cloud

import (
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sandmeter/sandmeter/internal/stack/standin"
	"github.com/sandmeter/sandmeter/internal/stack/standin/loopback"
	"github.com/sandmeter/sandmeter/internal/stack/standin/machine"
)

var ErrClosed = errors.New("the stand-in is closed")

// Provider is where the two providers' lifecycles differ. Apart from Common
// and Blank, its methods are called with the cloud's lock held.
type Provider interface {
	Common() standin.Switches
	// Blank is a sandbox with a new ID and the default template and size.
	Blank() *Record
	// Entered follows every change of state.
	Entered(sb *Record, from standin.State)
	// Expire acts on a deadline or an idle timeout.
	Expire(sb *Record)
	// Lists are the lists in which a sandbox now belongs.
	Lists(sb *Record) []ListKey
}

// Record is guarded by the cloud's lock. Its tags are the stored format.
type Record struct {
	standin.Sandbox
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

	Machine *machine.Machine `json:"-"`
	Active  time.Time        `json:"-"`
	timer   *time.Timer
	moved   chan struct{} // closed at the next change of state
	streams map[*Stream]struct{}
	lists   []ListKey
}

// Cloud is what the providers have in common: sandboxes that change state. Its fields
// are for the provider that embeds it, and Mu guards those that follow it.
type Cloud struct {
	*loopback.Server
	provider Provider
	Options  standin.Options
	name     string
	Dir      string
	APIKey   string
	Addr     string
	hook     atomic.Pointer[func(standin.Request) standin.Fault]
	log      requestLog
	closing  sync.Once
	closeErr error

	Mu        sync.Mutex
	All       []*Record
	ByID      map[string]*Record
	ByKey     map[string]*Record
	index     map[ListKey][]*Record
	InState   map[standin.State]int
	Order     int64
	Changes   int
	Closed    bool
	Unsettled []*machine.Machine
}

// New makes a provider's folder and key. The provider then loads, listens and keeps saving.
func New(name, keyPrefix string, p Provider, options standin.Options) (*Cloud, error) {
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
	return &Cloud{
		Server: loopback.New(), provider: p, Options: options, name: name, Dir: dir, APIKey: keyPrefix + loopback.RandomHex(20),
		log:  requestLog{counts: map[standin.Call]int{}},
		ByID: map[string]*Record{}, ByKey: map[string]*Record{},
		index: map[ListKey][]*Record{}, InState: map[standin.State]int{},
	}, nil
}

// Listen serves h with the provider's clock in the Date header.
func (c *Cloud) Listen(h http.Handler) (string, error) {
	return c.Server.Listen(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if skew := c.provider.Common().ClockSkew; skew != 0 {
			w = &skewedWriter{ResponseWriter: w, skew: skew}
		}
		h.ServeHTTP(w, r)
	}))
}

// Stamp is a true time as the provider writes it, or null.
func (c *Cloud) Stamp(t time.Time) any { return Stamp(c.Skewed(t)) }

// Skewed is a true time by the provider's clock.
func (c *Cloud) Skewed(t time.Time) time.Time {
	if t.IsZero() {
		return t
	}
	return t.Add(c.provider.Common().ClockSkew)
}

// Name is that of the provider which it stands in for.
func (c *Cloud) Name() string { return c.name }

// Key is the generated API key.
func (c *Cloud) Key() string { return c.APIKey }

// Close pauses what is running, ends every process and connection, and waits
// for them. Sandboxes and Requests still answer. It may be called again.
func (c *Cloud) Close() error {
	c.closing.Do(func() {
		c.Stop()
		c.Mu.Lock()
		c.Closed = true
		for _, sb := range c.All {
			c.powerOff(sb, time.Now())
			sb.Machine.WantKill()
			c.Unsettled = append(c.Unsettled, sb.Machine)
		}
		c.Unlock()
		c.Work.Wait()
		deadline := time.Now().Add(10 * time.Second)
		for _, sb := range c.All {
			c.closeErr = errors.Join(c.closeErr, sb.Machine.Wait(deadline))
		}
		if c.Options.Persist {
			c.closeErr = errors.Join(c.closeErr, c.save())
		} else if c.Options.Dir == "" {
			c.closeErr = errors.Join(c.closeErr, machine.RemoveAll(c.Dir))
		}
	})
	return c.closeErr
}

func (c *Cloud) powerOff(sb *Record, at time.Time) {
	if sb.State == standin.StateRunning || sb.State == standin.StatePausing || sb.State.Waking() {
		c.enterAt(sb, standin.StatePaused, at)
	}
}

// Unlock releases the lock and then freezes, thaws or kills, which can be slow.
func (c *Cloud) Unlock() {
	machines := c.Unsettled
	c.Unsettled = nil
	c.Mu.Unlock()
	for _, m := range machines {
		m.Settle()
	}
}

func (c *Cloud) find(id string) *Record {
	c.Mu.Lock()
	defer c.Mu.Unlock()
	return c.ByID[id]
}

// Add makes a sandbox, which is then starting.
func (c *Cloud) Add(sb *Record) error {
	if c.Closed {
		return ErrClosed
	}
	sb.Machine = c.machineOf(sb.ID)
	err := sb.Machine.Prepare()
	if home := sb.Machine.Home(); err == nil && home != "" && c.Options.Profile != "" {
		err = os.WriteFile(filepath.Join(home, ".bash_profile"), []byte(c.Options.Profile), 0o644)
	}
	if err != nil {
		return fmt.Errorf("make the sandbox's folder: %w", err)
	}
	sb.Created, sb.State, sb.Order = time.Now(), standin.StateStarting, c.Order+1
	c.register(sb)
	return nil
}

func (c *Cloud) machineOf(id string) *machine.Machine {
	if c.Options.Exec != nil {
		return machine.New("")
	}
	return machine.New(filepath.Join(c.Dir, id))
}

func (c *Cloud) register(sb *Record) {
	c.All, c.ByID[sb.ID] = append(c.All, sb), sb
	if sb.CreateKey != "" {
		c.ByKey[sb.CreateKey] = sb
	}
	c.Order = max(c.Order, sb.Order)
	c.InState[sb.State]++
	c.Changes++
	c.SetLists(sb, c.provider.Lists(sb))
}
