package store

import (
	"context"

	lru "github.com/hashicorp/golang-lru/v2"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/streams"
)

// Labels holds the label sets of sessions.
type Labels struct {
	bucket *streams.Bucket
	cache  *lru.Cache[string, events.Labels]
}

// Save gives the key of a label set, which is "" for an empty one.
func (s *Labels) Save(ctx context.Context, labels events.Labels) (string, error) {
	if len(labels) == 0 {
		return "", nil
	}
	return saveByContent(ctx, s.bucket, "labels.", labels)
}

// Load gives no labels if they are lost: a charge must not wait for them.
func (s *Labels) Load(ctx context.Context, key string) (events.Labels, error) {
	labels, _, err := loadByContent(ctx, s.bucket, s.cache, "labels.", key)
	return labels, err
}
