package standin

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sandmeter/sandmeter/internal/standin/machine"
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
	Ephemeral    bool          `json:"ephemeral,omitempty"`
	AgentDown    bool          `json:"agent_down,omitempty"`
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

	// MIOSA's alone.
	RawMetadata map[string]json.RawMessage `json:"raw_metadata,omitempty"`
	Workspace   string                     `json:"workspace,omitempty"`
	Project     string                     `json:"project,omitempty"`
	lastUsage   *usage
	execs       int

	// E2B's alone.
	ColdPause bool    `json:"cold_pause,omitempty"`
	Events    []event `json:"events,omitempty"`
	jobs      []*job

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

// full reports whether the cap on running sandboxes leaves no room for another.
func (c *cloud) full() bool {
	limit := c.provider.common().MaxRunning
	return limit > 0 && c.inState[StateRunning]+c.inState[StateStarting]+c.inState[StateResuming] >= limit
}

func (c *cloud) enter(sb *sandbox, state State) { c.enterAt(sb, state, time.Now()) }

// enterAt is the only place where a state, and so a run, begins or ends.
func (c *cloud) enterAt(sb *sandbox, state State, now time.Time) {
	from := sb.State
	sb.stopTimer()
	c.inState[from]--
	c.inState[state]++
	c.changes++
	sb.State = state
	if from == StateRunning {
		sb.Runs[len(sb.Runs)-1].To, sb.RunEnded = now, now
		sb.cutStreams()
	}
	mode := machine.Frozen
	switch state {
	case StateRunning:
		mode = machine.Running
		if from != StateStarting || sb.RunStarted.IsZero() { // a seed's start is earlier
			sb.RunStarted = now
		}
		sb.Runs, sb.FirstStarted, sb.active = append(sb.Runs, Run{From: now}), cmp.Or(sb.FirstStarted, now), now
		c.renew(sb, sb.TTL)
	case StateStopped, StateBroken:
		sb.machine.WantKill()
	case StateDestroyed:
		mode, sb.Destroyed = machine.Removed, now
	}
	sb.machine.Want(mode)
	c.unsettled = append(c.unsettled, sb.machine)
	c.provider.entered(sb, from)
	c.shelve(sb, c.provider.shelves(sb))
	if sb.moved != nil {
		close(sb.moved)
		sb.moved = nil
	}
}

// pass takes a sandbox to a state by way of another.
func (c *cloud) pass(sb *sandbox, through State, delay time.Duration, to State) {
	if delay > 0 && sb.State != through {
		c.enter(sb, through)
	}
	c.after(sb, delay, func() { c.enter(sb, to) })
}

func (c *cloud) destroy(sb *sandbox, reason string) {
	sb.KillReason = reason
	c.enter(sb, StateDestroyed)
}

// after does something under the lock, later, unless the sandbox changes state first.
func (c *cloud) after(sb *sandbox, delay time.Duration, act func()) {
	sb.stopTimer()
	if delay <= 0 {
		act()
		return
	}
	var timer *time.Timer
	timer = time.AfterFunc(delay, func() {
		if !c.admit() {
			return
		}
		defer c.work.Done()
		c.mu.Lock()
		defer c.unlock()
		if sb.timer == timer {
			act()
		}
	})
	sb.timer = timer
}

func (sb *sandbox) stopTimer() {
	if sb.timer != nil {
		sb.timer.Stop()
		sb.timer = nil
	}
}

// renew restarts a running sandbox's countdown.
func (c *cloud) renew(sb *sandbox, ttl time.Duration) {
	sb.TTL, sb.Deadline = ttl, time.Time{}
	if ttl > 0 {
		sb.Deadline = time.Now().Add(ttl)
	}
	c.watch(sb)
}

// watch looks again when its timer fires, so activity need not touch the timer.
func (c *cloud) watch(sb *sandbox) {
	due := func() time.Time {
		if idle := sb.active.Add(sb.Idle); sb.Idle > 0 && (sb.Deadline.IsZero() || idle.Before(sb.Deadline)) {
			return idle
		}
		return sb.Deadline
	}
	if sb.stopTimer(); due().IsZero() {
		return
	}
	c.after(sb, max(time.Until(due()), 1), func() {
		if time.Now().Before(due()) {
			c.watch(sb)
		} else {
			c.provider.expire(sb)
		}
	})
}

// await lets go of the lock until a sandbox is in a lasting state, the limit
// passes or ctx ends.
func (c *cloud) await(ctx context.Context, sb *sandbox, limit time.Duration) {
	if !sb.State.waking() && sb.State != StatePausing {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	for (sb.State.waking() || sb.State == StatePausing) && ctx.Err() == nil {
		if sb.moved == nil {
			sb.moved = make(chan struct{})
		}
		moved := sb.moved
		c.unlock()
		select {
		case <-moved:
		case <-ctx.Done():
		}
		c.mu.Lock()
	}
}

// start starts a process in a sandbox. It is called without the lock.
func (c *cloud) start(sb *sandbox, spec machine.Spec) (*machine.Process, *machine.Listener, error) {
	env := map[string]string{}
	maps.Copy(env, sb.Env)
	maps.Copy(env, spec.Env)
	spec.Env = env
	if play := c.options.Exec; play != nil {
		script := spec.Argv[len(spec.Argv)-1]
		for i, arg := range spec.Argv[:len(spec.Argv)-1] {
			if arg == "-c" || arg == "-lc" {
				script = spec.Argv[i+1]
				break
			}
		}
		spec.Func = func(ctx context.Context, stdout, stderr io.Writer) int {
			return play(ctx, Command{Sandbox: sb.ID, Script: script, Env: env, Stdout: stdout, Stderr: stderr})
		}
	}
	process, listener, err := sb.machine.Start(spec)
	if err != nil {
		return nil, nil, err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if sb.Accounts == nil {
		sb.Accounts = map[string]int{}
	}
	sb.Accounts[spec.Account]++
	return process, listener, nil
}

// hasDir reports whether a process could start in a guest's directory.
func (c *cloud) hasDir(sb *sandbox, dir string) bool {
	if dir == "" || c.options.Exec != nil {
		return true
	}
	info, err := os.Stat(sb.machine.HostPath(dir))
	return err == nil && info.IsDir()
}

// writeFile replaces or extends a guest's file.
func (c *cloud) writeFile(sb *sandbox, name string, content []byte, parents, appending bool) error {
	if c.options.Exec != nil {
		return nil
	}
	name = sb.machine.HostPath(name)
	if parents {
		if err := os.MkdirAll(filepath.Dir(name), 0o755); err != nil {
			return err
		}
	}
	mode := os.O_TRUNC
	if appending {
		mode = os.O_APPEND
	}
	f, err := os.OpenFile(name, os.O_WRONLY|os.O_CREATE|mode, 0o644)
	if err != nil {
		return err
	}
	_, err = f.Write(content)
	return errors.Join(err, f.Close())
}
