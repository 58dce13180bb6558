package sandboxes

import (
	"bytes"
	"context"
	"encoding/base64"
	"fmt"
	"hash/maphash"

	lru "github.com/hashicorp/golang-lru/v2"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/sandmeter/sandmeter/internal/consumer/state"
	"github.com/sandmeter/sandmeter/internal/streams"
)

// records reads and changes user records.
type records struct {
	bucket *streams.Bucket
	policy *state.Policy
	agenda *agenda
	// decoded saves decoding a record that has not changed. It never saves the read.
	decoded *lru.Cache[string, streams.Stored[state.Record]]
	// turns lets this consumer's changes to one user queue up, instead of colliding.
	turns [1024]chan struct{}
	seed  maphash.Seed
}

func newRecords(js jetstream.JetStream, policy *state.Policy, agenda *agenda) *records {
	r := &records{
		bucket: streams.OpenBucket(js, streams.BucketUsers), policy: policy, agenda: agenda,
		decoded: newCache[streams.Stored[state.Record]](1024), seed: maphash.MakeSeed(),
	}
	for i := range r.turns {
		r.turns[i] = make(chan struct{}, 1)
	}
	return r
}

func newCache[V any](size int) *lru.Cache[string, V] {
	cache, _ := lru.New[string, V](size) // fails only for a size below 1
	return cache
}

// userKey makes any user ID a valid key.
func userKey(userID string) string { return base64.RawURLEncoding.EncodeToString([]byte(userID)) }

func (r *records) tx(record *state.Record) state.Change {
	return state.Change{Record: record, Policy: r.policy, Now: now()}
}

// read gives the stored record, which the caller must not change.
func (r *records) read(ctx context.Context, userID string) (state.Change, error) {
	record, err := streams.RetryForever(ctx, func() (*state.Record, error) {
		raw, _, err := r.bucket.Get(ctx, userKey(userID))
		if err != nil || len(raw) == 0 {
			return &state.Record{UserID: userID}, err
		}
		if known, ok := r.decoded.Get(userID); ok && bytes.Equal(known.Raw, raw) {
			return known.Value, nil
		}
		record, err := streams.Decode[state.Record](raw)
		if err != nil {
			return nil, streams.Fatal(fmt.Errorf("user record: %w", err))
		}
		r.decoded.Add(userID, streams.Stored[state.Record]{Value: record, Raw: raw})
		return record, nil
	})
	return r.tx(record), err
}

// change applies edit by compare-and-set and gives the outcome, which the caller
// must not change. edit may run more than once, so it must set everything that
// it passes out, each time.
func (r *records) change(ctx context.Context, userID string, edit func(state.Change) error) (state.Change, error) {
	turn := r.turns[maphash.String(r.seed, userID)%uint64(len(r.turns))]
	select {
	case turn <- struct{}{}:
		defer func() { <-turn }()
	case <-ctx.Done():
		return state.Change{}, ctx.Err()
	}
	stored, err := streams.Change(ctx, r.bucket, userKey(userID), func(record *state.Record) error {
		tx := r.tx(record)
		if err := edit(tx); err != nil {
			return err
		}
		// A user who has never had anything gets no record.
		if record.UserID != "" || len(record.Sessions)+len(record.Sandboxes)+len(record.Terminates) > 0 {
			record.UserID, record.Idle = userID, tx.Plan(0).Idle()
		}
		return nil
	})
	if err != nil {
		return state.Change{}, err
	}
	r.decoded.Add(userID, stored)
	r.agenda.note(userKey(userID), stored.Value, stored.Revision, true)
	return r.tx(stored.Value), nil
}

// changeBox is change for one sandbox. If the record no longer has it, edit is not called and the result is nil.
func (r *records) changeBox(ctx context.Context, userID string, ref state.Ref, edit func(state.Change, *state.Sandbox)) (*state.Sandbox, error) {
	tx, err := r.change(ctx, userID, func(tx state.Change) error {
		if box := tx.Sandbox(ref); box != nil {
			edit(tx, box)
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	return tx.Sandbox(ref), nil
}

// changeSession is change for one session that is open. It does nothing to any other.
func (r *records) changeSession(ctx context.Context, userID, sessionID string, edit func(state.Change, *state.Session)) error {
	_, err := r.change(ctx, userID, func(tx state.Change) error {
		if session := tx.Session(sessionID, tx.Now); session != nil && session.Open() {
			edit(tx, session)
		}
		return nil
	})
	return err
}
