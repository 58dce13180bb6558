package standin

import (
	"cmp"
	"encoding/json"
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

func (s State) Asleep() bool { return s == StatePaused || s == StateStopped }

func (s State) Waking() bool { return s == StateStarting || s == StateResuming }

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
	// LostRuns counts the runs whose end the provider itself has no record of.
	LostRuns int `json:"lost_runs,omitempty"`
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
