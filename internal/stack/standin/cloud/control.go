package cloud

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/sandmeter/sandmeter/internal/stack/standin"
)

// Sandboxes lists every sandbox ever made, oldest first.
func (c *Cloud) Sandboxes() []standin.Sandbox {
	c.Mu.Lock()
	defer c.Mu.Unlock()
	list := make([]standin.Sandbox, len(c.All))
	for i, sb := range c.All {
		list[i] = sb.snapshot()
	}
	return list
}

// Sandbox describes one sandbox, and reports whether it was ever made.
func (c *Cloud) Sandbox(id string) (standin.Sandbox, bool) {
	c.Mu.Lock()
	defer c.Mu.Unlock()
	if sb := c.ByID[id]; sb != nil {
		return sb.snapshot(), true
	}
	return standin.Sandbox{}, false
}

func (sb *Record) snapshot() standin.Sandbox {
	s := sb.Sandbox
	s.Runs, s.Metadata, s.Accounts = slices.Clone(s.Runs), maps.Clone(s.Metadata), maps.Clone(s.Accounts)
	return s
}

// Home is the folder that a sandbox's commands start in, or "" if there is none.
func (c *Cloud) Home(id string) string {
	if sb := c.find(id); sb != nil {
		return sb.Machine.Home()
	}
	return ""
}

// Spool is a sandbox's SANDMETER_SPOOL, or "" if there is none.
func (c *Cloud) Spool(id string) string {
	if sb := c.find(id); sb != nil && c.Options.Exec == nil {
		return sb.Machine.Spool()
	}
	return ""
}

// Processes lists a sandbox's live processes, frozen and orphaned ones included.
func (c *Cloud) Processes(id string) []standin.Process {
	if sb := c.find(id); sb != nil {
		return sb.Machine.Processes()
	}
	return nil
}

// Seed adds a sandbox without a request, and gives its ID.
func (c *Cloud) Seed(seed standin.Seed) (string, error) {
	sb := c.provider.Blank()
	sb.Name, sb.UserID, sb.Metadata = seed.Name, seed.UserID, maps.Clone(seed.Metadata)
	sb.PriorCents, sb.PriorRuntime = seed.PriorCents, seed.PriorRuntime
	sb.TTL = cmp.Or(seed.TTL, time.Hour)
	c.Mu.Lock()
	defer c.Unlock()
	if err := c.Add(sb); err != nil {
		return "", err
	}
	now := sb.Created
	sb.Created = now.Add(-seed.PriorRuntime)
	sb.FirstStarted, sb.RunStarted = sb.Created, sb.Created
	if seed.Paused {
		sb.RunEnded = now
		c.Enter(sb, standin.StatePaused)
	} else {
		c.Enter(sb, standin.StateRunning)
	}
	return sb.ID, nil
}

// Pause pauses a running sandbox at once, as the provider might.
func (c *Cloud) Pause(id string) error {
	return c.Control(id, "pause", func(s standin.State) bool { return s == standin.StateRunning },
		func(sb *Record) { c.Enter(sb, standin.StatePaused) })
}

// Wake resumes a paused or stopped sandbox at once, for its last timeout.
func (c *Cloud) Wake(id string) error {
	return c.Control(id, "wake", standin.State.Asleep, func(sb *Record) { c.Enter(sb, standin.StateRunning) })
}

// Kill destroys a sandbox and its files.
func (c *Cloud) Kill(id string) error {
	return c.Control(id, "kill", Exists, func(sb *Record) { c.Destroy(sb, "admin") })
}

// BreakAgent cuts a sandbox's streams and makes every call into it fail from
// now on, while its state and its billing go on as before.
func (c *Cloud) BreakAgent(id string) error {
	return c.Control(id, "break", Exists, func(sb *Record) {
		sb.AgentDown, sb.AgentCrashed = true, false
		sb.CutStreams()
	})
}

// MendAgent undoes BreakAgent.
func (c *Cloud) MendAgent(id string) error {
	return c.Control(id, "mend", Exists, func(sb *Record) { sb.AgentDown, sb.AgentCrashed = false, false })
}

// MakeUnrestorable makes every resume of a sandbox fail, leaving it paused.
func (c *Cloud) MakeUnrestorable(id string) error {
	return c.Control(id, "spoil", Exists, func(sb *Record) { sb.Unrestorable = true })
}

// Exists allows every state but destroyed, for [Cloud.Control].
func Exists(s standin.State) bool { return s != standin.StateDestroyed }

// Control acts on a sandbox under the lock, if its state allows.
func (c *Cloud) Control(id, verb string, allowed func(standin.State) bool, act func(*Record)) error {
	c.Mu.Lock()
	defer c.Unlock()
	sb := c.ByID[id]
	switch {
	case sb == nil:
		return fmt.Errorf("cannot %s sandbox %q: this stand-in never made it", verb, id)
	case c.Closed:
		return fmt.Errorf("cannot %s sandbox %s: %w", verb, id, ErrClosed)
	case !allowed(sb.State):
		return fmt.Errorf("cannot %s sandbox %s: it is %s", verb, id, sb.State)
	}
	act(sb)
	c.Changes++
	return nil
}
