package reconcile

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sandmeter/sandmeter/internal/consumer/state"
	"github.com/sandmeter/sandmeter/internal/consumer/store"
	"github.com/sandmeter/sandmeter/internal/meter"
)

func now() state.Time { return meter.At(time.Now()) }

func TestQueueServesUsersInTurnAndBoundsEach(t *testing.T) {
	q := newQueue()
	for range 100 {
		q.push(item{userID: "busy"})
	}
	q.push(item{userID: "quiet"})
	var order []string
	for it, ok := q.take(); ok; it, ok = q.take() {
		order = append(order, it.userID)
	}
	if len(order) != workersPerUser+1 || order[1] != "quiet" {
		t.Fatalf("with nothing finished, the queue gave %v", order)
	}
	q.finish(item{userID: "quiet"})
	q.finish(item{userID: "busy"})
	if _, ok := q.take(); !ok || len(q.users) != 1 {
		t.Fatalf("a finish freed no worker, or left a user behind: %v", q.users)
	}
}

func TestUptimeBeginsAgainAfterAnOutageOrAFreeze(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var down atomic.Bool
		u := &uptime{now: now, serving: func() bool { return !down.Load() }}
		ctx, freeze := context.WithCancel(t.Context())
		go u.run(ctx)
		want := func(when string, up time.Duration) {
			t.Helper()
			if got := now().Sub(u.since()); (got - up).Abs() > heartbeat {
				t.Fatalf("%s it has been up for %s, want %s", when, got, up)
			}
		}
		time.Sleep(time.Hour)
		want("after an hour", time.Hour)
		down.Store(true)
		time.Sleep(time.Minute)
		want("during an outage", 0)
		down.Store(false)
		time.Sleep(time.Minute)
		want("a minute later", time.Minute)
		freeze()
		time.Sleep(2 * time.Second)
		want("at a thaw", 0)
	})
}

// lapsing is a scheduler that knows of one session, whose lease ends in a minute.
func lapsing(t *testing.T, ours bool) *scheduler {
	s := newScheduler(&state.Policy{SessionLease: time.Minute}, nil, now, func() state.Time { return 0 })
	t.Cleanup(s.clear)
	s.note("key", &state.Record{UserID: "ada", Sessions: []*state.Session{{ID: "s", Expires: now().Add(time.Minute)}}}, 1, ours)
	return s
}

func TestWorkFallsDueOnTimeAndItsWriterGoesFirst(t *testing.T) {
	for ours, late := range map[bool][2]time.Duration{true: {0, time.Millisecond}, false: {headStart, 2*headStart + time.Millisecond}} {
		synctest.Test(t, func(t *testing.T) {
			s, due := lapsing(t, ours), time.Now().Add(time.Minute)
			it, _ := s.ticks.pop(t.Context())
			if got := time.Since(due); got < late[0] || got > late[1] || s.due(it) == nil {
				t.Errorf("ours %t: it came %s after its time, want %v", ours, got, late)
			}
			s.note("key", nil, 2, false)
			if s.due(it) != nil {
				t.Error("it is still due after another consumer has done it")
			}
		})
	}
}

func TestFailedWorkBacksOff(t *testing.T) {
	for failure, want := range map[error][]int64{
		errors.New("NATS is away"): {50, 100, 200, 400, 800, 1000, 1000, 1000},
		store.ErrBadRecord:         {500, 1000, 2000, 4000, 8000, 16000, 30000, 30000},
	} {
		synctest.Test(t, func(t *testing.T) {
			s := lapsing(t, true)
			it, _ := s.ticks.pop(t.Context())
			var got []int64
			for range want {
				began := time.Now()
				s.ticks.finish(it)
				s.done(it, failure)
				it, _ = s.ticks.pop(t.Context())
				got = append(got, time.Since(began).Truncate(10*time.Millisecond).Milliseconds())
			}
			if !slices.Equal(got, want) {
				t.Errorf("%v: tried again after %v ms, want %v", failure, got, want)
			}
		})
	}
}
