// Package store is what consumers keep in NATS's KV buckets, apart from the
// journal of commands. It decides nothing: package state says how a record changes.
package store

import (
	"context"

	lru "github.com/hashicorp/golang-lru/v2"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/sandmeter/sandmeter/internal/consumer/state"
	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/streams"
)

// Store is every kind of stored value. It is safe for concurrent use.
type Store struct {
	Records *Records
	// These hold what would make a user's record large.
	Labels         *Labels
	Setups         *Setups
	ClosedSessions *ClosedSessions

	Owners   *Owners
	Switches *Switches
	Sweeps   *Sweeps
	Presence *Presence
}

// New does no I/O. now is the clock that every change to a record is stamped with.
func New(js jetstream.JetStream, policy *state.Policy, now func() state.Time) *Store {
	sessions, index := streams.OpenBucket(js, streams.BucketSessions), streams.OpenBucket(js, streams.BucketIndex)
	return &Store{
		Records:        newRecords(js, policy, now),
		Labels:         &Labels{bucket: sessions, legacy: index, cache: newCache[events.Labels](4096)},
		Setups:         &Setups{bucket: sessions, cache: newCache[Setup](512), now: now},
		ClosedSessions: &ClosedSessions{bucket: sessions, now: now},
		Owners:         &Owners{bucket: index},
		Switches:       OpenSwitches(js),
		Sweeps:         &Sweeps{bucket: index},
		Presence:       newPresence(js),
	}
}

func newCache[V any](size int) *lru.Cache[string, V] {
	cache, _ := lru.New[string, V](size) // fails only for a size below 1
	return cache
}

// Archive stores a closed session outside its record. A lapsed one may be reopened, so it keeps its labels and its env.
func (s *Store) Archive(ctx context.Context, record *state.Record, session *state.Session) error {
	var err error
	if session.Final() {
		err = s.Setups.Erase(ctx, session)
	} else {
		err = s.Labels.Refresh(ctx, record, session)
	}
	if err != nil {
		return err
	}
	return s.ClosedSessions.save(ctx, record.UserID, session)
}
