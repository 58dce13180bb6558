package state

import (
	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/providers"
)

// ListSandboxes describes the user's sandboxes that still exist, in the state in which they were last seen.
func (r *Record) ListSandboxes() (listed []events.ListedSandbox) {
	for _, box := range r.Sandboxes {
		if box.State != providers.Gone {
			listed = append(listed, events.ListedSandbox{
				Provider: box.Provider, ID: box.ID, Workspace: box.Workspace.String(), State: string(box.State), Template: box.Template,
			})
		}
	}
	return listed
}

// OpenSessions gives the open sessions, and the cost of each up to now.
func (rec Change) OpenSessions() (open []*Session, costs []*events.Cost) {
	for _, s := range rec.Sessions {
		if s.Open() {
			open = append(open, s)
		}
	}
	return open, rec.costs(open)
}
