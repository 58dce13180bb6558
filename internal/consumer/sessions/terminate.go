package sessions

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"

	"golang.org/x/sync/errgroup"

	"github.com/sandmeter/sandmeter/internal/consumer/sandboxes"
	"github.com/sandmeter/sandmeter/internal/consumer/state"
	"github.com/sandmeter/sandmeter/internal/consumer/store"
	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/providers"
)

// Terminate destroys a session's sandbox, a workspace's, or all of a user's. What it fails to
// destroy stays metered, and is tried again in the background.
func (s *Service) Terminate(ctx context.Context, c *events.Terminate) (*events.Terminated, error) {
	var scope state.Scope
	if c.SessionID == nil && c.Workspace != "" {
		scope.Workspace = new(state.NameWorkspace(c.Workspace))
	}
	if c.SessionID != nil {
		_, session, err := s.find(ctx, c.UserID, *c.SessionID)
		if err != nil {
			return nil, err
		}
		if scope.Sandbox = session.Binding.Ref; scope.Sandbox == (state.Ref{}) {
			return &events.Terminated{Failed: []events.TerminateFailure{}}, s.Release(ctx, c.UserID, session.ID)
		}
		if session.Ending == state.Lapsed {
			// Only open sessions are closed below, and this one could be reopened.
			if err := s.Release(ctx, c.UserID, session.ID); err != nil {
				return nil, err
			}
		}
	}
	rec, err := s.records.Change(ctx, c.UserID, func(rec state.Change) error {
		rec.Terminate(c.ID, scope)
		return nil
	})
	if err != nil {
		return nil, err
	}

	// Each provider is dealt with on its own, so that one's failure or slowness skips nothing at the other.
	t := &termination{records: s.records, pools: s.pools, policy: s.policy, command: c, failures: map[state.Ref]error{}}
	var wg sync.WaitGroup
	for _, pool := range s.pools {
		wg.Go(func() { t.destroyAll(ctx, pool, rec.Record, &state.Record{}) })
		if scope.All() {
			wg.Go(func() { t.destroyUnrecorded(ctx, pool, rec.Record) })
		}
	}
	eraseErr := s.eraseSetups(ctx, c.UserID, rec, scope)
	storeErr := s.workspaces.Erase(ctx, rec.Record, c.ID)
	wg.Wait()
	if eraseErr != nil {
		return nil, eraseErr
	}
	if rec, err = s.records.Read(ctx, c.UserID); err != nil {
		return nil, err
	}
	out := t.tally(rec.Record, scope.Sandbox)
	if storeErr != nil {
		out.Failed = append(out.Failed, events.TerminateFailure{Provider: "workspace_store", Message: "the checkpoints are not erased yet: " + storeErr.Error()})
	}
	return out, nil
}

// eraseSetups removes the env of the sessions that a terminate closed. That of all a user has takes lapsed sessions' too.
func (s *Service) eraseSetups(ctx context.Context, userID string, rec state.Change, scope state.Scope) error {
	for _, session := range rec.Sessions {
		if session.Ending == state.Terminated {
			if err := s.store.Setups.Erase(ctx, session); err != nil {
				return err
			}
		}
	}
	if !scope.All() {
		return nil
	}
	return s.store.Setups.EraseUser(ctx, userID, rec)
}

type termination struct {
	records *store.Records
	pools   sandboxes.Pools
	policy  *state.Policy
	command *events.Terminate

	mu sync.Mutex
	// failures has an empty ID for a provider that could not list.
	failures map[state.Ref]error
}

func (t *termination) fail(ref state.Ref, err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.failures[ref] = err
}

// destroyAll destroys what the command has marked at one provider, apart from what it had marked in an earlier record.
func (t *termination) destroyAll(ctx context.Context, pool *sandboxes.Pool, record, earlier *state.Record) {
	marked := func(box *state.Sandbox) bool { return box != nil && box.TerminatedBy == t.command.ID }
	var group errgroup.Group
	group.SetLimit(8)
	for _, box := range record.Sandboxes {
		if box.Provider != pool.Name() || box.State == providers.Gone || !marked(box) || marked(earlier.Sandbox(box.Ref)) {
			continue
		}
		group.Go(func() error {
			if err := pool.Destroy(ctx, t.command.UserID, box); err != nil {
				t.fail(box.Ref, err)
			}
			return nil
		})
	}
	_ = group.Wait() // failures are collected above
}

// destroyUnrecorded finds what bears this user's mark and was not in the record:
// a create that landed late, or a sandbox whose record was lost. It is recorded
// and metered first. Only here, on the user's explicit word, is such a one destroyed.
//
// It runs on every delivery, since an earlier one may have died before its list came.
// A sweep may have recorded the sandbox as a stray by then.
func (t *termination) destroyUnrecorded(ctx context.Context, pool *sandboxes.Pool, before *state.Record) {
	callCtx, cancel := context.WithTimeout(ctx, t.policy.ClaimFor(state.Destroy))
	defer cancel()
	userID := t.command.UserID
	var found []state.Observation
	err := pool.ListUser(callCtx, userID, func(seen providers.Sandbox) {
		if box := before.Sandbox(pool.Ref(seen.ID)); box == nil || box.Role == state.Stray {
			found = append(found, pool.Observation(seen, 0, false))
		}
	})
	if err != nil {
		t.fail(state.Ref{Provider: pool.Name()}, err)
	}
	if found == nil {
		return
	}
	rec, err := t.records.Change(ctx, userID, func(rec state.Change) error {
		for _, observation := range found {
			// One that has become current belongs to a session that opened after the terminate.
			if box := rec.Discover(pool.Name(), observation); box.Role == state.Stray || box.Role == state.ToDestroy {
				rec.MarkForDestroy(box, t.command.ID)
			}
		}
		return nil
	})
	if err != nil {
		t.fail(state.Ref{Provider: pool.Name()}, err)
		return
	}
	t.destroyAll(ctx, pool, rec.Record, before)
}

func (t *termination) tally(record *state.Record, only state.Ref) *events.Terminated {
	out := &events.Terminated{Failed: []events.TerminateFailure{}}
	for _, box := range record.Sandboxes {
		failure, tried := t.failures[box.Ref]
		if box.TerminatedBy != t.command.ID && !tried {
			continue
		}
		out.Total++
		switch {
		case box.State != providers.Gone:
			if t.pools[box.Provider] == nil {
				failure = errUnconfigured
			}
			failure = cmp.Or(failure, errors.New("it is still being destroyed"))
			out.Failed = append(out.Failed, events.TerminateFailure{Provider: box.Provider, SandboxID: box.ID, Message: failure.Error()})
		case box.Killed:
			out.Killed++
		default:
			out.AlreadyGone++
		}
	}
	if only != (state.Ref{}) && out.Total == 0 {
		out.Total, out.AlreadyGone = 1, 1
	}
	// A list that failed is no proof that nothing is left.
	for ref, err := range t.failures {
		if ref.ID == "" && !slices.ContainsFunc(out.Failed, func(f events.TerminateFailure) bool { return f.Provider == ref.Provider }) {
			out.Failed = append(out.Failed, events.TerminateFailure{Provider: ref.Provider, Message: "could not look for other sandboxes: " + err.Error()})
		}
	}
	return out
}
