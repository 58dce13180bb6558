package store

import (
	"context"
	"crypto/sha256"
	"encoding/base64"

	lru "github.com/hashicorp/golang-lru/v2"

	"github.com/sandmeter/sandmeter/internal/streams"
)

// saveByContent stores a value under a hash of its content, so a key never changes its meaning and can be cached.
func saveByContent[T any](ctx context.Context, bucket *streams.Bucket, prefix string, value T) (string, error) {
	raw, err := streams.Encode(&value)
	if err != nil {
		return "", err
	}
	sum := sha256.Sum256(raw)
	key := base64.RawURLEncoding.EncodeToString(sum[:18])
	return key, streams.Save(ctx, bucket, prefix+key, &value)
}

func loadByContent[T any](ctx context.Context, bucket *streams.Bucket, cache *lru.Cache[string, T], prefix, key string) (value T, found bool, err error) {
	if key == "" {
		return value, true, nil
	}
	if value, ok := cache.Get(key); ok {
		return value, true, nil
	}
	stored, err := streams.Load[T](ctx, bucket, prefix+key)
	if stored == nil {
		return value, false, err
	}
	cache.Add(key, *stored)
	return *stored, true, nil
}
