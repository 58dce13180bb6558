package finance

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/ledger"
)

// CheckAdjustment reports what is wrong with a credit or charge made by hand.
func CheckAdjustment(a events.Adjustment) error {
	if repricingID.MatchString(a.ID) {
		return fmt.Errorf("IDs like %s are kept for repricing; choose another", a.ID)
	}
	if a.AmountMicros == 0 {
		return errors.New("the amount is zero, so there is nothing to post")
	}
	return a.Validate()
}

// Outcome is what came of some adjustments.
type Outcome struct {
	// Posted says for each whether it was posted now. If not, it had been posted before.
	Posted []bool
	// Foreign means that they went to a stream which is not the one that the ledger last read.
	Foreign bool
}

// Adjust posts those of the credits and charges that have not been posted before, all or none.
// If the ID of any was used for something else, it fails with [ErrIDTaken].
func Adjust(ctx context.Context, l *ledger.Ledger, stream *Stream, list ...events.Adjustment) (Outcome, error) {
	list = slices.Clone(list)
	for i := range list {
		if err := CheckAdjustment(list[i]); err != nil {
			return Outcome{}, err
		}
		list[i].Origin = events.OriginManual
	}
	for {
		outcome, err := adjustOnce(ctx, l, stream, list)
		if !errors.Is(err, ErrOvertaken) {
			return outcome, err
		}
	}
}

func adjustOnce(ctx context.Context, l *ledger.Ledger, stream *Stream, list []events.Adjustment) (Outcome, error) {
	var used usedIDs
	err := l.Read(ctx, func(snapshot *ledger.Snapshot) (err error) {
		used, err = findUsed(ctx, snapshot, stream, list)
		return err
	})
	if errors.Is(err, ledger.ErrNotMigrated) {
		used, err = findUsed(ctx, nil, stream, list)
	}
	if err != nil {
		return Outcome{}, err
	}
	before, err := used.match(list)
	if err != nil {
		return Outcome{}, err
	}
	outcome := Outcome{Foreign: used.foreign}
	var fresh []events.Adjustment
	for i, a := range list {
		if outcome.Posted = append(outcome.Posted, !before[i]); !before[i] {
			fresh = append(fresh, a)
		}
	}
	return outcome, stream.post(ctx, posting{
		after: used.after, count: len(fresh),
		each: func(send func(*nats.Msg) error) (err error) {
			for i := 0; i < len(fresh) && err == nil; i++ {
				err = sendAdjustment(send, fresh[i])
			}
			return err
		},
		overtakenBy: func(e events.Billable) bool { return e.Adjustment != nil && used.free(e.Adjustment.ID) },
	})
}

func sendAdjustment(send func(*nats.Msg) error, a events.Adjustment) error {
	return sendEvent(send, events.AdjustmentSubject(a.ID), events.NewAdjustmentEvent(a, time.Now()))
}

// AlreadyPosted says for each adjustment whether it has been posted, and fails as [Adjust]
// would if an ID is taken. Without a stream, it knows only what the ledger has settled.
func AlreadyPosted(ctx context.Context, snapshot *ledger.Snapshot, stream *Stream, list []events.Adjustment) ([]bool, error) {
	used, err := findUsed(ctx, snapshot, stream, list)
	if err != nil {
		return nil, err
	}
	return used.match(list)
}

// usedIDs is what has been posted under some IDs.
type usedIDs struct {
	// held has each of the IDs, with nil if it is free.
	held map[string]*events.Adjustment
	// after is how far the stream was read.
	after   uint64
	foreign bool
}

// findUsed asks both, since the ledger knows the IDs of streams that have been lost, and
// the stream those not yet settled. Either may be nil.
func findUsed(ctx context.Context, snapshot *ledger.Snapshot, stream *Stream, list []events.Adjustment) (usedIDs, error) {
	used := usedIDs{held: map[string]*events.Adjustment{}}
	for _, a := range list {
		if used.free(a.ID) {
			return used, fmt.Errorf("%w: %q is given twice", ErrIDTaken, a.ID)
		}
		used.held[a.ID] = nil
	}
	var state ledger.State
	if snapshot != nil {
		state = snapshot.State
		err := snapshot.AdjustmentsByID(ctx, slices.Collect(maps.Keys(used.held)), func(p ledger.Entry) error {
			used.held[p.AdjustmentID] = new(adjustmentOf(p))
			return nil
		})
		if err != nil {
			return used, err
		}
	}
	if stream == nil {
		return used, nil
	}
	reader, err := stream.unsettled(ctx, state)
	if err != nil {
		return used, err
	}
	used.foreign = reader.after != state.StreamSeq
	err = reader.read(ctx, func(e events.Billable) error {
		// The ledger takes the first under an ID.
		if a := e.Adjustment; a != nil && used.free(a.ID) {
			used.held[a.ID] = a
		}
		return nil
	})
	used.after = reader.after
	return used, err
}

// free reports whether id is one of the IDs, and unused.
func (u usedIDs) free(id string) bool {
	held, asked := u.held[id]
	return asked && held == nil
}

// maxClashesShown keeps a file that clashes throughout from filling the screen.
const maxClashesShown = 10

// match says for each adjustment whether that very one has been posted.
func (u usedIDs) match(list []events.Adjustment) (posted []bool, err error) {
	var clashes []string
	for _, a := range list {
		held := u.held[a.ID]
		if posted = append(posted, held != nil); held == nil {
			continue
		}
		if differences := compare(*held, a); differences != "" {
			clashes = append(clashes, fmt.Sprintf("adjustment %s has %s", a.ID, differences))
		}
	}
	if more := len(clashes) - maxClashesShown; more > 0 {
		clashes = append(clashes[:maxClashesShown], fmt.Sprintf("and %d more", more))
	}
	if clashes != nil {
		return nil, fmt.Errorf("%w: %s. Nothing was posted; use a new ID", ErrIDTaken, strings.Join(clashes, "; "))
	}
	return posted, nil
}

func adjustmentOf(p ledger.Entry) events.Adjustment {
	a := events.Adjustment{
		ID: p.AdjustmentID, UserID: p.UserID, AmountMicros: p.Amount, Reason: p.Reason, Origin: p.Origin,
		Provider: p.Provider, SandboxID: p.SandboxID, SessionID: p.SessionID, Labels: p.Labels,
	}
	// An adjustment that names no period is entered as for an instant.
	if p.End.After(p.Start) {
		a.From, a.To = p.Start, p.End
	}
	return a
}

// compare lists what held says where it differs from a. Who posted it does not count.
func compare(held, a events.Adjustment) string {
	var differences []string
	note := func(differs bool, format string, args ...any) {
		if differs {
			differences = append(differences, fmt.Sprintf(format, args...))
		}
	}
	note(held.UserID != a.UserID, "user %q", held.UserID)
	note(held.AmountMicros != a.AmountMicros, "amount %s", Dollars(held.AmountMicros))
	note(held.Reason != a.Reason, "reason %q", held.Reason)
	note(held.Provider != a.Provider, "provider %q", held.Provider)
	note(held.SandboxID != a.SandboxID, "sandbox %q", held.SandboxID)
	note(held.SessionID != a.SessionID, "session %q", held.SessionID)
	note(!maps.Equal(held.Labels, a.Labels), "labels %q", map[string]string(held.Labels))
	if !held.From.Equal(a.From) || !held.To.Equal(a.To) {
		note(held.From.IsZero(), "no period")
		note(!held.From.IsZero(), "a period from %s", held.From.UTC().Format(time.DateOnly))
	}
	return strings.Join(differences, ", ")
}
