package streams

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"

	"github.com/sandmeter/sandmeter/internal/events"
)

// Format is the version of every KV value that this release writes.
const Format = 1

// versioned is how a value is stored.
type versioned[T any] struct {
	Version int `json:"v"`
	Data    *T  `json:"data"`
}

// Encode gives a value's stored form.
func Encode[T any](value *T) ([]byte, error) { return events.Marshal(versioned[T]{Format, value}) }

// Decode reads a stored value. An empty one gives nil.
func Decode[T any](raw []byte) (*T, error) {
	if len(raw) == 0 {
		return nil, nil
	}
	var v versioned[T]
	err := json.Unmarshal(raw, &v)
	switch {
	case v.Version > Format:
		return nil, fmt.Errorf("a stored value has format %d and this release reads up to %d; run the newer release", v.Version, Format)
	case err != nil:
		return nil, fmt.Errorf("a stored value is damaged: %w", err)
	case v.Data == nil:
		return nil, errors.New("a stored value is damaged: it has no data")
	}
	return v.Data, nil
}

// Load reads a key, waiting out any trouble with NATS. A key that is absent gives nil.
func Load[T any](ctx context.Context, b *Bucket, key string) (*T, error) {
	return Insist(ctx, func() (*T, error) {
		raw, _, err := b.Get(ctx, key)
		if err != nil {
			return nil, err
		}
		value, err := Decode[T](raw)
		return value, Fatal(err)
	})
}

// Save writes a key whatever it holds, waiting out any trouble with NATS.
func Save[T any](ctx context.Context, b *Bucket, key string, value *T) error {
	raw, err := Encode(value)
	if err != nil {
		return err
	}
	return InsistOn(ctx, func() error { return b.Put(ctx, key, raw) })
}

// Stored is a value as a bucket holds it.
type Stored[T any] struct {
	Value    *T
	Raw      []byte
	Revision uint64
}

// Change reads a key, lets edit change its value, and writes it back by
// compare-and-set, starting over until that succeeds. An absent key starts as
// the zero value. Nothing is written if edit changes nothing or fails.
//
// A write whose answer is lost may have been applied, so edit can meet its own work.
func Change[T any](ctx context.Context, b *Bucket, key string, edit func(*T) error) (Stored[T], error) {
	return Insist(ctx, func() (none Stored[T], _ error) {
		before, revision, err := b.Get(ctx, key)
		if err != nil {
			return none, err
		}
		value, err := Decode[T](before)
		if value == nil && err == nil {
			value = new(T)
			before, err = Encode(value)
		}
		if err == nil {
			err = edit(value)
		}
		if err != nil {
			return none, Fatal(err)
		}
		after, err := Encode(value)
		if err != nil {
			return none, Fatal(err)
		}
		if string(after) != string(before) {
			revision, err = b.Swap(ctx, key, after, revision)
		}
		return Stored[T]{value, after, revision}, err
	})
}
