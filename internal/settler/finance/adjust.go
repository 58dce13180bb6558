package finance

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"strings"
	"time"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/ledger"
)

// CheckAdjustment reports what is wrong with a credit or charge made by hand.
func CheckAdjustment(a events.Adjustment) error {
	if repricingID.MatchString(a.ID) {
		return fmt.Errorf("IDs like %s are kept for repricing; choose another", a.ID)
	}
	if a.AmountMicros == 0 {
		return errors.New("--usd is zero, so there is nothing to post")
	}
	return a.Validate()
}

// Outcome is what came of an adjustment.
type Outcome struct {
	// Posted is false if it had been posted before.
	Posted bool
	// NewUser means that the ledger had no entry for the user, whose ID may be mistyped.
	NewUser bool
	// Foreign means that it went to a stream which is not the one that the ledger last read.
	Foreign bool
}

// Adjust posts a credit or charge, unless it has been posted before. If its ID
// was used for anything else, it fails with [ErrIDTaken].
func Adjust(ctx context.Context, l *ledger.Ledger, stream *Stream, a events.Adjustment) (Outcome, error) {
	if err := CheckAdjustment(a); err != nil {
		return Outcome{}, err
	}
	a.Origin = events.OriginManual
	// The ledger knows the IDs of streams that have been lost, and the stream those not yet settled.
	var held *events.Adjustment
	var known, foreign bool
	err := l.Read(ctx, func(books *ledger.Books) (err error) {
		if known, err = books.HasUser(ctx, a.UserID); err != nil {
			return err
		}
		settled, err := stream.settledTo(ctx, books.Standing)
		if err != nil {
			return err
		}
		foreign = settled != books.Standing.StreamSeq
		entry, err := books.Adjustment(ctx, a.ID)
		if err == nil {
			held = new(adjustmentOf(entry))
		}
		return err
	})
	if errors.Is(err, ledger.ErrNoAdjustment) || errors.Is(err, ledger.ErrNotMigrated) {
		held, err = stream.post(ctx, a)
	}
	if err != nil {
		return Outcome{}, err
	}
	if held == nil {
		return Outcome{Posted: true, NewUser: !known, Foreign: foreign}, nil
	}
	if differences := compare(*held, a); differences != "" {
		return Outcome{}, fmt.Errorf("%w: adjustment %s has %s. Nothing was posted; use a new --id", ErrIDTaken, a.ID, differences)
	}
	return Outcome{}, nil
}

func adjustmentOf(p ledger.Posting) events.Adjustment {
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

// compare lists what held says where it differs from a.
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
