// Package state is one user's record, and every change that can be made to it.
//
// A change is a method of [Change]: it takes what happened, edits the record, and
// puts any readings into the record's outbox, with no I/O and no clock. The
// caller stores the result by compare-and-set, so a change and its charges are
// kept or lost together. A change may be tried again after a write whose fate is
// unknown, and so must do no harm the second time.
//
// Invariants:
//   - A user has at most one Current sandbox per provider.
//   - A session holds at most one sandbox, and only while it is open.
//   - A sandbox stays in the record for as long as it may be running or has
//     anything left to charge.
//   - Everything that has to happen later can be told from the record alone; see [Change.Plan].
package state

import (
	"slices"
	"time"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/meter"
	"github.com/sandmeter/sandmeter/internal/providers"
)

// Time is milliseconds since the Unix epoch. Zero means never, or not known.
type Time = meter.Time

// Record is all that is known of one user, apart from env, labels and old sessions.
type Record struct {
	// Idle means that nothing will ever fall due. It comes first, so that a
	// consumer can pass over such a record without decoding it.
	Idle      bool       `json:"idle,omitempty"`
	UserID    string     `json:"user_id"`
	Sandboxes []*Sandbox `json:"sandboxes,omitempty"`
	Sessions  []*Session `json:"sessions,omitempty"`
	Creates   []*Create  `json:"creates,omitempty"`
	// Outbox holds readings, in order, until the usage stream has acknowledged them.
	Outbox []Unsent `json:"outbox,omitempty"`
	// LastWorked is where the user's latest files are.
	LastWorked Ref `json:"last_worked,omitzero"`
	// Serial numbers sessions and their tags.
	Serial int `json:"serial,omitempty"`
	// Terminates holds the IDs of the latest terminate commands, so that one
	// delivered again spares what was made since.
	Terminates []string `json:"terminates,omitempty"`
}

// Ref names a sandbox.
type Ref struct {
	Provider string `json:"provider"`
	ID       string `json:"id"`
}

// String gives the sandbox's identity, or "" for the zero Ref.
func (r Ref) String() string {
	if r == (Ref{}) {
		return ""
	}
	return events.Identity(r.Provider, r.ID)
}

// Role is what we mean to do with a sandbox.
type Role string

// The roles.
const (
	// Current is the one that the user's new sessions get at its provider.
	Current Role = "current"
	// Retired has been replaced. It keeps its files until the user terminates it.
	Retired Role = "retired"
	// Stray bears our mark, but we have no record of making it. It is only metered.
	Stray Role = "stray"
	// Doomed is to be destroyed.
	Doomed Role = "doomed"
)

