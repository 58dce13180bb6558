package state

import (
	"slices"

	"github.com/sandmeter/sandmeter/internal/meter"
	"github.com/sandmeter/sandmeter/internal/providers"
)

// Create is the intent to make a sandbox, stored before the provider is asked.
type Create struct {
	Workspace WorkspaceName `json:"workspace,omitempty"`
	Provider  string        `json:"provider"`
	Token     string        `json:"token"`
	At        Time          `json:"at"`
	// Abandoned means that nobody waits for it. It is still looked for.
	Abandoned bool `json:"abandoned,omitempty"`
	// Repeated means that it was sent more than once, and so may make more than one sandbox.
	Repeated bool `json:"repeated,omitempty"`
	// Wait runs until its sender's lease ends, and after that until the next look.
	Wait
}

// keptCreates bounds the abandoned creates in a record through a long outage. One that lands after being dropped is a Stray.
const keptCreates = 64

// Create finds an intent, or gives nil.
func (r *Record) Create(token string) *Create {
	return find(r.Creates, func(c *Create) bool { return c.Token == token })
}

// Want is the first step towards holding a workspace's current sandbox at a provider. It
// gives that sandbox, or the intent that the caller must now carry out under
// token, or neither if somebody else's create or pause has to finish first.
func (rec Change) Want(workspace WorkspaceName, provider, token string) (*Sandbox, *Create) {
	if box := rec.Current(workspace, provider); box != nil {
		if !rec.Reserve(box) {
			return nil, nil
		}
		return box, nil
	}
	pending := find(rec.Creates, func(c *Create) bool { return c.Workspace == workspace && c.Provider == provider && !c.Abandoned })
	switch {
	case pending == nil:
		c := &Create{Workspace: workspace, Provider: provider, Token: token, At: rec.Now, Wait: Wait{Until: rec.Now.Add(rec.Policy.AckWait)}}
		if oldest := slices.IndexFunc(rec.Creates, func(c *Create) bool { return c.Abandoned }); oldest >= 0 && len(rec.Creates) >= keptCreates {
			rec.Creates = slices.Delete(rec.Creates, oldest, oldest+1)
		}
		rec.Creates = append(rec.Creates, c)
		return nil, c
	case pending.Token == token:
		return nil, pending
	}
	return nil, nil
}

// Reserve keeps a sandbox from being paused while it is made ready. It reports
// false if a pause is already under way.
func (rec Change) Reserve(box *Sandbox) bool {
	if rec.pausing(box) {
		return false
	}
	if box.Meter.Holders() == nil || !box.Awake() {
		box.WantedUntil = rec.Now.Add(rec.Policy.AcquireTimeout)
	}
	if !box.Awake() {
		// Should the resume's sender die, the check finds what it woke.
		box.WakeAsked, box.CheckAt = rec.Now, box.WantedUntil
	}
	return true
}

// AbortAcquire follows a failure to make a sandbox ready. One that was only just made is destroyed.
func (rec Change) AbortAcquire(box *Sandbox, made bool) {
	box.WantedUntil, box.CheckAt = 0, rec.Now
	if made && box.Fresh && box.Role != Stray {
		box.Role = ToDestroy
	}
}

// Retire keeps a sandbox that cannot be used, and frees its place for another.
func (rec Change) Retire(box *Sandbox) {
	box.retire()
	box.WakeAsked = 0
}

// Abandon gives up on a create. If it certainly made nothing, it is forgotten.
func (rec Change) Abandon(token string, refused bool) {
	if refused {
		rec.Creates = slices.DeleteFunc(rec.Creates, func(c *Create) bool { return c.Token == token })
	} else if c := rec.Create(token); c != nil && !c.Abandoned {
		c.Abandoned, c.Until = true, rec.Now
	}
}

// CompleteCreate records the sandbox that a create made: as the current one if it is still
// wanted, else to be destroyed. It gives nil if there is no such create.
// A Repeated intent stays on, to catch the other sandboxes that it may make.
func (rec Change) CompleteCreate(token string, s Observation) *Sandbox {
	c := rec.Create(token)
	if known := find(rec.Sandboxes, func(b *Sandbox) bool { return b.Token == token && b.ID == s.ID }); known != nil || c == nil {
		return known
	}
	role := Current
	if c.Abandoned || rec.Current(c.Workspace, c.Provider) != nil {
		role = ToDestroy
	}
	box := rec.add(Ref{c.Provider, s.ID}, role, c.At)
	box.Workspace, box.Token, box.Fresh, box.Booting = c.Workspace, token, true, true
	box.Run.Span = meter.Span{From: c.At, To: c.At}
	box.runUntil(c.At.Add(s.TTL))
	box.RenewAt = c.At.Add(s.TTL / 2)
	if role == Current {
		box.WantedUntil = rec.Now.Add(rec.Policy.AcquireTimeout)
	}
	if s.State == providers.Running && s.VCPUs == 0 {
		// A bare answer gives neither the size, which sets the price, nor the run's start. It has to be asked for.
		s.State = providers.Starting
	}
	s.Generation = box.Generation
	rec.Observe(box, s)
	rec.Abandon(token, !c.Repeated)
	return box
}

func (rec Change) add(ref Ref, role Role, from Time) *Sandbox {
	traits := rec.Policy.Traits[ref.Provider]
	box := &Sandbox{
		Ref: ref, Role: role, Meter: meter.New(ref.Provider, traits.VCPUs, traits.MemoryMB, from),
		State: providers.Starting, Seen: from, Changed: rec.Now, IdleFrom: rec.Now, CostRead: rec.Now,
		ReadingAt: rec.Now.Add(rec.Policy.MeterInterval),
	}
	rec.Sandboxes = append(rec.Sandboxes, box)
	return box
}

// Missing records a look that did not find a create's sandbox. Only a provider
// that answered can end the search.
func (rec Change) Missing(token string, answered bool) {
	c := rec.Create(token)
	if c == nil {
		return
	}
	c.Abandoned = true
	c.fail(rec.Now, correctionWindow)
	if answered && rec.Now > c.At.Add(createWindow) {
		rec.Abandon(token, true)
	}
}
