package standin

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/sandmeter/sandmeter/internal/stack/standin/machine"
)

// State is a sandbox's true state, under MIOSA's name for it.
type State string

// The states. Only StateRunning is billed.
const (
	StateStarting  State = "provisioning"
	StateRunning   State = "running"
	StatePausing   State = "pausing"
	StatePaused    State = "paused"
	StateStopped   State = "stopped"
	StateResuming  State = "resuming"
	StateBroken    State = "error"
	StateDestroyed State = "destroyed"
)

func (s State) asleep() bool { return s == StatePaused || s == StateStopped }
func (s State) waking() bool { return s == StateStarting || s == StateResuming }

// Run is a stretch of running. To is zero while it lasts.
type Run struct {
	From time.Time `json:"from"`
	To   time.Time `json:"to,omitzero"`
}

// Duration is the run's length so far.
func (r Run) Duration() time.Duration { return cmp.Or(r.To, time.Now()).Sub(r.From) }

// Sandbox is the truth about a sandbox.
type Sandbox struct {
	ID    string `json:"id"`
	State State  `json:"state"`
	// Name and UserID are MIOSA's name and external_user_id. E2B has only Metadata.
	Name     string            `json:"name,omitempty"`
	UserID   string            `json:"user_id,omitempty"`
	Metadata map[string]string `json:"metadata,omitempty"`
	Template string            `json:"template"`
	VCPUs    int               `json:"vcpus"`
	MemoryMB int               `json:"memory_mb"`
	Created  time.Time         `json:"created"`
	// Deadline is when the provider will stop it, if it is running.
	Deadline time.Time `json:"deadline,omitzero"`
	// Runs leave out a seeded sandbox's PriorRuntime.
	Runs []Run `json:"runs,omitempty"`
	// RollBacks counts the times that its disk went back to a snapshot.
	RollBacks int `json:"roll_backs,omitempty"`
	// CreateBody is the request that made it; nil if it was seeded.
	CreateBody json.RawMessage `json:"create_body,omitempty"`
	// Accounts counts the processes started, by the account that was asked for.
	Accounts map[string]int `json:"accounts,omitempty"`
}

// RunningTime is the sum of the runs so far.
func (s Sandbox) RunningTime() (total time.Duration) {
	for _, run := range s.Runs {
		total += run.Duration()
	}
	return total
}

// Process is a live process in a sandbox.
type Process = machine.Live

// Seed describes a sandbox that somebody else made in the same account.
type Seed struct {
	// Name and UserID are for MIOSA only.
	Name, UserID string
	Metadata     map[string]string
	// PriorCents is added to the cost that MIOSA reports. PriorRuntime is added
	// to the time that either provider reports, and costs nothing more.
	PriorCents   int64
	PriorRuntime time.Duration
	Paused       bool
	// TTL is when it pauses itself. The default is an hour.
	TTL time.Duration
}

// Sandboxes lists every sandbox ever made, oldest first.
func (c *cloud) Sandboxes() []Sandbox {
	c.mu.Lock()
	defer c.mu.Unlock()
	list := make([]Sandbox, len(c.all))
	for i, sb := range c.all {
		list[i] = sb.snapshot()
	}
	return list
}

// Sandbox describes one sandbox, and reports whether it was ever made.
func (c *cloud) Sandbox(id string) (Sandbox, bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if sb := c.byID[id]; sb != nil {
		return sb.snapshot(), true
	}
	return Sandbox{}, false
}

func (sb *sandbox) snapshot() Sandbox {
	s := sb.Sandbox
	s.Runs, s.Metadata, s.Accounts = slices.Clone(s.Runs), maps.Clone(s.Metadata), maps.Clone(s.Accounts)
	return s
}

// Home is the folder that a sandbox's commands start in, or "" if there is none.
func (c *cloud) Home(id string) string {
	if sb := c.find(id); sb != nil {
		return sb.machine.Home()
	}
	return ""
}

// Spool is a sandbox's SANDMETER_SPOOL, or "" if there is none.
func (c *cloud) Spool(id string) string {
	if sb := c.find(id); sb != nil && c.options.Exec == nil {
		return sb.machine.Spool()
	}
	return ""
}

// Processes lists a sandbox's live processes, frozen and orphaned ones included.
func (c *cloud) Processes(id string) []Process {
	if sb := c.find(id); sb != nil {
		return sb.machine.Processes()
	}
	return nil
}

// Seed adds a sandbox without a request, and gives its ID.
func (c *cloud) Seed(seed Seed) (string, error) {
	sb := c.provider.blank()
	sb.Name, sb.UserID, sb.Metadata = seed.Name, seed.UserID, maps.Clone(seed.Metadata)
	sb.PriorCents, sb.PriorRuntime = seed.PriorCents, seed.PriorRuntime
	sb.TTL = cmp.Or(seed.TTL, time.Hour)
	c.mu.Lock()
	defer c.unlock()
	if err := c.add(sb); err != nil {
		return "", err
	}
	now := sb.Created
	sb.Created = now.Add(-seed.PriorRuntime)
	sb.FirstStarted, sb.RunStarted = sb.Created, sb.Created
	if seed.Paused {
		sb.RunEnded = now
		c.enter(sb, StatePaused)
	} else {
		c.enter(sb, StateRunning)
	}
	return sb.ID, nil
}

// Pause pauses a running sandbox at once, as the provider might.
func (c *cloud) Pause(id string) error {
	return c.control(id, "pause", func(s State) bool { return s == StateRunning },
		func(sb *sandbox) { c.enter(sb, StatePaused) })
}

// Wake resumes a paused or stopped sandbox at once, for its last timeout.
func (c *cloud) Wake(id string) error {
	return c.control(id, "wake", State.asleep, func(sb *sandbox) { c.enter(sb, StateRunning) })
}

// Kill destroys a sandbox and its files.
func (c *cloud) Kill(id string) error {
	return c.control(id, "kill", exists, func(sb *sandbox) { c.destroy(sb, "admin") })
}

// BreakAgent cuts a sandbox's streams and makes every call into it fail from
// now on, while its state and its billing go on as before.
func (c *cloud) BreakAgent(id string) error {
	return c.control(id, "break", exists, func(sb *sandbox) {
		sb.AgentDown, sb.AgentCrashed = true, false
		sb.cutStreams()
	})
}

// MendAgent undoes BreakAgent.
func (c *cloud) MendAgent(id string) error {
	return c.control(id, "mend", exists, func(sb *sandbox) { sb.AgentDown, sb.AgentCrashed = false, false })
}

// MakeUnrestorable makes every resume of a sandbox fail, leaving it paused.
func (c *cloud) MakeUnrestorable(id string) error {
	return c.control(id, "spoil", exists, func(sb *sandbox) { sb.Unrestorable = true })
}

func exists(s State) bool { return s != StateDestroyed }

func (c *cloud) control(id, verb string, allowed func(State) bool, act func(*sandbox)) error {
	c.mu.Lock()
	defer c.unlock()
	sb := c.byID[id]
	switch {
	case sb == nil:
		return fmt.Errorf("cannot %s sandbox %q: this stand-in never made it", verb, id)
	case c.closed:
		return fmt.Errorf("cannot %s sandbox %s: %w", verb, id, errClosed)
	case !allowed(sb.State):
		return fmt.Errorf("cannot %s sandbox %s: it is %s", verb, id, sb.State)
	}
	act(sb)
	c.changes++
	return nil
}
