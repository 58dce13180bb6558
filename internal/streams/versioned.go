package streams

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"

	"github.com/sandmeter/sandmeter/internal/events"
)

// Formatted is a stored type whose format is no longer 1. A release that knows only earlier formats refuses its values.
type Formatted interface{ StoredFormat() int }

// Upgrader is a stored type whose values need more than decoding when they are of an earlier format.
type Upgrader interface{ Upgrade() }

// formatOf is the format in which T is written, and the highest in which it is read.
func formatOf[T any]() int {
	if f, ok := any(new(T)).(Formatted); ok {
		return f.StoredFormat()
	}
	return 1
}

// Prefix starts the stored form of every T that this release writes.
func Prefix[T any]() []byte { return fmt.Appendf(nil, `{"v":%d,"data":`, formatOf[T]()) }

// versioned is how a value is stored.
type versioned[T any] struct {
	Version int `json:"v"`
	Data    *T  `json:"data"`
}

// Encode gives a value's stored form.
func Encode[T any](value *T) ([]byte, error) {
	return events.Marshal(versioned[T]{Version: formatOf[T](), Data: value})
}

// Decode reads a stored value. An empty one gives nil.
func Decode[T any](raw []byte) (*T, error) {
	if len(raw) == 0 {
		return nil, nil
	}
	var v versioned[T]
	err := json.Unmarshal(raw, &v)
	switch {
	case v.Version > formatOf[T]():
		return nil, fmt.Errorf("a stored value has format %d and this release reads up to %d; run the newer release", v.Version, formatOf[T]())
	case err != nil:
		return nil, fmt.Errorf("a stored value is damaged: %w", err)
	case v.Data == nil:
		return nil, errors.New("a stored value is damaged: it has no data")
	}
	if old, ok := any(v.Data).(Upgrader); ok && v.Version < formatOf[T]() {
		old.Upgrade()
	}
	return v.Data, nil
}

// Stored is a value as a bucket holds it. Raw is empty and Value nil if the key is absent.
type Stored[T any] struct {
	Value    *T
	Raw      []byte
	Revision uint64
}

// Read reads a key, waiting out any trouble with NATS.
func Read[T any](ctx context.Context, b *Bucket, key string) (Stored[T], error) {
	return RetryForever(ctx, func() (s Stored[T], err error) {
		if s.Raw, s.Revision, err = b.Get(ctx, key); err != nil {
			return s, err
		}
		s.Value, err = Decode[T](s.Raw)
		return s, Fatal(err)
	})
}

// Load is [Read] for the value alone.
func Load[T any](ctx context.Context, b *Bucket, key string) (*T, error) {
	stored, err := Read[T](ctx, b, key)
	return stored.Value, err
}

// Save writes a key whatever it holds, waiting out any trouble with NATS.
func Save[T any](ctx context.Context, b *Bucket, key string, value *T) error {
	raw, err := Encode(value)
	if err != nil {
		return err
	}
	return RetryForeverErr(ctx, func() error { return b.Put(ctx, key, raw) })
}

// Change reads a key, lets edit change its value, and writes it back by
// compare-and-set, starting over until that succeeds. An absent key starts as
// the zero value. Nothing is written if edit changes nothing or fails.
//
// A write whose answer is lost may have been applied, so edit can meet its own work.
func Change[T any](ctx context.Context, b *Bucket, key string, edit func(*T) error) (Stored[T], error) {
	return RetryForever(ctx, func() (s Stored[T], err error) {
		if s.Raw, s.Revision, err = b.Get(ctx, key); err != nil {
			return s, err
		}
		return swap(ctx, b, key, s, edit)
	})
}

// ChangeFrom is [Change] for a caller that has read the key before. If that is still current, it saves the read.
func ChangeFrom[T any](ctx context.Context, b *Bucket, key string, known Stored[T], edit func(*T) error) (Stored[T], error) {
	// Only a write proves that what was known still holds.
	if next, err := swap(ctx, b, key, known, edit); err == nil && next.Revision != known.Revision {
		return next, nil
	}
	return Change(ctx, b, key, edit)
}

func swap[T any](ctx context.Context, b *Bucket, key string, s Stored[T], edit func(*T) error) (Stored[T], error) {
	before := s.Raw
	value, err := Decode[T](before)
	if value == nil && err == nil {
		value = new(T)
		before, err = Encode(value)
	}
	if err == nil {
		err = edit(value)
	}
	if err != nil {
		return s, Fatal(err)
	}
	s.Value = value
	if s.Raw, err = Encode(value); err != nil {
		return s, Fatal(err)
	}
	if string(s.Raw) != string(before) {
		s.Revision, err = b.Swap(ctx, key, s.Raw, s.Revision)
	}
	return s, err
}
