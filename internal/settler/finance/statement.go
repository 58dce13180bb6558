package finance

import (
	"context"
	"errors"

	"github.com/sandmeter/sandmeter/internal/ledger"
)

// ErrInOpening means that a month came before the first close, and so has no statement.
var ErrInOpening = errors.New("the month came before the first close, and has no statement")

// FindStatement gives a month's statement if it is closed, or else says whether it is in the opening.
func FindStatement(ctx context.Context, snapshot *ledger.Snapshot, month Period) (closed *ledger.Statement, inOpening bool, err error) {
	all, err := snapshot.Statements(ctx)
	for _, s := range all {
		if s.Month.Equal(month.Start) {
			return &s, false, nil
		}
	}
	return nil, len(all) > 0 && month.Start.Before(all[0].Month), err
}
