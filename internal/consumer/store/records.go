package store

import (
	"bytes"
	"cmp"
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/sandmeter/sandmeter/internal/consumer/state"
	"github.com/sandmeter/sandmeter/internal/streams"
)

// ErrBadRecord means that one user's record cannot be read or stored, however often that is tried:
// it is damaged, of a newer format, or too large. The error names the user, and concerns nobody else.
var ErrBadRecord = errors.New("unusable record")

func badRecord(userID string, err error) error {
	return fmt.Errorf("%w of user %q: %w", ErrBadRecord, userID, err)
}

// Records reads and changes user records.
type Records struct {
	js      jetstream.JetStream
	bucket  *streams.Bucket
	policy  *state.Policy
	now     func() state.Time
	changed func(key string, record *state.Record, revision uint64)
	// decoded saves decoding a record that has not changed. It never saves the read.
	decoded *lru.Cache[string, streams.Stored[state.Record]]
	// locks lets this consumer's changes to one user queue up, instead of colliding.
	locks userLocks
	// stalledAt is when a change was last found to be stuck, or nil.
	stalledAt atomic.Pointer[time.Time]
}

func newRecords(js jetstream.JetStream, policy *state.Policy, now func() state.Time) *Records {
	return &Records{
		js: js, bucket: streams.OpenBucket(js, streams.BucketUsers), policy: policy, now: now,
		changed: func(string, *state.Record, uint64) {}, decoded: newCache[streams.Stored[state.Record]](1024),
	}
}

// OnChange names the function that hears of each change made through r. It is set before any is made.
func (r *Records) OnChange(changed func(key string, record *state.Record, revision uint64)) {
	r.changed = changed
}

// Now is the time on the clock that records are kept by.
func (r *Records) Now() state.Time { return r.now() }

// Policy is what changes depend on besides the record.
func (r *Records) Policy() *state.Policy { return r.policy }

// userKey makes any user ID a valid key.
func userKey(userID string) string { return base64.RawURLEncoding.EncodeToString([]byte(userID)) }

func userOf(key string) string {
	userID, _ := base64.RawURLEncoding.DecodeString(key) // only for a log, where a damaged key gives what it can
	return string(userID)
}

func (r *Records) atNow(record *state.Record) state.Change {
	return state.Change{Record: record, Policy: r.policy, Now: r.now()}
}

// recordPrefix starts a record of today's format.
var recordPrefix = streams.Prefix[state.Record]()

// Read gives the stored record, which the caller must not change. One of an earlier format
// is first written in today's, so that an older consumer cannot act on it beside this one.
func (r *Records) Read(ctx context.Context, userID string) (state.Change, error) {
	outdated := false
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
			return nil, streams.Fatal(badRecord(userID, err))
		}
		if outdated = !bytes.HasPrefix(raw, recordPrefix); !outdated {
			r.decoded.Add(userID, streams.Stored[state.Record]{Value: record, Raw: raw})
		}
		return record, nil
	})
	if outdated {
		return r.Change(ctx, userID, func(state.Change) error { return nil })
	}
	return r.atNow(record), err
}

// Change applies edit by compare-and-set and gives the outcome, which the caller
// must not change. edit may run more than once, so it must set everything that
// it passes out, each time.
func (r *Records) Change(ctx context.Context, userID string, edit func(state.Change) error) (state.Change, error) {
	unlock, lockErr := r.locks.lock(ctx, userID)
	if lockErr != nil {
		return state.Change{}, lockErr
	}
	defer unlock()
	var editErr error
	began := time.Now()
	stored, err := streams.Change(ctx, r.bucket, userKey(userID), func(record *state.Record) error {
		if time.Since(began) > stallAfter {
			r.stalledAt.Store(new(time.Now()))
		}
		rec := r.atNow(record)
		rec.CatchUpLimits()
		if editErr = edit(rec); editErr != nil {
			return editErr
		}
		rec.DropUnusedLabels()
		// A user who has never had anything gets no record.
		if record.UserID != "" || record.Spending.LimitSet != 0 || len(record.Sessions)+len(record.Sandboxes)+len(record.Terminates) > 0 {
			record.UserID, record.Idle = userID, rec.Plan(0).Idle()
		}
		return nil
	})
	if err != nil && editErr == nil && ctx.Err() == nil {
		err = badRecord(userID, err) // all other trouble is waited out
	}
	if err != nil {
		return state.Change{}, err
	}
	r.decoded.Add(userID, stored)
	r.changed(userKey(userID), stored.Value, stored.Revision)
	return r.atNow(stored.Value), nil
}

// stallAfter is how long a change is retried before that counts as an outage. It is longer than the longest wait between two tries.
const stallAfter = time.Second

// Stalled reports whether records cannot be written just now, or could not be a moment ago.
func (r *Records) Stalled() bool {
	at := r.stalledAt.Load()
	return at != nil && time.Since(*at) < stallAfter
}

// Preview gives the stored record as the next change will find it, and writes nothing. It asks NATS once.
func (r *Records) Preview(ctx context.Context, userID string) (state.Change, error) {
	raw, _, err := r.bucket.Get(ctx, userKey(userID))
	if err != nil {
		return state.Change{}, err
	}
	record, err := streams.Decode[state.Record](raw)
	if err != nil {
		return state.Change{}, badRecord(userID, err)
	}
	rec := r.atNow(cmp.Or(record, &state.Record{}))
	rec.CatchUpLimits()
	return rec, nil
}

// ChangeSandbox is Change for one sandbox. If the record no longer has it, edit is not called and the result is nil.
func (r *Records) ChangeSandbox(ctx context.Context, userID string, ref state.Ref, edit func(state.Change, *state.Sandbox)) (*state.Sandbox, error) {
	rec, err := r.Change(ctx, userID, func(rec state.Change) error {
		if box := rec.Sandbox(ref); box != nil {
			edit(rec, box)
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	return rec.Sandbox(ref), nil
}

// ChangeSession is Change for one session that is open. It does nothing to any other.
func (r *Records) ChangeSession(ctx context.Context, userID, sessionID string, edit func(state.Change, *state.Session)) error {
	_, err := r.Change(ctx, userID, func(rec state.Change) error {
		if session := rec.Session(sessionID, rec.Now); session != nil && session.Open() {
			edit(rec, session)
		}
		return nil
	})
	return err
}
