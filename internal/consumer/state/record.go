// Package state is one user's record, and every change that can be made to it.
//
// A change is a method of [Change]: it takes what happened, edits the record, and
// puts any readings into the record's outbox, with no I/O and no clock. The
// caller stores the result by compare-and-set, so a change and its charges are
// kept or lost together. A change may be tried again after a write whose fate is
// unknown, and so must do no harm the second time.
//
// Invariants:
//   - A workspace has at most one Current sandbox per provider.
//   - A session holds one sandbox for new commands, and others only for commands that
//     still run there. It holds none unless it is open.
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

// Record is all that is known of one user, apart from env and old sessions.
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
	// Workspaces has each one that has held files since it was last terminated.
	Workspaces map[WorkspaceName]*Workspace `json:"workspaces,omitempty"`
	// Format1LastWorked is only read; see [Record.Upgrade].
	Format1LastWorked Ref      `json:"last_worked,omitzero"`
	Spending          Spending `json:"spending,omitzero"`
	// LabelSets holds the labels that sessions and unsent readings name, by key, as far as there is room.
	LabelSets map[string]events.Labels `json:"label_sets,omitempty"`
	// Serial numbers sessions and their tags.
	Serial int `json:"serial,omitempty"`
	// Terminates holds the IDs of the latest terminate commands, so that one
	// delivered again spares what was made since.
	Terminates []string `json:"terminates,omitempty"`
	// Erasures are the checkpoints that those left to be deleted.
	Erasures []*Erasure `json:"erasures,omitempty"`
}

// StoredFormat is 2 so that the first release, which would drop the fields that it does not know, refuses the record.
func (*Record) StoredFormat() int { return 2 }

// Upgrade makes a record of format 1 into one of format 2.
func (r *Record) Upgrade() {
	if r.Format1LastWorked != (Ref{}) {
		r.Workspaces = map[WorkspaceName]*Workspace{DefaultWorkspace: {LastWorked: r.Format1LastWorked}}
		r.Format1LastWorked = Ref{}
	}
}

// Policy is what changes depend on besides the record.
type Policy struct {
	Rates  meter.Rates
	Traits map[string]providers.Traits
	// MonthlyLimit is for each user who has none of their own. Nil is no limit.
	MonthlyLimit *events.Micros
	// Checkpoints means that there is a store for workspaces' files.
	Checkpoints        bool
	CheckpointInterval time.Duration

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

func find[T any](items []*T, match func(*T) bool) *T {
	if i := slices.IndexFunc(items, match); i >= 0 {
		return items[i]
	}
	return nil
}

// lastN keeps a list that only grows in rare cases from outgrowing the record.
func lastN[T any](items []T, n int) []T { return items[max(0, len(items)-n):] }
