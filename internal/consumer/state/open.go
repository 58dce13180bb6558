package state

import (
	"slices"
	"strconv"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/meter"
)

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
