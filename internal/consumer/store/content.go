package sandboxes

import (
	"context"
	"crypto/sha256"
	"encoding/base64"
	"fmt"

	lru "github.com/hashicorp/golang-lru/v2"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/sandmeter/sandmeter/internal/consumer/state"
	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/streams"
)

// shelf holds what would make a user's record large: labels, env and old
// sessions. Labels and env are stored under a hash of their content, so a key
// never changes its meaning and can be cached.
type shelf struct {
	sessions, index *streams.Bucket
	labelCache      *lru.Cache[string, events.Labels]
	setupCache      *lru.Cache[string, setup]
}

// setup is what an acquire gave for later use.
type setup struct {
	Env        events.Env            `json:"env,omitempty"`
	Properties events.FlagProperties `json:"flag_properties,omitempty"`
}

// owner is who adopted a sandbox.
type owner struct {
	UserID string `json:"user_id"`
}

func newShelf(js jetstream.JetStream) *shelf {
	return &shelf{
		sessions: streams.OpenBucket(js, streams.BucketSessions), index: streams.OpenBucket(js, streams.BucketIndex),
		labelCache: newCache[events.Labels](16384), setupCache: newCache[setup](512),
	}
}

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

func (s *shelf) saveLabels(ctx context.Context, labels events.Labels) (string, error) {
	if len(labels) == 0 {
		return "", nil
	}
	return saveByContent(ctx, s.index, "labels.", labels)
}

// labels gives none if they are lost: a charge must not wait for them.
func (s *shelf) labels(ctx context.Context, key string) (events.Labels, error) {
	labels, _, err := loadByContent(ctx, s.index, s.labelCache, "labels.", key)
	return labels, err
}

func (s *shelf) saveSetup(ctx context.Context, value setup) (string, error) {
	return saveByContent(ctx, s.sessions, "setup.", value)
}

func (s *shelf) setup(ctx context.Context, session *state.Session) (setup, error) {
	value, found, err := loadByContent(ctx, s.sessions, s.setupCache, "setup.", session.Setup)
	if err == nil && !found {
		err = events.Errorf(events.CodeInternal, "the env of session %s is no longer stored; acquire it again with its env", session.ID)
	}
	return value, err
}

// archived is a session that has left its user's record.
type archived struct {
	Session state.Session `json:"session"`
}

func archiveKey(userID, sessionID string) string {
	return "closed." + userKey(userID) + "." + sessionID
}

func (s *shelf) archive(ctx context.Context, userID string, session *state.Session) error {
	_, err := streams.Change(ctx, s.sessions, archiveKey(userID, session.ID), func(a *archived) error {
		// A consumer that was frozen may bring an earlier life of a session that has been reopened since.
		if session.ClosedAt > a.Session.ClosedAt || session.ClosedAt == a.Session.ClosedAt && a.Session.Ending == state.Lapsed {
			a.Session = *session
		}
		return nil
	})
	return err
}

// closed gives an archived session, or nil.
func (s *shelf) closed(ctx context.Context, userID, sessionID string) (*state.Session, error) {
	a, err := streams.Load[archived](ctx, s.sessions, archiveKey(userID, sessionID))
	if a == nil || a.Session.Forgotten(now()) {
		return nil, err
	}
	return &a.Session, nil
}

func ownerKey(ref state.Ref) string { return fmt.Sprintf("owner.%s.%s", ref.Provider, ref.ID) }

// own makes userID the owner of a sandbox that has none, and gives the owner.
func (s *shelf) own(ctx context.Context, ref state.Ref, userID string) (string, error) {
	stored, err := streams.Change(ctx, s.index, ownerKey(ref), func(o *owner) error {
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

// owner gives who adopted a sandbox, or "".
func (s *shelf) owner(ctx context.Context, ref state.Ref) (string, error) {
	o, err := streams.Load[owner](ctx, s.index, ownerKey(ref))
	if o == nil {
		return "", err
	}
	return o.UserID, nil
}
