package state

import (
	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/meter"
	"github.com/sandmeter/sandmeter/internal/providers"
)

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
	// Current is the one that its workspace's new sessions get at its provider.
	Current Role = "current"
	// Retired has been replaced. It keeps its files until the user terminates it.
	Retired Role = "retired"
	// Stray bears our mark, but we have no record of making it. It is only metered.
	Stray Role = "stray"
	// ToDestroy has been marked for that, and is kept until the provider confirms it.
	ToDestroy Role = "doomed"
)

// Sandbox is one machine.
type Sandbox struct {
	Ref
	Workspace WorkspaceName `json:"workspace,omitempty"`
	Role      Role          `json:"role"`
	Template  string        `json:"template,omitempty"`
	Meter     meter.Meter   `json:"meter"`
	// Token is that of the create that made it.
	Token string `json:"token,omitempty"`
	// Fresh means that no session has held it, so it has no files to lose.
	Fresh bool `json:"fresh,omitempty"`

	// State is what the provider last said, and Seen when that was last confirmed.
	State providers.State `json:"state"`
	Seen  Time            `json:"seen"`
	// Changed is when State or the run last changed, and Generation counts those
	// changes. An answer to a question asked in an earlier generation may be stale.
	Changed    Time `json:"changed"`
	Generation int  `json:"edition"`
	// Booting means that it has not yet been seen running, and NeverRan that it stopped before it was.
	Booting  bool `json:"booting,omitempty"`
	NeverRan bool `json:"never_ran,omitempty"`
	// ListMismatch means that a list has shown it otherwise than it is believed to be, and no check has followed.
	ListMismatch bool `json:"questioned,omitempty"`
	// Unlisted is when a list of what is running first lacked it, since the last check.
	Unlisted Time `json:"unlisted,omitempty"`
	// NeedsProbe means that a command lost touch with it, so the next one checks first.
	NeedsProbe bool `json:"doubted,omitempty"`
	// Trouble is how it has failed acquires.
	Trouble Trouble `json:"trouble,omitzero"`
	// Run is the latest run, and Ended the earlier ones that a provider's history may still speak of.
	Run   Run   `json:"run,omitzero"`
	Ended []Run `json:"ended,omitempty"`
	// Clock relates the provider's times for it to ours.
	Clock     ProviderClock `json:"clock,omitzero"`
	Rollbacks Rollbacks     `json:"rollbacks,omitzero"`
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
	// TerminatedBy is the terminate command that marked it, and Killed says that it was we who destroyed it.
	TerminatedBy string `json:"doomed_by,omitempty"`
	Killed       bool   `json:"killed,omitempty"`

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

// Awake reports whether the provider last said that it was running, or about to.
func (s *Sandbox) Awake() bool { return s.State == providers.Running || s.Booting }

// Running reports whether it should take a command now.
func (s *Sandbox) Running(now Time) bool { return s.State == providers.Running && now < s.Run.To }

// Dead reports whether it will never take a command again.
func (s *Sandbox) Dead() bool {
	return s.Role == ToDestroy || s.State == providers.Gone || s.State == providers.Broken
}

func (s *Sandbox) retire() {
	if s.Role == Current {
		s.Role = Retired
	}
}
