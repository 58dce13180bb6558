package commands

import (
	"context"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

func TestBacklogIsHeldBackOnlyWhileOthersAreThere(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		turns := newTurns()
		var under atomic.Int64
		flood := func(ctx context.Context) {
			for range 1000 {
				go func() {
					defer turns.take(ctx, turnKey{user: "heavy"})()
					if ctx.Err() == nil {
						under.Add(1)
						time.Sleep(100 * time.Millisecond)
						under.Add(-1)
					}
				}()
			}
		}
		want := func(after time.Duration, n int64) {
			t.Helper()
			time.Sleep(after)
			if synctest.Wait(); under.Load() != n {
				t.Fatalf("%d requests are under way, want %d", under.Load(), n)
			}
		}
		ctx, stop := context.WithCancel(t.Context())
		flood(ctx)
		want(50*time.Millisecond, turnsAlone)
		began := time.Now()
		for _, key := range []turnKey{{user: "light"}, {user: "heavy", urgent: true}} {
			if turns.take(ctx, key)(); time.Since(began) > 0 {
				t.Fatalf("%+v had to wait", key)
			}
		}
		want(100*time.Millisecond, 0) // the turns are resting
		want(longestRest-25*time.Millisecond, turnsInCompany)
		want(companyWindow-longestRest, turnsAlone)
		stop()
		if want(time.Second, 0); len(turns.lines) > 0 {
			t.Fatalf("%d lines are remembered", len(turns.lines))
		}
	})
}

func TestDistanceFromNATSCostsNoRest(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const roundTrip, requests = 30 * time.Millisecond, 20
		turns, began := newTurns(), time.Now()
		var all sync.WaitGroup
		ask := func(user string) {
			all.Go(func() {
				defer turns.take(t.Context(), turnKey{user: user})()
				time.Sleep(roundTrip)
			})
		}
		ask("light")
		synctest.Wait()
		for range requests {
			ask("heavy")
		}
		if all.Wait(); time.Since(began) != requests/turnsInCompany*roundTrip {
			t.Fatalf("the requests took %s", time.Since(began))
		}
	})
}
