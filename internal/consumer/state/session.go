package state

import (
	"slices"
	"strconv"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/meter"
)

// Ending is why a session closed.
type Ending string

// Only a Lapsed session can be reopened.
const (
	Released   Ending = "released"
	Lapsed     Ending = "lapsed"
	Terminated Ending = "terminated"
)

// Session is one agent run's hold on its user's sandbox.
type Session struct {
	ID     string       `json:"id"`
	Holder meter.Holder `json:"holder"`
	// Tag marks its processes in the sandbox. A tag that has been stopped starts
	// nothing more, so the session takes a new one when it may work again.
	Tag string `json:"tag"`
	// Labels and Setup are the keys of its labels, and of its env and flag properties.
	Labels     string `json:"labels,omitempty"`
	Setup      string `json:"setup,omitempty"`
	SetupSaved Time   `json:"setup_saved,omitempty"`

	Requested     string         `json:"requested,omitempty"`
	KeepWorkspace bool           `json:"keep_workspace,omitempty"`
	Budget        *events.Micros `json:"budget,omitempty"`
	// Asked is when its latest acquire was stored, and AskedBy that command's ID.
	Asked   Time   `json:"asked"`
	AskedBy string `json:"asked_by"`
	// Exposed means that PostHog has been told its arm of the rollout.
	Exposed bool `json:"exposed,omitempty"`

	// CameFrom is where the user last worked when it opened. Another session may move the user before this one is bound.
	CameFrom Ref     `json:"came_from,omitzero"`
	Binding  Binding `json:"binding,omitzero"`
	// Binds counts the times that it was given a sandbox, the same one included.
	Binds int `json:"binds,omitempty"`
	// Costs is what readings have charged it so far, in the order of first use.
	Costs []events.SandboxCost `json:"costs,omitempty"`

	Expires Time `json:"expires"`
	// Busy means that a foreground command was running when its consumer last said.
	Busy bool `json:"busy,omitempty"`
	// Background means that it has started a background command.
	Background bool     `json:"background,omitempty"`
	Terminals  []string `json:"terminals,omitempty"`
	// Exhausted means that it has reached its budget and let go of its sandbox.
	Exhausted bool   `json:"exhausted,omitempty"`
	Ending    Ending `json:"ending,omitempty"`
	ClosedAt  Time   `json:"closed_at,omitempty"`
}

// Binding is the sandbox that a session uses or last used, and how it came by it.
type Binding struct {
	Ref
	Boot         events.Boot            `json:"boot"`
	Reason       events.SelectionReason `json:"reason"`
	FallbackFrom string                 `json:"fallback_from,omitempty"`
	LeftBehind   Ref                    `json:"left_behind,omitzero"`
	// Epoch identifies the sandbox's record of started commands.
	Epoch string `json:"epoch"`
}

// Describe gives the sandbox field of a result, or nil if there is no sandbox.
func (b Binding) Describe() *events.Sandbox {
	if b.Ref == (Ref{}) {
		return nil
	}
	return &events.Sandbox{
		Provider: b.Provider, ID: b.ID, Identity: b.String(), Boot: b.Boot,
		SelectionReason: b.Reason, FallbackFrom: b.FallbackFrom, LeftBehind: b.LeftBehind.String(),
	}
}

// Open reports whether the session has not been closed.
func (s *Session) Open() bool { return s.Ending == "" }

// Forgotten reports whether the session closed so long ago that its ID is free again.
func (s *Session) Forgotten(now Time) bool {
	return !s.Open() && now > s.ClosedAt.Add(events.Retention)
}

// Session finds a session by ID, or gives nil.
func (r *Record) Session(id string, now Time) *Session {
	return find(r.Sessions, func(s *Session) bool { return s.ID == id && !s.Forgotten(now) })
}

func (r *Record) holder(h meter.Holder) *Session {
	return find(r.Sessions, func(s *Session) bool { return s.Holder == h })
}

// Held gives the sandbox that the session holds, or nil.
func (r *Record) Held(s *Session) *Sandbox {
	if box := r.Sandbox(s.Binding.Ref); box != nil && box.Meter.Held(s.Holder) {
		return box
	}
	return nil
}

