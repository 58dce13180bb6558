// Package client runs commands in Sandmeter's sandboxes from Go.
//
// It needs only subscriptions, publishes and reads of single messages, so it
// works under the permissions that Sandmeter ships for agents.
//
//   - A command is sent until JetStream acknowledges it, always as the same bytes,
//     so it runs at most once.
//   - Each byte of output is written once and in order. What a subscription misses
//     is read from the stream, and what the stream has dropped is reported.
//   - Every wait ends. When it ends without a result, the error is a [*NoResultError].
//
// A method that gives a *[Result] gives it beside the error whenever there is
// one, since a failure has a cost too.
package client

import (
	"context"
	"crypto/rand"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/sandmeter/sandmeter/internal/events"
)

const (
	// defaultGiveUpAfter covers an acquire that times out on one provider and then boots on the other.
	defaultGiveUpAfter = 3 * time.Minute
	// maxCancelWait covers a consumer's death and the takeover of its commands.
	maxCancelWait = 30 * time.Second
)

// Client sends commands over one NATS connection. It is safe for concurrent use.
type Client struct {
	nc          *nats.Conn
	giveUpAfter time.Duration
	startWithin time.Duration
	observe     func(*Result)
}

// Option changes a [Client].
type Option func(*Client)

// WithPatience sets how long a call puts up with NATS being unreachable, and
// how long it waits for a result that is overdue. The default is 3 minutes.
func WithPatience(d time.Duration) Option { return func(c *Client) { c.giveUpAfter = d } }

// WithStartWithin sets how long a command may wait for a consumer before it
// expires. The default is 5 minutes.
func WithStartWithin(d time.Duration) Option { return func(c *Client) { c.startWithin = d } }

// WithObserver has observe see every result before its caller does. That is how to learn of a move or
// a restore during a call that gives no [Result], such as an upload. It may be called from several goroutines.
func WithObserver(observe func(*Result)) Option { return func(c *Client) { c.observe = observe } }

// New does no I/O. The connection stays the caller's to close; open it with
// nats.MaxReconnects(-1) so that it outlasts a long outage.
func New(nc *nats.Conn, opts ...Option) *Client {
	c := &Client{nc: nc, giveUpAfter: defaultGiveUpAfter, observe: func(*Result) {}}
	for _, opt := range opts {
		opt(c)
	}
	return c
}

// NewID makes an ID for a command or a session.
func NewID() string { return rand.Text() }

// Cancel ends one of the user's execs or terminals. If it has not started, it never will.
func (c *Client) Cancel(ctx context.Context, userID, commandID string) (CancelStatus, error) {
	result, err := c.do(ctx, &events.Cancel{Header: c.header(userID), TargetID: commandID})
	if err != nil {
		return "", err
	}
	return result.Cancel.Status, nil
}

// Terminate destroys all the user's sandboxes at every provider, with their files.
// With [ErrTerminateIncomplete], the result's Terminated.Failed says what is left.
func (c *Client) Terminate(ctx context.Context, userID string) (*Result, error) {
	return c.do(ctx, &events.Terminate{Header: c.header(userID)})
}

// TerminateWorkspace is [Client.Terminate] for one workspace, whose checkpoints are erased too.
func (c *Client) TerminateWorkspace(ctx context.Context, userID, workspace string) (*Result, error) {
	if workspace == "" { // it would be left out, and so mean all of them
		return nil, events.Errorf(events.CodeInvalidCommand, "workspace is required")
	}
	return c.do(ctx, &events.Terminate{Header: c.header(userID), Workspace: workspace})
}

// List gives the user's sandboxes, open sessions and running commands.
func (c *Client) List(ctx context.Context, userID string) (*Listing, error) {
	result, err := c.do(ctx, &events.List{Header: c.header(userID)})
	if err != nil {
		return nil, err
	}
	return result.List, nil
}

// Usage gives what the user has spent in this UTC month, and their limit.
func (c *Client) Usage(ctx context.Context, userID string) (*UserCost, error) {
	return userCostOf(c.do(ctx, &events.Usage{Header: c.header(userID)}))
}

// SetLimit sets the most that the user may spend in a UTC month. Nil goes back to the deployment's default.
func (c *Client) SetLimit(ctx context.Context, userID string, monthly *Micros) (*UserCost, error) {
	return userCostOf(c.do(ctx, &events.SetLimit{Header: c.header(userID), MonthlyMicros: monthly}))
}

func userCostOf(result *Result, err error) (*UserCost, error) {
	if err != nil {
		return nil, err
	}
	return result.UserCost, nil
}

// Adopt makes a sandbox that was created elsewhere the user's, charging only from now.
func (c *Client) Adopt(ctx context.Context, userID, provider, sandboxID string) (*Sandbox, error) {
	result, err := c.do(ctx, &events.Adopt{Header: c.header(userID), Provider: provider, SandboxID: sandboxID})
	if err != nil {
		return nil, err
	}
	return result.Sandbox, nil
}

func (c *Client) header(userID string) events.Header {
	return events.Header{UserID: userID, StartWithinMS: millis(c.startWithin)}
}

// millis leaves out zero, and rounds up so that a short time does not become none.
func millis(d time.Duration) *int64 {
	if d == 0 {
		return nil
	}
	ms := d.Milliseconds()
	if d%time.Millisecond > 0 {
		ms++
	}
	return &ms
}
