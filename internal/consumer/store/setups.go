package store

import (
	"context"
	"strconv"
	"strings"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"

	"github.com/sandmeter/sandmeter/internal/consumer/state"
	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/streams"
)

const setupPrefix = "setup."

// Setup is what an acquire gave for later use.
type Setup struct {
	Env        events.Env            `json:"env,omitempty"`
	Properties events.FlagProperties `json:"flag_properties,omitempty"`
	// Version is when that acquire entered the queue, in Unix nanoseconds.
	Version int64 `json:"version,omitempty"`
}

// Setups holds the env and flag properties of sessions. Each session has one key, so
// a new env overwrites the old one, and erasing that key leaves none.
//
// A session names its setup as KEY@VERSION. One that the first release opened has a
// hash of the content instead. Other sessions may share such a key, so it is left to expire.
type Setups struct {
	bucket *streams.Bucket
	cache  *lru.Cache[string, Setup]
	now    func() state.Time
}

func userSetups(userID string) string { return digest([]byte(userID)) + "." }

func setupKey(userID, sessionID string) string { return userSetups(userID) + digest([]byte(sessionID)) }

// SetupName is what a session stores, to name the setup of the acquire that entered the queue at the given time.
func SetupName(userID, sessionID string, stored time.Time) string {
	return setupKey(userID, sessionID) + "@" + strconv.FormatInt(stored.UnixNano(), 36)
}

func splitSetupName(name string) (key string, version int64) {
	key, text, _ := strings.Cut(name, "@")
	version, _ = strconv.ParseInt(text, 36, 64) // 0 for a name without one
	return setupPrefix + key, version
}

// Save stores a setup under a name, unless a later acquire has stored its own. What value
// leaves out is taken from the setup named earlier, if there is one and it is still stored.
func (s *Setups) Save(ctx context.Context, name, earlier string, value Setup) error {
	if earlier != "" && (value.Env == nil || value.Properties == nil) {
		key, _ := splitSetupName(earlier)
		old, err := streams.Load[Setup](ctx, s.bucket, key)
		if err != nil {
			return err
		}
		if old != nil && value.Env == nil {
			value.Env = old.Env
		}
		if old != nil && value.Properties == nil {
			value.Properties = old.Properties
		}
	}
	key, version := splitSetupName(name)
	value.Version = version
	_, err := streams.Change(ctx, s.bucket, key, func(stored *Setup) error {
		if stored.Version <= version {
			*stored = value
		}
		return nil
	})
	return err
}

// Load gives a session's setup.
func (s *Setups) Load(ctx context.Context, session *state.Session) (Setup, error) {
	if value, ok := s.cache.Get(session.Setup); ok || session.Setup == "" {
		return value, nil
	}
	key, _ := splitSetupName(session.Setup)
	value, err := streams.Load[Setup](ctx, s.bucket, key)
	if err != nil {
		return Setup{}, err
	}
	if value == nil {
		return Setup{}, events.Errorf(events.CodeInternal, "the env of session %s is no longer stored; acquire it again with its env", session.ID)
	}
	s.cache.Add(session.Setup, *value)
	return *value, nil
}

// Refresh keeps a session's setup from expiring. One that is gone stays so.
func (s *Setups) Refresh(ctx context.Context, session *state.Session) error {
	if session.Setup == "" {
		return nil
	}
	key, _ := splitSetupName(session.Setup)
	return s.rewrite(ctx, key, func(stored streams.Stored[Setup]) ([]byte, bool) { return stored.Raw, true })
}

// Erase removes the setup of a session that can never be reopened. That of a forgotten one
// went when it closed, and its key may be a newer session's by now.
func (s *Setups) Erase(ctx context.Context, session *state.Session) error {
	s.cache.Remove(session.Setup)
	key, version := splitSetupName(session.Setup)
	if version == 0 || session.Forgotten(s.now()) {
		return nil
	}
	return s.rewrite(ctx, key, func(streams.Stored[Setup]) ([]byte, bool) { return nil, true })
}

// EraseVersion removes what a failed acquire stored, unless another has stored its own since.
func (s *Setups) EraseVersion(ctx context.Context, name string) error {
	s.cache.Remove(name)
	key, version := splitSetupName(name)
	return s.rewrite(ctx, key, func(stored streams.Stored[Setup]) ([]byte, bool) { return nil, stored.Value.Version == version })
}

// EraseUser removes every setup of a user, lapsed sessions' too, apart from those of the record's open sessions and any newer than rec.
func (s *Setups) EraseUser(ctx context.Context, userID string, rec state.Change) error {
	inUse := map[string]bool{}
	for _, session := range rec.Sessions {
		key, _ := splitSetupName(session.Setup)
		inUse[key] = inUse[key] || session.Open()
	}
	keys, err := s.bucket.Keys(ctx, setupPrefix+userSetups(userID)+"*")
	for _, key := range keys {
		if err == nil && !inUse[key] {
			err = s.rewrite(ctx, key, func(stored streams.Stored[Setup]) ([]byte, bool) {
				return nil, stored.Value.Version <= rec.Now.UTC().UnixNano()
			})
		}
	}
	return err
}

// rewrite replaces a key's value by compare-and-set, if it has one and next says so. An empty value is an absent one.
func (s *Setups) rewrite(ctx context.Context, key string, next func(streams.Stored[Setup]) (raw []byte, write bool)) error {
	return streams.RetryForeverErr(ctx, func() error {
		stored, err := streams.Read[Setup](ctx, s.bucket, key)
		if stored.Value == nil {
			return streams.Fatal(err)
		}
		if raw, write := next(stored); write {
			_, err = s.bucket.Swap(ctx, key, raw, stored.Revision)
		}
		return err
	})
}
