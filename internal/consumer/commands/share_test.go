package commands

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"testing/synctest"
	"time"
)

func fill(s *share, user string) (held []*grant) {
	for g := s.grant(user); g.try(1); g = s.grant(user) {
		held = append(held, g)
	}
	return held
}

func TestEachHeavyUserLeavesRoomForTheNext(t *testing.T) {
	for limit, want := range map[int64][]int{1: {1, 0}, 2: {1, 1, 0}, 10: {9, 1, 0}, 100: {90, 5, 3, 1, 1, 0}} {
		s := newShare(limit)
		for user, wanted := range want {
			if got := len(fill(s, fmt.Sprint(user))); got != wanted {
				t.Errorf("of %d, user %d got %d, want %d", limit, user, got, wanted)
			}
		}
	}
}

func TestWhoeverHoldsLeastIsServedFirst(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newShare(10)
		heavy := fill(s, "heavy")
		fill(s, "last")
		served := make(chan string, 3)
		for _, user := range []string{"heavy", "heavy", "light"} {
			go func() {
				ctx, cancel := context.WithTimeout(t.Context(), time.Hour)
				defer cancel()
				if err := s.grant(user).await(ctx, 1); errors.Is(err, context.DeadlineExceeded) {
					user = "gave up"
				}
				served <- user
			}()
			synctest.Wait()
		}
		for _, g := range heavy[:3] {
			g.release()
			synctest.Wait()
		}
		if got := []string{<-served, <-served, <-served}; !slices.Equal(got, []string{"light", "heavy", "gave up"}) || s.inUse() != 9 || len(s.waiting) > 0 {
			t.Fatalf("served %v, with %d in use and %d users waiting", got, s.inUse(), len(s.waiting))
		}
	})
}

func TestShareNeverExceedsItsLimitAndLeaksNothing(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	s := newShare(1000)
	grants := make([]*grant, 40)
	for i := range grants {
		grants[i] = s.grant(fmt.Sprint(i % 5))
	}
	for range 10_000 {
		grants[random.IntN(len(grants))].try(random.Int64N(120))
		var sum int64
		for _, g := range grants {
			sum += g.amount
		}
		if sum != s.inUse() || sum > 1000 {
			t.Fatalf("the grants hold %d, and the share counts %d", sum, s.inUse())
		}
	}
	for _, g := range grants {
		g.release()
	}
	if len(s.held) > 0 || !s.grant("alone").try(5000) {
		t.Fatalf("an empty share holds %v, or refuses what is larger than itself", s.held)
	}
}
