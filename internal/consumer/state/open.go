package state

import (
	"slices"
	"strconv"
	"time"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/meter"
)

// Opening is an acquire command.
type Opening struct {
	SessionID, CommandID string
	// Stored is when the command entered the queue.
	Stored Time
	// Workspace is as the command gives it, which may be not at all.
	Workspace     string
	Fresh         bool
	Requested     string
	KeepWorkspace bool
	Budget        *events.Micros
	// Lease is zero if the command gives none.
	Lease         time.Duration
	Labels, Setup string
	// Archived is the session of this ID that was moved out of the record, if any.
	Archived *Session
	// Stalled means that the usage stream is not taking readings.
	Stalled bool
}

// Open opens, reopens or renews a session. It holds no sandbox until [Change.Bind].
func (rec Change) Open(o Opening) (*Session, error) {
	s := rec.Session(o.SessionID, rec.Now)
	listed := s != nil
	if !listed {
		workspace := NameWorkspace(o.Workspace)
		s = &Session{ID: o.SessionID, Workspace: workspace, Labels: o.Labels, CameFrom: rec.LastWorked(workspace)}
		if o.Archived != nil && !o.Archived.Forgotten(rec.Now) {
			*s = *o.Archived
		}
	}
	if o.Workspace != "" && NameWorkspace(o.Workspace) != s.Workspace {
		return nil, events.Errorf(events.CodeInvalidCommand, "workspace is fixed when a session opens, and that of session %s is %s; use a new session", s.ID, s.Workspace)
	}
	if err := rec.limitRefusal(); err != nil {
		return nil, err
	}
	opens := !listed || !s.Open()
	if opens {
		if err := rec.admit(s, o); err != nil {
			return nil, err
		}
	}
	if o.Fresh && o.Stored >= s.Asked {
		if err := rec.retireForFresh(s, o.CommandID); err != nil {
			return nil, err
		}
	}
	if opens {
		s.Ending, s.ClosedAt, s.Tag = "", 0, rec.newTag()
		rec.Refreshed(s)
	}
	if !listed {
		rec.Serial++
		s.Holder = meter.Holder(rec.Serial)
		rec.Sessions = append(rec.Sessions, s)
	}
	// An older acquire that is delivered late must not undo a newer one.
	if o.Stored >= s.Asked {
		s.amend(o)
	}
	if s.Exhausted && !rec.overBudget(s) {
		s.Exhausted, s.Tag = false, rec.newTag()
	}
	rec.Renew(s)
	rec.enforceBudgets()
	return s, nil
}

func (s *Session) amend(o Opening) {
	s.Asked, s.AskedBy = o.Stored, o.CommandID
	s.KeepWorkspace = s.KeepWorkspace || o.KeepWorkspace
	if o.Requested != "" {
		s.Requested = o.Requested
	}
	if o.Budget != nil {
		s.Budget = o.Budget
	}
	if o.Lease != 0 && o.Lease != s.Lease {
		s.Lease, s.Expires = o.Lease, 0 // the renewal that follows may shorten it
	}
	if o.Setup != "" {
		s.Setup = o.Setup
	}
}

func (rec Change) admit(s *Session, o Opening) error {
	open := 0
	for _, other := range rec.Sessions {
		if other.Open() {
			open++
		}
	}
	switch {
	case s.Ending == Released || s.Ending == Terminated:
		return rec.Refusal(s)
	case open >= events.MaxOpenSessions:
		return events.Errorf(events.CodeLimitExceeded, "this user has %d open sessions, which is the limit; release one", open)
	case o.Stalled || rec.backedUp():
		return events.Errorf(events.CodeLimitExceeded, "usage readings are not reaching %s, so no session opens until they do", events.StreamUsage)
	}
	return rec.admitWorkspace(s.Workspace)
}

func (rec Change) newTag() string {
	rec.Serial++
	return strconv.FormatInt(int64(rec.Now), 36) + "-" + strconv.Itoa(rec.Serial)
}

// Discard follows an acquire that failed. A session that it opened is removed, unless another acquire has taken it up.
func (rec Change) Discard(id, commandID string) {
	rec.abortFresh(commandID)
	rec.Sessions = slices.DeleteFunc(rec.Sessions, func(s *Session) bool {
		return s.ID == id && s.Open() && s.AskedBy == commandID && s.Binding.Ref == Ref{}
	})
}
