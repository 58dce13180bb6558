package mcpserver

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/sandmeter/sandmeter/client"
	"github.com/sandmeter/sandmeter/internal/events"
)

// lease is how long a sandbox is paid for after the last tool call, or after this process is killed.
const lease = 5 * time.Minute

// hold is the server's session. A host may stay open for days, so the session is
// opened when a tool needs it, is left to lapse, and is then followed by another.
type hold struct {
	client  *client.Client
	userID  string
	options client.SessionOptions
	// turn is taken to open a session, so that tools called together share one.
	turn chan struct{}

	mu sync.Mutex
	// id is that of the latest session that was asked for, and open is set once it was granted.
	id   string
	open *client.Session
	// costs has the latest known cost of each session.
	costs map[string]client.Cost
}

// use calls do with an open session. A command that a closed session refuses has not run, so do is then called with a new one.
func (h *hold) use(ctx context.Context, do func(*client.Session) error) error {
	session, err := h.session(ctx, nil)
	if err != nil {
		return err
	}
	if err = do(session); !errors.Is(err, client.ErrSessionClosed) && !errors.Is(err, client.ErrSessionNotFound) {
		return err
	}
	if session, err = h.session(ctx, session); err != nil {
		return err
	}
	return do(session)
}

// session gives the open session, after replacing it if it is the closed one.
func (h *hold) session(ctx context.Context, closed *client.Session) (*client.Session, error) {
	select {
	case h.turn <- struct{}{}:
		defer func() { <-h.turn }()
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
	id, open := h.latest()
	if open != nil && open != closed {
		return open, nil
	}
	if _, err := h.cost(ctx); err != nil {
		return nil, err
	}
	// An acquire that was given up on may have opened its session all the same, so its ID is used again.
	if id == "" || open != nil {
		id = client.NewID()
	}
	h.setLatest(id, nil)
	options := h.options
	options.ID, options.Lease = id, lease
	if options.Budget != nil {
		if options.Budget = new(*options.Budget - h.total(id).TotalMicros); *options.Budget <= 0 {
			return nil, events.Errorf(events.CodeBudgetExceeded, "the budget of $%s is spent", h.options.Budget.USD())
		}
	}
	open, err := h.client.Acquire(ctx, h.userID, options)
	if errors.Is(err, client.ErrSessionClosed) {
		id = ""
	}
	h.setLatest(id, open)
	return open, err
}

func (h *hold) latest() (id string, open *client.Session) {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.id, h.open
}

func (h *hold) setLatest(id string, open *client.Session) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.id, h.open = id, open
}

// observe notes costs as they pass, since a closed session's can be asked for only for a day.
func (h *hold) observe(result *client.Result) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if result.Cost == nil || result.SessionID == "" || result.Cost.TotalMicros < h.costs[result.SessionID].TotalMicros {
		return
	}
	if h.costs == nil {
		h.costs = map[string]client.Cost{}
	}
	h.costs[result.SessionID] = *result.Cost
}

// total adds up the known costs of all sessions but one.
func (h *hold) total(except string) (total client.Cost) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for id, cost := range h.costs {
		if id != except {
			total.TotalMicros, total.BySandbox = total.TotalMicros+cost.TotalMicros, slices.Concat(total.BySandbox, cost.BySandbox)
		}
	}
	return total
}

// cost gives the cost of all sessions up to now.
func (h *hold) cost(ctx context.Context) (client.Cost, error) {
	return h.totalAfter(ctx, (*client.Session).Usage)
}

func (h *hold) release(ctx context.Context) (client.Cost, error) {
	return h.totalAfter(ctx, (*client.Session).Release)
}

// totalAfter sends the latest session a command whose result has its cost.
func (h *hold) totalAfter(ctx context.Context, send func(*client.Session, context.Context) (client.Cost, error)) (client.Cost, error) {
	if id, _ := h.latest(); id != "" {
		_, err := send(h.client.Session(h.userID, id), ctx)
		if err != nil && !errors.Is(err, client.ErrSessionNotFound) && !errors.Is(err, client.ErrSessionClosed) {
			return client.Cost{}, err
		}
	}
	return h.total(""), nil
}
