package state

import (
	"slices"
	"time"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/meter"
)

// Session is one agent run's hold on its user's sandbox.
type Session struct {
	ID     string       `json:"id"`
	Holder meter.Holder `json:"holder"`
	// Workspace is fixed when it opens.
	Workspace WorkspaceName `json:"workspace,omitempty"`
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

	// CameFrom is where its workspace was last worked in when it opened. Another session may move that before this one is bound.
	CameFrom Ref     `json:"came_from,omitzero"`
	Binding  Binding `json:"binding,omitzero"`
	// Binds counts the times that it was given a sandbox, the same one included.
	Binds int `json:"binds,omitempty"`
	// Costs is what readings have charged it so far, in the order of first use.
	Costs []events.SandboxCost `json:"costs,omitempty"`

	// Lease is how long it stays open without a command. Zero means SESSION_LEASE.
	Lease   time.Duration `json:"lease,omitempty"`
	Expires Time          `json:"expires"`
	Uses    []Use         `json:"uses,omitempty"`
	// Busy means that a foreground command was running when its consumer last said.
	Busy bool `json:"busy,omitempty"`
	// Background means that it has started a background command.
	Background bool     `json:"background,omitempty"`
	Terminals  []string `json:"terminals,omitempty"`
	// Exhausted means that it has reached its budget and let go of its sandbox.
	Exhausted bool `json:"exhausted,omitempty"`
	// OverLimit means the same for its user's monthly limit, until it is next given a sandbox.
	OverLimit bool   `json:"over_limit,omitempty"`
	Ending    Ending `json:"ending,omitempty"`
	ClosedAt  Time   `json:"closed_at,omitempty"`
}

// Open reports whether the session has not been closed.
func (s *Session) Open() bool { return s.Ending == "" }

// Expose records that PostHog is being told the session's arm, and reports whether that is the first time.
func (s *Session) Expose() (first bool) {
	first, s.Exposed = !s.Exposed, true
	return first
}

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

// NoSession is the answer for a session that this user does not have.
func NoSession(id string) *events.Error {
	return events.Errorf(events.CodeSessionNotFound, "this user has no session %s; acquire opens one", id)
}

// Refusal says why the session can do no work, or gives nil if it can.
func (rec Change) Refusal(s *Session) error {
	switch {
	case s.Ending == Lapsed:
		return events.Errorf(events.CodeSessionClosed, "session %s lapsed for want of commands; acquire reopens it", s.ID)
	case !s.Open():
		return events.Errorf(events.CodeSessionClosed, "session %s was %s; acquire a new session", s.ID, s.Ending)
	case s.Exhausted || rec.overBudget(s):
		return events.Errorf(events.CodeBudgetExceeded, "session %s has reached its budget of %d micros; acquire with a higher budget_micros to go on", s.ID, *s.Budget)
	}
	return rec.limitRefusal()
}

// Working finds a session that can do work, or says why there is none.
func (rec Change) Working(id string) (*Session, error) {
	s := rec.Session(id, rec.Now)
	if s == nil {
		return nil, NoSession(id)
	}
	return s, rec.Refusal(s)
}

// AddTerminal counts a terminal against the session's limit.
func (s *Session) AddTerminal(id string) error {
	if slices.Contains(s.Terminals, id) {
		return nil
	}
	if len(s.Terminals) >= events.MaxTerminals {
		return events.Errorf(events.CodeLimitExceeded, "session %s has %d terminals, which is the limit; end one", s.ID, len(s.Terminals))
	}
	s.Terminals = append(s.Terminals, id)
	return nil
}

// RemoveTerminal undoes AddTerminal.
func (s *Session) RemoveTerminal(id string) {
	s.Terminals = slices.DeleteFunc(s.Terminals, func(t string) bool { return t == id })
}
