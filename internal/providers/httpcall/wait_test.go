package httpcall_test

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sandmeter/sandmeter/internal/providers"
	"github.com/sandmeter/sandmeter/internal/providers/httpcall"
)

func TestOnlyASandboxThatWasSeenUnreadyThroughoutIsNeverReady(t *testing.T) {
	for name, c := range map[string]struct {
		state     providers.State
		answerFor time.Duration
		want      bool
	}{
		"running":               {providers.Running, time.Hour, true},
		"still starting":        {providers.Starting, time.Hour, false},
		"an API that goes mute": {providers.Running, 2 * time.Second, false},
	} {
		synctest.Test(t, func(t *testing.T) {
			caller, began := httpcall.New("p", nil, nil), time.Now()
			ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
			defer cancel()
			_, err := caller.WaitReady(ctx, func(ctx context.Context) (providers.Sandbox, bool, error) {
				if time.Since(began) > c.answerFor {
					<-ctx.Done()
					return providers.Sandbox{}, false, caller.BrokeOff(ctx, "get", nil)
				}
				return providers.Sandbox{State: c.state}, false, nil
			})
			if !errors.Is(err, context.DeadlineExceeded) || errors.Is(err, providers.ErrNeverReady) != c.want {
				t.Errorf("%s: got %v; want a timeout, and ErrNeverReady=%t", name, err, c.want)
			}
		})
	}
}
