package sessions_test

import (
	"bytes"
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/sandmeter/sandmeter/internal/consumer/state"
	"github.com/sandmeter/sandmeter/internal/consumer/store"
	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/providers"
	"github.com/sandmeter/sandmeter/internal/streams"
	"github.com/sandmeter/sandmeter/internal/test/testenv/inprocess"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func terminateAll(id string) *events.Terminate {
	return &events.Terminate{Header: events.Header{ID: id, UserID: "ada"}}
}

func TestTerminateThatIsDeliveredAgainListsAgain(t *testing.T) {
	c := setup(t, "")
	c.Open("ada", "s", e2b)
	mark := providers.Mark{Deployment: inprocess.Deployment, UserID: "ada", Token: "lost"}
	unknown, swept := c.E2B.Seed(mark, providers.Paused), c.E2B.Seed(mark, providers.Running)

	// The first handler dies while the list hangs.
	dying, die := context.WithCancel(t.Context())
	c.E2B.Before(func(ctx context.Context, call inprocess.Call) error {
		if call.Name == "list" {
			die()
		}
		return ctx.Err()
	})
	_, _ = c.Sessions.Terminate(dying, terminateAll("t1"))
	c.E2B.Before(nil)
	_, err := c.Store.Records.Change(t.Context(), "ada", func(rec state.Change) error {
		rec.Discover(e2b, c.Pools[e2b].Observation(swept, 0, false))
		return nil
	})
	must(t, err)
	newer := c.Open("ada", "later", e2b)

	result, err := c.Sessions.Terminate(t.Context(), terminateAll("t1"))
	must(t, err)
	equal(t, "the total, and the failures", [2]int{result.Total, len(result.Failed)}, [2]int{3, 0})
	equal(t, "the sandbox in no record", c.E2B.State(unknown.ID), providers.Gone)
	equal(t, "the one that a sweep had found", c.E2B.State(swept.ID), providers.Gone)
	equal(t, "the one made after the terminate", c.E2B.State(newer.ID), providers.Running)
}

// stored gives all that the consumer's buckets hold.
func stored(t *testing.T, c *inprocess.Core, buckets ...string) (all []byte, keys int) {
	t.Helper()
	for _, bucket := range buckets {
		stream := streams.Open(c.JS, streams.BucketStream(bucket))
		for after := uint64(0); ; keys++ {
			msg, err := stream.Next(t.Context(), streams.BucketPrefix(bucket)+">", after)
			if must(t, err); msg == nil {
				break
			}
			all, after = append(all, msg.Data...), msg.Sequence
		}
	}
	return all, keys
}

func withSecret(secret string) func(*events.Acquire) {
	return func(a *events.Acquire) { a.Env = events.Env{"SECRET": secret} }
}

func secretOf(t *testing.T, c *inprocess.Core, userID, sessionID string) string {
	t.Helper()
	target := &events.InSandbox{}
	target.UserID, target.SessionID = userID, sessionID
	route, err := c.Sessions.Route(t.Context(), target, false)
	must(t, err)
	return route.Env["SECRET"]
}

func TestEnvIsGoneWhenItsSessionEnds(t *testing.T) {
	c := setup(t, "")
	wantStored := func(secret string, want bool) {
		t.Helper()
		all, _ := stored(t, c, streams.BucketSessions, streams.BucketUsers, streams.BucketIndex)
		equal(t, secret+" being stored", bytes.Contains(all, []byte(secret)), want)
	}
	c.Open("ada", "s1", e2b, withSecret("replaced"))
	c.Open("ada", "s1", e2b, withSecret("the-same"))
	c.Open("ada", "s2", e2b, withSecret("the-same"))
	wantStored("replaced", false)
	c.Release("ada", "s1")
	c.Open("ada", "s2", e2b, func(a *events.Acquire) { a.FlagProperties = events.FlagProperties{"seats": []byte("1")} })
	equal(t, "the other session's env", secretOf(t, c, "ada", "s2"), "the-same")
	c.Release("ada", "s2")
	wantStored("the-same", false)

	_, err := c.Acquire("ada", "s2", e2b, withSecret("too-late"))
	wantRefusal(t, err, events.CodeSessionClosed, false)
	c.E2B.Before(failing(c, providers.ErrQuota, "", "create"))
	_, err = c.Acquire("eve", "s", e2b, withSecret("in-vain"))
	wantRefusal(t, err, events.CodeProviderUnavailable, true)
	c.E2B.Before(nil)
	wantStored("too-late", false)
	wantStored("in-vain", false)

	c.Open("ada", "reopened", e2b, withSecret("comes-back"))
	c.Open("ada", "lapsed", e2b, withSecret("left-over"))
	c.Open("bob", "lapsed", e2b, withSecret("a-neighbour"))
	c.Pass(2 * c.Policy.SessionLease)
	c.Work("ada")
	c.Open("ada", "reopened", e2b)
	equal(t, "a reopened session's env", secretOf(t, c, "ada", "reopened"), "comes-back")
	_, err = c.Sessions.Terminate(t.Context(), terminateAll("t1"))
	must(t, err)
	wantStored("comes-back", false)
	wantStored("left-over", false)
	wantStored("a-neighbour", true)
	c.Open("ada", "lapsed", e2b)
	equal(t, "the env of a session reopened after the terminate", secretOf(t, c, "ada", "lapsed"), "")
}

func TestSessionWhoseIDIsUsedAgainLeavesTheNewOnesEnvAlone(t *testing.T) {
	c := setup(t, "")
	c.Open("ada", "main", e2b, withSecret("old"))
	c.Release("ada", "main")
	c.Pass(events.Retention + time.Minute)
	c.Work("ada")
	c.Open("ada", "main", e2b, withSecret("new"))

	// A sandbox's last holder stays in the record until another has come and gone, however long that takes.
	rec := c.Record("ada")
	equal(t, "the sessions in the record", len(rec.Sessions), 2)
	must(t, c.Store.Archive(t.Context(), rec.Record, rec.Sessions[0]))

	anotherConsumer := store.New(c.JS, c.Policy, c.Now)
	setup, err := anotherConsumer.Setups.Load(t.Context(), rec.Sessions[1])
	must(t, err)
	equal(t, "the new session's env", setup.Env["SECRET"], "new")
}

func TestLabelsBeyondTheRecordsRoomAreKeptOutsideIt(t *testing.T) {
	c := setup(t, "")
	const sessions = 24
	for i := range sessions {
		c.Open("ada", fmt.Sprint(i), e2b, func(a *events.Acquire) {
			a.Labels = events.Labels{"run": fmt.Sprint(i)}
			for key := range events.MaxLabels - 1 {
				a.Labels[fmt.Sprintf("%0128d", key)] = strings.Repeat("x", events.MaxLabelBytes)
			}
		})
	}
	listing, err := c.Sessions.List(t.Context(), "ada")
	must(t, err)
	equal(t, "the sessions", len(listing.Sessions), sessions)
	for _, s := range listing.Sessions {
		equal(t, "a session's label", s.Labels["run"], s.SessionID)
	}
	equal(t, "the sets in the record", len(c.Record("ada").LabelSets), 16)
	_, keys := stored(t, c, streams.BucketIndex)
	equal(t, "the keys that are kept for ever", keys, 0)
}

func TestRecordThatIsTooLargeFailsOnlyItsUser(t *testing.T) {
	c := setup(t, "")
	stream, err := c.JS.Stream(t.Context(), streams.BucketStream(streams.BucketUsers))
	must(t, err)
	config := stream.CachedInfo().Config
	config.MaxMsgSize = 3000
	_, err = c.JS.UpdateStream(t.Context(), config)
	must(t, err)

	_, err = c.Acquire("ada", "s", miosa, func(a *events.Acquire) {
		a.Labels = events.Labels{}
		for key := range events.MaxLabels {
			a.Labels[fmt.Sprintf("%0128d", key)] = strings.Repeat("x", events.MaxLabelBytes)
		}
	})
	wantRefusal(t, err, events.CodeLimitExceeded, true)
	equal(t, "another user's provider", c.Open("bob", "s", miosa).Provider, miosa)
}