// NoSession is the answer for a session that this user does not have.
func NoSession(id string) *events.Error {
	return events.Errorf(events.CodeSessionNotFound, "this user has no session %s; acquire opens one", id)
}

// Refusal says why the session can do no work, or gives nil if it can.
func (t Change) Refusal(s *Session) error {
	switch {
	case s.Ending == Lapsed:
		return events.Errorf(events.CodeSessionClosed, "session %s lapsed for want of commands; acquire reopens it", s.ID)
	case !s.Open():
		return events.Errorf(events.CodeSessionClosed, "session %s was %s; acquire a new session", s.ID, s.Ending)
	case s.Exhausted || t.overBudget(s):
		return events.Errorf(events.CodeBudgetExceeded, "session %s has reached its budget of %d micros; acquire with a higher budget_micros to go on", s.ID, *s.Budget)
	}
	return nil
}

// Working finds a session that can do work, or says why there is none.
func (t Change) Working(id string) (*Session, error) {
	s := t.Session(id, t.Now)
	if s == nil {
		return nil, NoSession(id)
	}
	return s, t.Refusal(s)
}

// Opening is an acquire command.
type Opening struct {
	SessionID, CommandID string
	// Stored is when the command entered the queue.
	Stored        Time
	Requested     string
	KeepWorkspace bool
	Budget        *events.Micros
	Labels, Setup string
	// Archived is the session of this ID that was moved out of the record, if any.
	Archived *Session
	// Stalled means that the usage stream is not taking readings.
	Stalled bool
}

// Open opens, reopens or renews a session. It holds no sandbox until [Change.Bind].
func (t Change) Open(o Opening) (*Session, error) {
	s := t.Session(o.SessionID, t.Now)
	listed := s != nil
	if !listed {
		s = &Session{ID: o.SessionID, Labels: o.Labels, CameFrom: t.LastWorked}
		if o.Archived != nil && !o.Archived.Forgotten(t.Now) {
			*s = *o.Archived
		}
	}
	if !listed || !s.Open() {
		if err := t.admit(s, o); err != nil {
			return nil, err
		}
		s.Ending, s.ClosedAt, s.Tag = "", 0, t.newTag()
	}
	if !listed {
		t.Serial++
		s.Holder = meter.Holder(t.Serial)
		t.Sessions = append(t.Sessions, s)
	}
	// An older acquire that is delivered late must not undo a newer one.
	if o.Stored >= s.Asked {
		s.amend(o, t.Now)
	}
	if s.Exhausted && !t.overBudget(s) {
		s.Exhausted, s.Tag = false, t.newTag()
	}
	t.Renew(s)
	t.enforceBudgets()
	return s, nil
}

func (s *Session) amend(o Opening, now Time) {
	s.Asked, s.AskedBy = o.Stored, o.CommandID
	s.KeepWorkspace = s.KeepWorkspace || o.KeepWorkspace
	if o.Requested != "" {
		s.Requested = o.Requested
	}
	if o.Budget != nil {
		s.Budget = o.Budget
	}
	if o.Setup != "" {
		s.Setup, s.SetupSaved = o.Setup, now
	}
}

func (t Change) admit(s *Session, o Opening) error {
	open := 0
	for _, other := range t.Sessions {
		if other.Open() {
			open++
		}
	}
	switch {
	case s.Ending == Released || s.Ending == Terminated:
		return t.Refusal(s)
	case open >= events.MaxOpenSessions:
		return events.Errorf(events.CodeLimitExceeded, "this user has %d open sessions, which is the limit; release one", open)
	case o.Stalled || t.backedUp():
		return events.Errorf(events.CodeLimitExceeded, "usage readings are not reaching %s, so no session opens until they do", events.StreamUsage)
	}
	return nil
}

func (t Change) newTag() string {
	t.Serial++
	return strconv.FormatInt(int64(t.Now), 36) + "-" + strconv.Itoa(t.Serial)
}

// Discard removes a session whose opening acquire failed, unless another acquire has taken it up.
func (t Change) Discard(id, commandID string) {
	t.Sessions = slices.DeleteFunc(t.Sessions, func(s *Session) bool {
		return s.ID == id && s.Open() && s.AskedBy == commandID && s.Binding.Ref == Ref{}
	})
}
