package commands

import (
	"context"
	"encoding/json"
	"errors"
	"slices"
	"strconv"
	"time"

	"github.com/sandmeter/sandmeter/internal/consumer/state"
	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/guest"
	"github.com/sandmeter/sandmeter/internal/streams"
)

// phase is how far a command has come.
type phase string

const (
	// waiting: it has not started, and nothing that was sent for it can still start it.
	waiting phase = ""
	// starting: its start may have been sent.
	starting phase = "starting"
	// done: its result is fixed.
	done phase = "done"
)

// entry is a command's record in the journal, under its ID. It holds no command text or env.
type entry struct {
	// Hash is that of the command. It is empty while the entry only holds cancels that came first.
	Hash      string    `json:"hash,omitempty"`
	Op        events.Op `json:"op,omitempty"`
	UserID    string    `json:"user_id,omitempty"`
	SessionID string    `json:"session_id,omitempty"`
	// Origin is the message that owes the result. Any other with this ID is a repeat.
	Origin origin `json:"origin,omitzero"`
	Phase  phase  `json:"phase,omitempty"`

	// Handler is the latest to take the command up, at that many Deliveries.
	Handler    string `json:"handler,omitempty"`
	Deliveries uint64 `json:"deliveries,omitempty"`
	// Crashes counts the handlers in a row that died soon after taking it over, and Takeovers all that took it over.
	Crashes   int `json:"crashes,omitempty"`
	Takeovers int `json:"takeovers,omitempty"`

	// Attempts counts the starts, and Start is the latest.
	Attempts int   `json:"attempts,omitempty"`
	Start    start `json:"start,omitzero"`
	// Refused is a start that the provider says it did not pass on. Its next start in that
	// sandbox takes the same name, so that the sandbox runs only one of them whatever the provider did.
	Refused start `json:"refused,omitzero"`
	// Cancels are those that name this command. Only one by its own user counts.
	Cancels []cancellation `json:"cancels,omitempty"`

	// Result is dropped if it is large, once the results stream has it.
	Result json.RawMessage `json:"result,omitempty"`
	Status events.Status   `json:"status,omitempty"`
	// Unknown means that the result is outcome_unknown, so the command may still be running.
	Unknown  bool      `json:"unknown,omitempty"`
	Finished time.Time `json:"finished,omitzero"`
	// Ending is set once a background command has ended.
	Ending *ending `json:"ending,omitempty"`
}

// StoredFormat implements [streams.Formatted]. A consumer that knows only format 1 would look for a claim in
// the wrong spool, and run the command again. An entry of format 1 needs no change: its epoch names the old spool.
func (*entry) StoredFormat() int { return 2 }

// start is one attempt to run a command.
type start struct {
	// By is the one handler that may send it.
	By      string        `json:"by"`
	At      time.Time     `json:"at"`
	Sandbox state.Binding `json:"sandbox"`
	// Name is unique to the attempt, even if the command's ID is used again some day.
	Name string `json:"name"`
	Tag  string `json:"tag"`
	Root bool   `json:"root,omitempty"`
}

type cancellation struct {
	UserID string `json:"user_id"`
	ID     string `json:"id"`
}

func (s start) ref(commandID string) guest.Ref {
	return guest.Ref{ID: commandID, Attempt: s.Name, Epoch: s.Sandbox.Epoch, Root: s.Root}
}

// cancelledBy gives the ID of the first cancel that counts, or "".
func (e *entry) cancelledBy() string {
	i := slices.IndexFunc(e.Cancels, func(c cancellation) bool { return c.UserID == e.UserID })
	if i < 0 || !cancellable(e.Op) {
		return ""
	}
	return e.Cancels[i].ID
}

func cancellable(op events.Op) bool { return opTable[op].process }

// forgotten reports whether the command ended so long ago that its ID is free again.
func (e *entry) forgotten(now time.Time) bool {
	last := e.Finished
	if e.Ending != nil {
		last = e.Ending.At
	}
	return e.Phase == done && now.Sub(last) > events.Retention
}

// inBackground reports whether the command has its result, and has not been seen to end.
func (e *entry) inBackground() bool { return e.Status == events.StatusRunning && e.Ending == nil }

func (e *entry) ended() bool { return e.Phase == done && !e.inBackground() }

func (e *entry) state() events.CommandState {
	switch {
	case e.ended():
		return events.CommandEnded
	case e.Phase == waiting:
		return events.CommandNotStarted
	}
	return events.CommandRunning
}

// begin makes next the entry's attempt, and names it.
func (e *entry) begin(next start) {
	e.Attempts++
	next.Name = strconv.FormatInt(e.Origin.Stored, 36) + "-" + strconv.Itoa(e.Attempts)
	if e.Refused.Name != "" && e.Refused.Sandbox.Ref == next.Sandbox.Ref {
		next.Name, next.Sandbox = e.Refused.Name, e.Refused.Sandbox
	}
	e.Phase, e.Start, e.Refused = starting, next, start{}
}

