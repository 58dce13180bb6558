package client

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/sandmeter/sandmeter/internal/events"
)

// SessionOptions are those of [Client.Acquire]. All are optional.
type SessionOptions struct {
	// ID is unique within the user, and is made up if it is empty.
	ID string
	// Provider is MIOSA or E2B, and overrides the rollout.
	Provider string
	// KeepWorkspace fails with [ErrWorkspaceUnavailable] rather than use any
	// sandbox but the one where the user last worked.
	KeepWorkspace bool
	// Budget caps the session's cost over all its sandboxes.
	Budget *Micros
	// Env applies to all the session's commands.
	Env Env
	// Labels go on the session's ledger entries, and are fixed when it opens.
	Labels         Labels
	FlagProperties FlagProperties
	// Workspace names the set of the user's files to work on, and is fixed when the session opens.
	Workspace string
	// Fresh asks for a new sandbox of today's template, with the same files.
	Fresh bool
	// Lease is how long the session outlasts its last command, from 1 second
	// to 24 hours. By default it is the deployment's SESSION_LEASE.
	Lease time.Duration
	// Tools names more programs to look for, for the sandbox's Capabilities.
	Tools []string
}

// Session is a hold on a user's sandbox. It is safe for concurrent use.
type Session struct {
	client     *Client
	userID, id string
	sandbox    *Sandbox
	expect     string
}

// Acquire opens a session on the user's sandbox, which is reused, resumed or
// created. With the ID of an open or lapsed session, it renews that one.
//
// If ctx ends first, the session may still open, and lapses by itself.
func (c *Client) Acquire(ctx context.Context, userID string, o SessionOptions) (*Session, error) {
	s := c.Session(userID, cmp.Or(o.ID, NewID()))
	result, err := c.do(ctx, &events.Acquire{
		InSession: s.inSession(), Provider: o.Provider, KeepWorkspace: o.KeepWorkspace,
		BudgetMicros: o.Budget, Env: o.Env, Labels: o.Labels, FlagProperties: o.FlagProperties,
		Workspace: o.Workspace, Fresh: o.Fresh, LeaseMS: millis(o.Lease), Tools: o.Tools,
	})
	if err != nil {
		return nil, err
	}
	s.sandbox = result.Sandbox
	return s, nil
}

// Session attaches to a session that was opened earlier. It does no I/O.
func (c *Client) Session(userID, sessionID string) *Session {
	return &Session{client: c, userID: userID, id: sessionID}
}

// ID is the session's ID.
func (s *Session) ID() string { return s.id }

// UserID is whose session this is.
func (s *Session) UserID() string { return s.userID }

// Sandbox is the one that Acquire gave, with its capabilities, or nil for an
// attached session. A session can move: each result names the sandbox that it used.
func (s *Session) Sandbox() *Sandbox { return s.sandbox }

// Expect gives the same session, whose commands run only in the sandbox with
// that identity, and otherwise fail with [ErrSandboxChanged].
func (s *Session) Expect(identity string) *Session {
	pinned := *s
	pinned.expect = identity
	return &pinned
}

// Cancel is [Client.Cancel] for the session's user.
func (s *Session) Cancel(ctx context.Context, commandID string) (CancelStatus, error) {
	return s.client.Cancel(ctx, s.userID, commandID)
}

// KeepAlive gives the session this lease, and renews it until ctx ends. Run it in a goroutine while only
// a background command or a port is in use, since neither renews a lease. If this process dies, the session lapses.
//
// It outlasts failures that may pass, and returns any other, such as [ErrSessionClosed] after a release.
func (s *Session) KeepAlive(ctx context.Context, lease time.Duration) error {
	if lease == 0 {
		return events.Errorf(events.CodeInvalidCommand, "lease_ms is required")
	}
	for {
		renewal := &events.Acquire{InSession: s.inSession(), LeaseMS: millis(lease)}
		// A renewal that waited in the queue must not reopen the session long after we have gone.
		renewal.StartWithinMS = millis(lease)
		_, err := s.client.do(ctx, renewal)
		if refusal, ok := errors.AsType[*Error](err); ok && !refusal.Retryable {
			return err
		}
		if !pause(ctx, lease/3) {
			return context.Cause(ctx)
		}
	}
}

// Port gives a URL that reaches a port in the sandbox. Every request needs its Headers.
func (s *Session) Port(ctx context.Context, port int) (*Port, error) {
	result, err := s.client.do(ctx, &events.Port{InSandbox: s.inSandbox(), Port: port})
	if err != nil {
		return nil, err
	}
	return result.Port, nil
}

// Checkpoint copies the workspace's files out of the sandbox, and returns once they are stored.
func (s *Session) Checkpoint(ctx context.Context) (*Checkpoint, error) {
	result, err := s.client.do(ctx, &events.Checkpoint{InSandbox: s.inSandbox()})
	if err != nil {
		return nil, err
	}
	return result.Checkpoint, nil
}

// Metrics samples the sandbox's load. The sample is nil if sampling failed.
func (s *Session) Metrics(ctx context.Context) (*Sample, error) {
	result, err := s.client.do(ctx, &events.Metrics{InSandbox: s.inSandbox()})
	if err != nil {
		return nil, err
	}
	return result.Metrics.Sample, nil
}

// Usage gives the cost so far, without renewing the session.
func (s *Session) Usage(ctx context.Context) (Cost, error) {
	if s.id == "" { // it would be left out, and so ask for the user's month
		return Cost{}, events.Errorf(events.CodeInvalidCommand, "session_id is required")
	}
	return costOf(s.client.do(ctx, &events.Usage{Header: s.client.header(s.userID), SessionID: s.id}))
}

// Release cancels the session's commands, closes it, and gives its cost. Files stay.
func (s *Session) Release(ctx context.Context) (Cost, error) {
	return costOf(s.client.do(ctx, &events.Release{InSession: s.inSession()}))
}

// Terminate destroys the session's sandbox with its files, and closes every session that held it.
func (s *Session) Terminate(ctx context.Context) (*Result, error) {
	return s.client.do(ctx, &events.Terminate{Header: s.client.header(s.userID), SessionID: &s.id})
}

func costOf(result *Result, err error) (Cost, error) {
	if result == nil || result.Cost == nil {
		return Cost{}, err
	}
	return *result.Cost, err
}

func (s *Session) inSession() events.InSession {
	return events.InSession{Header: s.client.header(s.userID), SessionID: s.id}
}

func (s *Session) inSandbox() events.InSandbox {
	return events.InSandbox{InSession: s.inSession(), ExpectSandbox: s.expect}
}
