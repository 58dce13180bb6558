package sessions

import (
	"context"
	"time"

	"github.com/sandmeter/sandmeter/internal/consumer/state"
	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/meter"
)

// UserCost gives a user's cost for this month. It calls no provider.
func (s *Service) UserCost(ctx context.Context, userID string) (*events.UserCost, error) {
	rec, err := s.records.Read(ctx, userID)
	if err != nil {
		return nil, err
	}
	return rec.UserCost(), nil
}

// SetLimit sets a user's monthly limit. stored is when the command entered the queue.
func (s *Service) SetLimit(ctx context.Context, c *events.SetLimit, stored time.Time) (*events.UserCost, error) {
	rec, err := s.records.Change(ctx, c.UserID, func(rec state.Change) error {
		rec.SetLimit(c.MonthlyMicros, meter.At(stored))
		return nil
	})
	if err != nil {
		return nil, err
	}
	return rec.UserCost(), nil
}

// List gives a user's sandboxes and open sessions. It calls no provider.
func (s *Service) List(ctx context.Context, userID string) (*events.Listing, error) {
	rec, err := s.records.Read(ctx, userID)
	if err != nil {
		return nil, err
	}
	return s.store.Listing(ctx, rec)
}
