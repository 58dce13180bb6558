package commands

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/base64"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"golang.org/x/sync/errgroup"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/streams"
)

const (
	// listAfter is the age at which a command is written down for list. Most have ended by then, and cost no write.
	listAfter = time.Second
	// maxListed is how many of a user's commands fit in a result beside their sessions.
	maxListed = 1500
	// indexCalls is how many reads or writes the index makes at once.
	indexCalls = 16
)

// runningIndex finds a user's running commands. Each consumer keeps a key for each user, with the IDs that it has in
// hand. A key is not rewritten when a command ends, and outlives its consumer, so it is only a hint: the journal decides.
type runningIndex struct {
	bucket *streams.Bucket
	self   string

	mu sync.Mutex
	// began has each user's commands, by ID.
	began map[string]map[string]time.Time
	// unwritten has the commands that no key names yet.
	unwritten map[userCommand]time.Time
}

type userCommand struct{ user, id string }

// runningIDs is the stored value.
type runningIDs struct {
	IDs []string `json:"ids"`
}

func newRunningIndex(bucket *streams.Bucket) *runningIndex {
	return &runningIndex{bucket: bucket, self: rand.Text(), began: map[string]map[string]time.Time{}, unwritten: map[userCommand]time.Time{}}
}

func runningKey(user, consumer string) string {
	return "running." + base64.RawURLEncoding.EncodeToString([]byte(user)) + "." + consumer
}

// add notes a command until the returned function is called.
func (x *runningIndex) add(user, id string, now time.Time) (remove func()) {
	x.mu.Lock()
	defer x.mu.Unlock()
	if x.began[user] == nil {
		x.began[user] = map[string]time.Time{}
	}
	x.began[user][id], x.unwritten[userCommand{user, id}] = now, now
	return func() {
		x.mu.Lock()
		defer x.mu.Unlock()
		delete(x.unwritten, userCommand{user, id})
		if delete(x.began[user], id); len(x.began[user]) == 0 {
			delete(x.began, user)
		}
	}
}

// ids gives the oldest of a user's commands on this consumer: one more than can be listed, to show that there are more.
func (x *runningIndex) ids(user string) []string {
	x.mu.Lock()
	defer x.mu.Unlock()
	began := x.began[user]
	ids := slices.SortedFunc(maps.Keys(began), func(a, b string) int { return began[a].Compare(began[b]) })
	return ids[:min(len(ids), maxListed+1)]
}

// write stores the key of each user who has a command that began before the given time and is in no key yet.
func (x *runningIndex) write(ctx context.Context, before time.Time) error {
	due := map[string]bool{}
	x.mu.Lock()
	for c, began := range x.unwritten {
		if began.Before(before) {
			due[c.user] = true
		}
	}
	maps.DeleteFunc(x.unwritten, func(c userCommand, _ time.Time) bool { return due[c.user] })
	x.mu.Unlock()

	var writes errgroup.Group
	writes.SetLimit(indexCalls)
	for user := range due {
		writes.Go(func() error {
			return streams.Save(ctx, x.bucket, runningKey(user, x.self), &runningIDs{IDs: x.ids(user)})
		})
	}
	return writes.Wait()
}

// candidates gives the IDs that any consumer has noted for a user.
func (x *runningIndex) candidates(ctx context.Context, user string) ([]string, error) {
	values, err := streams.RetryForever(ctx, func() ([][]byte, error) { return x.bucket.Values(ctx, runningKey(user, "*")) })
	if err != nil {
		return nil, err
	}
	ids := x.ids(user)
	for _, raw := range values {
		noted, err := streams.Decode[runningIDs](raw)
		if err != nil {
			return nil, err
		}
		if noted != nil {
			ids = append(ids, noted.IDs...)
		}
	}
	slices.Sort(ids)
	return slices.Compact(ids), nil
}

// ListRunning gives a listing its commands as the op does, for a program that is not a consumer. It writes nothing.
func ListRunning(ctx context.Context, js jetstream.JetStream, user string, listing *events.Listing) error {
	return newRunningIndex(streams.OpenBucket(js, streams.BucketSessions)).list(ctx, streams.OpenBucket(js, streams.BucketJournal), user, listing)
}

// list adds the user's running commands to a listing of their sessions, oldest first.
func (x *runningIndex) list(ctx context.Context, journal *streams.Bucket, user string, listing *events.Listing) error {
	ids, err := x.candidates(ctx, user)
	if err != nil {
		return err
	}
	open := map[string]bool{}
	for _, session := range listing.Sessions {
		open[session.SessionID] = true
	}
	found := make([]events.ListedCommand, len(ids))
	var reads errgroup.Group
	reads.SetLimit(indexCalls)
	for i, id := range ids {
		reads.Go(func() error {
			e, err := streams.Load[entry](ctx, journal, id)
			// A background command ends with its session or its cancel, a moment before its follower says so.
			if e != nil && e.UserID == user && e.state() == events.CommandRunning && (e.Phase == starting || (open[e.SessionID] && e.cancelledBy() == "")) {
				found[i] = events.ListedCommand{ID: id, Op: e.Op, SessionID: e.SessionID, StartedAt: e.Start.At}
			}
			return err
		})
	}
	if err := reads.Wait(); err != nil {
		return err
	}
	found = slices.DeleteFunc(found, func(c events.ListedCommand) bool { return c.ID == "" })
	slices.SortFunc(found, func(a, b events.ListedCommand) int {
		return cmp.Or(a.StartedAt.Compare(b.StartedAt), cmp.Compare(a.ID, b.ID))
	})
	listing.Commands, listing.CommandsTruncated = found[:min(len(found), maxListed)], len(found) > maxListed
	return nil
}
