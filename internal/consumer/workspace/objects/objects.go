// Package objects is where checkpoints are kept: NATS's object store, or S3.
// An object is written once and never changed, so neither needs compare-and-set.
package objects

import (
	"context"
	"crypto/rand"
	"errors"
	"io"
	"slices"
	"strings"
)

var (
	// ErrNotFound means that the store answered, and has no such object.
	ErrNotFound = errors.New("no such object")
	// ErrFull means that the store has no room.
	ErrFull = errors.New("the workspace store is full")
)

// Store is safe for concurrent use. A name is FOLDER/OBJECT, both of letters, digits and dashes, and is used once.
type Store interface {
	// Put stores exactly size bytes, at least one. What a failure leaves behind cannot be read, and Delete removes it.
	Put(ctx context.Context, name string, content io.Reader, size int64) error
	// Get opens an object. The stream lives as long as ctx.
	Get(ctx context.Context, name string) (io.ReadCloser, error)
	// Delete succeeds if the object is absent, and works while the store is full.
	Delete(ctx context.Context, name string) error
	// List gives the whole names of the objects in a folder.
	List(ctx context.Context, folder string) ([]string, error)
	// String says where the objects are, without any key.
	String() string
}

// Check writes an object, finds it, reads it back and deletes it.
func Check(ctx context.Context, store Store) (err error) {
	folder := "check-" + strings.ToLower(rand.Text())
	name := folder + "/object"
	if err := store.Put(ctx, name, strings.NewReader(name), int64(len(name))); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, store.Delete(ctx, name)) }()
	names, err := store.List(ctx, folder)
	if err != nil {
		return err
	}
	object, err := store.Get(ctx, name)
	if err != nil {
		return err
	}
	defer object.Close()
	content, err := io.ReadAll(object)
	if err == nil && (string(content) != name || !slices.Equal(names, []string{name})) {
		err = errors.New("the store did not give back what it was given")
	}
	return err
}