// Sandbox is one machine.
type Sandbox struct {
	Ref
	Role     Role        `json:"role"`
	Template string      `json:"template,omitempty"`
	Meter    meter.Meter `json:"meter"`
	// Token is that of the create that made it.
	Token string `json:"token,omitempty"`
	// Fresh means that no session has held it, so it has no files to lose.
	Fresh bool `json:"fresh,omitempty"`

	// State is what the provider last said, and Seen when that was last confirmed.
	State providers.State `json:"state"`
	Seen  Time            `json:"seen"`
	// Changed is when State or the run last changed, and Generation counts those
	// changes. An answer to a question asked in an earlier edition may be stale.
	Changed    Time `json:"changed"`
	Generation int  `json:"edition"`
	// Booting means that it has not yet been seen running, and NeverRan that it stopped before it was.
	Booting  bool `json:"booting,omitempty"`
	NeverRan bool `json:"never_ran,omitempty"`
	// ListMismatch means that a list has shown it otherwise than it is believed to be, and no check has followed.
	ListMismatch bool `json:"questioned,omitempty"`
	// NeedsProbe means that a command lost touch with it, so the next one checks first.
	NeedsProbe bool `json:"doubted,omitempty"`
	// WokeUnready means that it was resumed, and never became ready.
	WokeUnready bool `json:"woke_unready,omitempty"`
	// Run is the latest run, and Ended the earlier ones that a provider's history may still speak of.
	Run   Run   `json:"run,omitzero"`
	Ended []Run `json:"ended,omitempty"`
	// Resumed means that it has had more than one run, so that the provider's counters may have reset.
	Resumed bool `json:"resumed,omitempty"`
	// UnverifiedSpan is a window in which it may have started or stopped unseen.
	UnverifiedSpan meter.Span `json:"unsure,omitzero"`
	Counter        Counter    `json:"counter,omitzero"`

	// WakeAsked and StopAsked are intents: when we set out to resume it, or to pause or destroy it.
	WakeAsked Time `json:"wake_asked,omitempty"`
	StopAsked Time `json:"stop_asked,omitempty"`
	// IdleFrom is when its last holder left, and WantedUntil how long an acquire may still take.
	IdleFrom    Time `json:"idle_from,omitempty"`
	WantedUntil Time `json:"wanted_until,omitempty"`
	// DoomedBy is the terminate command that doomed it, and Killed says that it was we who destroyed it.
	DoomedBy string `json:"doomed_by,omitempty"`
	Killed   bool   `json:"killed,omitempty"`

	ReadingAt Time `json:"reading_at,omitempty"`
	RenewAt   Time `json:"renew_at,omitempty"`
	CheckAt   Time `json:"check_at,omitempty"`
	// CostOwed is the last activity that no read of the provider's cost has followed.
	CostOwed Time `json:"cost_owed,omitempty"`
	CostRead Time `json:"cost_read,omitempty"`
	// Stops are sessions whose commands have yet to be killed.
	Stops []Stop             `json:"stops,omitempty"`
	Waits map[TaskKind]*Wait `json:"waits,omitempty"`

	// StreamSeq is the usage stream's sequence of its last acknowledged reading.
	StreamSeq uint64 `json:"stream_seq,omitempty"`
}

// Run is one stretch of running.
type Run struct {
	meter.Span
	// Key is the provider's own start time for it, if it gives one.
	Key Time `json:"key,omitempty"`
	// Exact means that its end is known rather than assumed.
	Exact bool `json:"exact,omitempty"`
}

// Stop asks for the commands of one session to be killed.
type Stop struct {
	Tag    string        `json:"tag"`
	Reason events.Status `json:"reason"`
}

// Policy is what changes depend on besides the record.
type Policy struct {
	Rates  meter.Rates
	Traits map[string]providers.Traits

	MeterInterval, IdlePauseAfter, SessionLease, AcquireTimeout, AckWait time.Duration
}

// Change is a record in the middle of one change.
type Change struct {
	*Record
	Policy *Policy
	Now    Time
}

// Sandbox finds a sandbox, or gives nil.
func (r *Record) Sandbox(ref Ref) *Sandbox {
	return find(r.Sandboxes, func(s *Sandbox) bool { return s.Ref == ref })
}

// Current finds the user's current sandbox at a provider, or gives nil.
func (r *Record) Current(provider string) *Sandbox {
	return find(r.Sandboxes, func(s *Sandbox) bool { return s.Provider == provider && s.Role == Current })
}

// Awake reports whether the provider last said that it was running, or about to.
func (s *Sandbox) Awake() bool { return s.State == providers.Running || s.Booting }

// Running reports whether it should take a command now.
func (s *Sandbox) Running(now Time) bool { return s.State == providers.Running && now < s.Run.To }

// Dead reports whether it will never take a command again.
func (s *Sandbox) Dead() bool {
	return s.Role == Doomed || s.State == providers.Gone || s.State == providers.Broken
}

func (s *Sandbox) retire() {
	if s.Role == Current {
		s.Role = Retired
	}
}

func find[T any](items []*T, match func(*T) bool) *T {
	if i := slices.IndexFunc(items, match); i >= 0 {
		return items[i]
	}
	return nil
}

// lastN keeps a list that only grows in rare cases from outgrowing the record.
func lastN[T any](items []T, n int) []T { return items[max(0, len(items)-n):] }
