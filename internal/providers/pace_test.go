package providers_test

import (
	"context"
	"net/http"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sandmeter/sandmeter/internal/providers"
)

// answering is a provider that gives every request this status.
type answering int

func (a answering) RoundTrip(*http.Request) (*http.Response, error) {
	return &http.Response{StatusCode: int(a), Body: http.NoBody}, nil
}

func call(ctx context.Context, p *providers.Pacer, lane providers.Lane) {
	req, _ := http.NewRequestWithContext(providers.InLane(ctx, lane), http.MethodGet, "http://127.0.0.1/", nil)
	if resp, err := p.RoundTrip(req); err == nil {
		providers.SlowDown(resp, time.Second)
		_ = resp.Body.Close()
	}
}

func TestBackgroundKeepsToItsShareAndSpareWorkGoesLast(t *testing.T) {
	for consumers, most := range map[int]int64{1: 300, 3: 100} {
		synctest.Test(t, func(t *testing.T) {
			p := providers.NewPacer(answering(http.StatusOK), 600)
			p.Share(consumers)
			ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
			defer cancel()
			var wg sync.WaitGroup
			var calls [2]int64
			for i, leave := range []float64{0, 0.75} {
				wg.Go(func() {
					for ; p.Admit(ctx, leave) == nil; calls[i]++ {
						call(ctx, p, providers.Background)
					}
				})
			}
			wg.Wait()
			if all := p.Requests(providers.Background); all > most || all < most*8/10 || calls[1] > 16 {
				t.Errorf("one of %d consumers made %v calls in a minute, want just under %d and few of them spare", consumers, calls, most)
			}
		})
	}
}

func TestBackgroundWaitsOutA429(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p, began := providers.NewPacer(answering(http.StatusTooManyRequests), 600), time.Now()
		call(t.Context(), p, providers.Work)
		if err := p.Admit(t.Context(), 0); err != nil || time.Since(began).Round(100*time.Millisecond) != time.Second {
			t.Errorf("admitted after %s (%v), want the second that was asked for", time.Since(began), err)
		}
	})
}

func TestCommandsTakeTurnsOnlyAfterA429AndNoRequestWaits(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		took := func(status answering, takesTurns bool) time.Duration {
			p, began := providers.NewPacer(status, 600), time.Now()
			for range 71 {
				if takesTurns {
					p.AwaitTurn(t.Context(), "ada", func() bool { return true })
				}
				call(t.Context(), p, providers.Work)
			}
			return time.Since(began).Round(time.Second)
		}
		if free, direct, paced := took(200, true), took(429, false), took(429, true); free != 0 || direct != 0 || paced != 10*time.Second {
			t.Errorf("71 calls took %s unthrottled, %s without turns and %s throttled; want 0s, 0s and 10s", free, direct, paced)
		}
	})
}

func TestWaitForADistantTurnEndsEarly(t *testing.T) {
	for name, c := range map[string]struct {
		deadline time.Duration
		wanted   bool
	}{"when the throttling ends": {time.Minute, true}, "when the command is no longer wanted": {time.Hour, false}} {
		synctest.Test(t, func(t *testing.T) {
			// At this limit a turn comes every 150 s.
			p, began := providers.NewPacer(answering(http.StatusTooManyRequests), 1), time.Now()
			call(t.Context(), p, providers.Work)
			ctx, cancel := context.WithTimeout(t.Context(), c.deadline)
			defer cancel()
			for range 2 {
				p.AwaitTurn(ctx, "ada", func() bool { return c.wanted })
			}
			if took := time.Since(began); took != 2*time.Second {
				t.Errorf("%s: took %s, want 2s", name, took)
			}
		})
	}
}

func TestUsersTakeTurnsAlternately(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		// At this limit 30 turns are free, and then four come each second.
		p, began := providers.NewPacer(answering(http.StatusTooManyRequests), 600), time.Now()
		call(t.Context(), p, providers.Work)
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		var flood sync.WaitGroup
		for range 200 {
			flood.Go(func() { p.AwaitTurn(ctx, "busy", func() bool { return true }) })
		}
		synctest.Wait()
		p.AwaitTurn(ctx, "quiet", func() bool { return true })
		if took := time.Since(began); took > 500*time.Millisecond {
			t.Errorf("behind another user's 200 commands, one waited %s; want two turns at most", took)
		}
		flood.Wait()
		if took := time.Since(began).Round(time.Second); took != 43*time.Second {
			t.Errorf("the 200 took %s, want the 43s of their turns although the throttling ended", took)
		}
	})
}
