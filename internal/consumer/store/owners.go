package store

import (
	"context"
	"fmt"

	"github.com/sandmeter/sandmeter/internal/consumer/state"
	"github.com/sandmeter/sandmeter/internal/streams"
)

// Owners says who adopted each sandbox that was made elsewhere.
type Owners struct{ bucket *streams.Bucket }

// owner is who adopted a sandbox.
type owner struct {
	UserID string `json:"user_id"`
}

func ownerKey(ref state.Ref) string { return fmt.Sprintf("owner.%s.%s", ref.Provider, ref.ID) }

// Claim makes userID the owner of a sandbox that has none, and gives the owner.
func (s *Owners) Claim(ctx context.Context, ref state.Ref, userID string) (string, error) {
	stored, err := streams.Change(ctx, s.bucket, ownerKey(ref), func(o *owner) error {
		if o.UserID == "" {
			o.UserID = userID
		}
		return nil
	})
	if err != nil {
		return "", err
	}
	return stored.Value.UserID, nil
}

// Load gives who adopted a sandbox, or "".
func (s *Owners) Load(ctx context.Context, ref state.Ref) (string, error) {
	o, err := streams.Load[owner](ctx, s.bucket, ownerKey(ref))
	if o == nil {
		return "", err
	}
	return o.UserID, nil
}
