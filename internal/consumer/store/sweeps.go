package store

import (
	"context"

	"github.com/sandmeter/sandmeter/internal/consumer/state"
	"github.com/sandmeter/sandmeter/internal/streams"
)

// Sweep is the consumers' shared record of one provider's sweeps. A sweep
// lists all that is running and holds it against the records, so its cost does
// not depend on how many sandboxes are paused.
type Sweep struct {
	// Due is when the next sweep starts or, during one, when the claim of By ends.
	Due state.Time `json:"due"`
	By  string     `json:"by,omitempty"`
	// Swept is when the last complete list began, and HistoryRead the same for the provider's history.
	Swept       state.Time `json:"swept,omitempty"`
	HistoryRead state.Time `json:"recalled,omitempty"`
	// Failing means that the last list failed.
	Failing bool `json:"failing,omitempty"`
}

// Sweeps holds each provider's Sweep.
type Sweeps struct{ bucket *streams.Bucket }

// Change applies edit by compare-and-set, and gives the outcome.
func (s *Sweeps) Change(ctx context.Context, provider string, edit func(*Sweep)) (*Sweep, error) {
	stored, err := streams.Change(ctx, s.bucket, "sweep."+provider, func(sweep *Sweep) error {
		edit(sweep)
		return nil
	})
	return stored.Value, err
}
