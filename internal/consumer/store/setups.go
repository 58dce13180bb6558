package store

import (
	"context"

	lru "github.com/hashicorp/golang-lru/v2"

	"github.com/sandmeter/sandmeter/internal/consumer/state"
	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/streams"
)

// Setup is what an acquire gave for later use.
type Setup struct {
	Env        events.Env            `json:"env,omitempty"`
	Properties events.FlagProperties `json:"flag_properties,omitempty"`
}

// Setups holds the env and flag properties of open sessions.
type Setups struct {
	bucket *streams.Bucket
	cache  *lru.Cache[string, Setup]
}

// Save gives the key of a setup.
func (s *Setups) Save(ctx context.Context, value Setup) (string, error) {
	return saveByContent(ctx, s.bucket, "setup.", value)
}

// Load gives a session's setup.
func (s *Setups) Load(ctx context.Context, session *state.Session) (Setup, error) {
	value, found, err := loadByContent(ctx, s.bucket, s.cache, "setup.", session.Setup)
	if err == nil && !found {
		err = events.Errorf(events.CodeInternal, "the env of session %s is no longer stored; acquire it again with its env", session.ID)
	}
	return value, err
}
