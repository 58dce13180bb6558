package state

import (
	"slices"

	"github.com/sandmeter/sandmeter/internal/meter"
	"github.com/sandmeter/sandmeter/internal/providers"
)

// Create is the intent to make a sandbox, stored before the provider is asked.
type Create struct {
	Provider string `json:"provider"`
	Token    string `json:"token"`
	At       Time   `json:"at"`
	// Abandoned means that nobody waits for it. It is still looked for.
	Abandoned bool `json:"abandoned,omitempty"`
	// Repeated means that it was sent more than once, and so may make more than one sandbox.
	Repeated bool `json:"repeated,omitempty"`
	// Wait runs until its sender's lease ends, and after that until the next look.
	Wait
}

// keptCreates bounds a record through a long outage. A create that lands after being dropped is a Stray.
const keptCreates = 64

// Create finds an intent, or gives nil.
func (r *Record) Create(token string) *Create {
	return find(r.Creates, func(c *Create) bool { return c.Token == token })
}

// Want is the first step towards holding the current sandbox at a provider. It
// gives that sandbox, or the intent that the caller must now carry out under
// token, or neither if somebody else's create or pause has to finish first.
func (t Change) Want(provider, token string) (*Sandbox, *Create) {
	if box := t.Current(provider); box != nil {
		if !t.Reserve(box) {
			return nil, nil
		}
		return box, nil
	}
	switch pending := find(t.Creates, func(c *Create) bool { return c.Provider == provider && !c.Abandoned }); {
	case pending == nil:
		c := &Create{Provider: provider, Token: token, At: t.Now, Wait: Wait{Until: t.Now.Add(t.Policy.AckWait)}}
		t.Creates = lastN(append(t.Creates, c), keptCreates)
		return nil, c
	case pending.Token == token:
		return nil, pending
	}
	return nil, nil
}

// Reserve keeps a sandbox from being paused while it is made ready. It reports
// false if a pause is already under way.
func (t Change) Reserve(box *Sandbox) bool {
	if t.pausing(box) {
		return false
	}
	if box.Meter.Holders() == nil || !box.Awake() {
		box.WantedUntil = t.Now.Add(t.Policy.AcquireTimeout)
	}
	if !box.Awake() {
		// Should the resume's sender die, the check finds what it woke.
		box.WakeAsked, box.CheckAt = t.Now, box.WantedUntil
	}
	return true
}

// AbortAcquire follows a failure to make a sandbox ready. One that was only just made is destroyed.
func (t Change) AbortAcquire(box *Sandbox, made bool) {
	box.WantedUntil, box.CheckAt = 0, t.Now
	if made && box.Fresh && box.Role != Stray {
		box.Role = Doomed
	}
}

// Retire keeps a sandbox that cannot be used, and frees its place for another.
func (t Change) Retire(box *Sandbox) {
	box.retire()
	box.WakeAsked = 0
}

// Abandon gives up on a create. If it certainly made nothing, it is forgotten.
func (t Change) Abandon(token string, refused bool) {
	if refused {
		t.Creates = slices.DeleteFunc(t.Creates, func(c *Create) bool { return c.Token == token })
	} else if c := t.Create(token); c != nil && !c.Abandoned {
		c.Abandoned, c.Until = true, t.Now
	}
}

// CompleteCreate records the sandbox that a create made: as the current one if it is still
// wanted, else to be destroyed. It gives nil if there is no such create.
// A Repeated intent stays on, to catch the other sandboxes that it may make.
func (t Change) CompleteCreate(token string, s Observation) *Sandbox {
	c := t.Create(token)
	if known := find(t.Sandboxes, func(b *Sandbox) bool { return b.Token == token && b.ID == s.ID }); known != nil || c == nil {
		return known
	}
	role := Current
	if c.Abandoned || t.Current(c.Provider) != nil {
		role = Doomed
	}
	box := t.add(Ref{c.Provider, s.ID}, role, c.At)
	box.Token, box.Fresh, box.Booting = token, true, true
	box.Run.Span = meter.Span{From: c.At, To: c.At}
	t.runUntil(box, c.At.Add(s.TTL))
	box.RenewAt = c.At.Add(s.TTL / 2)
	if role == Current {
		box.WantedUntil = t.Now.Add(t.Policy.AcquireTimeout)
	}
	switch {
	case s.State == providers.Running && s.VCPUs == 0:
		// A bare answer gives neither the size, which sets the price, nor the run's start. It has to be asked for.
		s.State = providers.Starting
	case s.State != providers.Running && s.State != providers.Starting:
		t.booted(box, s)
	}
	s.Generation = box.Generation
	t.Observe(box, s)
	t.Abandon(token, !c.Repeated)
	return box
}

func (t Change) add(ref Ref, role Role, from Time) *Sandbox {
	traits := t.Policy.Traits[ref.Provider]
	box := &Sandbox{
		Ref: ref, Role: role, Meter: meter.New(ref.Provider, traits.VCPUs, traits.MemoryMB, from),
		State: providers.Starting, Seen: from, Changed: t.Now, IdleFrom: t.Now, CostRead: t.Now,
		ReadingAt: t.Now.Add(t.Policy.MeterInterval),
	}
	t.Sandboxes = append(t.Sandboxes, box)
	return box
}

// Missing records a look that did not find a create's sandbox. Only a provider
// that answered can end the search.
func (t Change) Missing(token string, answered bool) {
	c := t.Create(token)
	if c == nil {
		return
	}
	c.Abandoned = true
	c.fail(t.Now, lateEvidence)
	if answered && t.Now > c.At.Add(lookFor) {
		t.Abandon(token, true)
	}
}