// callOff follows a tombstone, which holds for every start of that name.
func (e *entry) callOff(attempt start) {
	if e.Phase == starting && e.Start.Name == attempt.Name {
		e.Phase, e.Start = waiting, start{}
	}
	e.settleRefusal(attempt, false)
}

// noteRefusal follows a provider's refusal, which holds only for the one request that got it.
func (e *entry) noteRefusal(attempt start) {
	if e.Phase == starting && e.Start.Name == attempt.Name && e.Start.By == attempt.By {
		e.Phase, e.Start, e.Refused = waiting, start{}, attempt
	}
}

// settleRefusal takes in whether a refused start ran all the same.
func (e *entry) settleRefusal(refused start, ran bool) {
	if e.Phase != waiting || e.Refused.Name != refused.Name {
		return
	}
	if ran {
		e.Phase, e.Start = starting, e.Refused
	}
	e.Refused = start{}
}

// Why a message does not get to handle the command that its ID names.
var (
	// Released clients know this dead letter by the words "already used".
	errDifferent = errors.New("a different command has already used this id")
	errRepeat    = errors.New("a repeat of another message")
)

// edit changes the command's entry, making it if this is the first to write.
func (h *handler) edit(ctx context.Context, edit func(*entry) error) error {
	defer h.turn(ctx)()
	stored, err := streams.ChangeFrom(ctx, h.runner.journal, h.from.ID, h.stored, func(e *entry) error {
		if e.forgotten(h.runner.Clock.Now()) && e.Origin != h.origin {
			*e = entry{}
		}
		switch {
		case e.Hash == "":
			e.Hash, e.Op, e.UserID, e.SessionID, e.Origin = h.hash, shown(h.op), h.from.UserID, h.from.SessionID, h.origin
			e.Handler, e.Deliveries = h.name, h.count
		case e.Hash != h.hash:
			return errDifferent
		case e.Origin != h.origin && e.Origin != h.orphan:
			return errRepeat
		}
		return edit(e)
	})
	if err == nil {
		h.stored = stored
	}
	return err
}

// entry is the journal's entry as last read or written; the zero entry if there is none.
func (h *handler) entry() *entry {
	if e := h.stored.Value; e != nil && (!e.forgotten(h.runner.Clock.Now()) || e.Origin == h.origin) {
		return e
	}
	return &entry{}
}

func (h *handler) refresh(ctx context.Context) (err error) {
	defer h.turn(ctx)()
	h.stored, err = streams.Read[entry](ctx, h.runner.journal, h.from.ID)
	return err
}

// errAnswered means that the result was fixed by somebody else.
var errAnswered = errors.New("already answered")

// errCancelled means that a cancel came before the start.
var errCancelled = errors.New("cancelled before it started")

// startable says why a waiting command may not start, or gives nil.
func (h *handler) startable(e *entry) error {
	within := h.command.Head().StartWithin()
	switch waited := h.runner.Clock.Since(h.storedAt()); {
	case e.Phase == done:
		return errAnswered
	case e.Phase == starting:
		return nil
	case (&entry{Op: h.op, UserID: h.from.UserID, Cancels: e.Cancels}).cancelledBy() != "":
		return errCancelled
	case waited > within && !h.row.urgent:
		return events.Errorf(events.CodeExpired, "not started within %d ms of being stored; it waited %d ms", within.Milliseconds(), waited.Milliseconds())
	}
	return nil
}

// untilExpired is how long it is until startable says that the command has expired.
func (h *handler) untilExpired() time.Duration {
	return h.runner.Clock.Until(h.storedAt().Add(h.command.Head().StartWithin() + 2*time.Millisecond))
}

// claim competes for the right to send the start, and reports whether this handler has it.
func (h *handler) claim(ctx context.Context, next start) (bool, error) {
	err := h.edit(ctx, func(e *entry) error {
		if err := h.startable(e); err != nil || e.Phase != waiting {
			return err
		}
		if e.Handler != h.name {
			return errSuperseded
		}
		next.By, next.At = h.name, h.runner.Clock.Now()
		e.begin(next)
		return nil
	})
	return err == nil && h.entry().Start.By == h.name, err
}

// unclaim follows a [guest.ErrNotStarted]. A terminal's claim in the sandbox cannot be shared by a second start.
func (h *handler) unclaim(ctx context.Context, attempt start, why error) error {
	return h.edit(ctx, func(e *entry) error {
		if h.op != events.OpTerminal && !errors.Is(why, guest.ErrCalledOff) {
			e.noteRefusal(attempt)
		} else {
			e.callOff(attempt)
		}
		return nil
	})
}
