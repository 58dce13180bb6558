package events

import (
	"strconv"
	"time"
)

// The CloudEvents types in the usage stream. The suffix is the format's version.
const (
	TypeUsage      = "sandbox.usage.v1"
	TypeAdjustment = "sandbox.adjustment.v1"
	TypeClose      = "sandbox.close.v1"
	TypeAcceptance = "sandbox.acceptance.v1"
	TypeCommit     = "sandbox.commit.v1"
)

// Envelope holds the CloudEvents 1.0 attributes of an event in the usage stream.
type Envelope struct {
	SpecVersion string    `json:"specversion"`
	Type        string    `json:"type"`
	Source      string    `json:"source"`
	ID          string    `json:"id"`
	Time        time.Time `json:"time"`
	// Subject is the user's ID.
	Subject string `json:"subject"`
}

// UsageEvent carries one reading.
type UsageEvent struct {
	Envelope
	Data Reading `json:"data"`
}

// NewUsageEvent wraps a reading that was taken at the given time.
func NewUsageEvent(r Reading, taken time.Time) UsageEvent {
	return UsageEvent{
		Envelope: Envelope{
			SpecVersion: "1.0",
			Type:        TypeUsage,
			Source:      "sandmeter/" + r.Provider,
			ID:          r.SandboxID + ":" + strconv.FormatInt(r.Seq, 10),
			Time:        taken.UTC(),
			Subject:     r.UserID,
		},
		Data: r,
	}
}

// State is a sandbox's state in a reading.
type State string

// The states.
const (
	StateRunning   State = "running"
	StatePaused    State = "paused"
	StateDestroyed State = "destroyed"
)

// Reading is a stretch of one sandbox's life, its cost, and who held it.
type Reading struct {
	Provider  string `json:"provider"`
	SandboxID string `json:"sandbox_id"`
	// Seq counts from 1 for each sandbox.
	Seq    int64  `json:"seq"`
	UserID string `json:"user_id"`
	// State is as of To. In a correction or true-up it is the latest state.
	State State `json:"state"`
	// From and To fall in one UTC day; To may be its end.
	From     time.Time `json:"from"`
	To       time.Time `json:"to"`
	VCPUs    int       `json:"vcpus"`
	MemoryMB int       `json:"memory_mb"`
	// USDPerHour is the whole sandbox's rate, as an exact decimal.
	USDPerHour string  `json:"usd_per_hour"`
	Entries    []Entry `json:"entries"`
	// TotalRunningMS is the sandbox's, up to and including this reading.
	TotalRunningMS int64 `json:"total_running_ms"`
	// TotalMicros is the sandbox's, up to and including this reading.
	TotalMicros Micros `json:"total_micros"`
	// ReportedMicros is the provider's own latest figure, or null if it has given none.
	ReportedMicros *Micros `json:"reported_micros"`
}

// Kind is what an entry charges for.
type Kind string

// The kinds of entry.
const (
	// KindCompute is a session's share of running time.
	KindCompute Kind = "compute"
	// KindIdle is running time that no session held.
	KindIdle Kind = "idle"
	// KindCorrection is signed time and money for a period that was metered wrongly.
	KindCorrection Kind = "correction"
	// KindTrueUp is money only. It lifts our total to the provider's, and is
	// negative when time found later takes its place.
	KindTrueUp Kind = "true_up"
	// KindAdjustment is finance's credit or charge. No reading holds one.
	KindAdjustment Kind = "adjustment"
)

// Entry is one line of a reading.
type Entry struct {
	Kind         Kind   `json:"kind"`
	SessionID    string `json:"session_id,omitempty"`
	RunningMS    int64  `json:"running_ms"`
	AmountMicros Micros `json:"amount_micros"`
	Labels       Labels `json:"labels,omitempty"`
}
