package store

import (
	"context"
	"slices"

	"github.com/sandmeter/sandmeter/internal/consumer/state"
	"github.com/sandmeter/sandmeter/internal/events"
)

// Listing gives the sandboxes and open sessions of a record.
func (s *Store) Listing(ctx context.Context, rec state.Change) (*events.Listing, error) {
	listing := &events.Listing{Sandboxes: rec.ListSandboxes()}
	open, costs := rec.OpenSessions()
	for i, session := range open {
		labels, err := s.Labels.Load(ctx, rec.Record, session.Labels)
		if err != nil {
			return nil, err
		}
		listing.Sessions = append(listing.Sessions, events.ListedSession{
			SessionID: session.ID, Workspace: session.Workspace.String(), Labels: events.Object(labels), Cost: *costs[i],
		})
	}
	return listing, nil
}

// Active gives the records of the users who have a sandbox awake or a session open, in no order.
// It writes nothing. unreadable hears of each record that cannot be read.
func (r *Records) Active(ctx context.Context, unreadable func(error)) ([]state.Change, error) {
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	byKey, complete := map[string]*state.Record{}, false
	err := r.Watch(ctx, Watcher{
		Begin:    func() {},
		CaughtUp: func() { complete = true; stop() },
		Knows:    func(string, uint64) bool { return false },
		Record: func(key string, record *state.Record, _ uint64, err error) {
			if byKey[key] = record; err != nil {
				unreadable(err)
			}
			if record == nil || (!slices.ContainsFunc(record.Sandboxes, (*state.Sandbox).Awake) && !slices.ContainsFunc(record.Sessions, (*state.Session).Open)) {
				delete(byKey, key)
			}
		},
	})
	if !complete {
		return nil, err
	}
	var active []state.Change
	for _, record := range byKey {
		active = append(active, r.atNow(record))
	}
	return active, nil
}
