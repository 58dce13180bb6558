package providers_test

import (
	"context"
	"errors"
	"io"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sandmeter/sandmeter/internal/providers"
)

// failing makes a call that gives each error in turn, and then the number of calls so far.
func failing(calls *int, errs ...error) func(context.Context) (int, error) {
	return func(context.Context) (int, error) {
		if *calls++; *calls <= len(errs) {
			return 0, errs[*calls-1]
		}
		return *calls, nil
	}
}

func TestRetryRepeatsOnlyWhatCanPass(t *testing.T) {
	t.Parallel()
	of := func(kind error) error { return &providers.Error{Kind: kind} }
	fault, busy, limited := of(providers.ErrUnavailable), of(providers.ErrBusy), of(providers.ErrRateLimited)
	for name, test := range map[string]struct {
		errs  []error
		calls int
	}{
		"success":                    {nil, 1},
		"two faults":                 {[]error{fault, fault}, 3},
		"three faults":               {[]error{fault, fault, of(providers.ErrUnavailable)}, 3},
		"waits do not count":         {[]error{busy, fault, limited, limited, busy, fault, busy}, 8},
		"waits do not forget faults": {[]error{fault, busy, fault, busy, fault}, 5},
		"permanent":                  {[]error{&providers.Error{Kind: providers.ErrBusy, Permanent: true}}, 1},
		"quota":                      {[]error{of(providers.ErrQuota)}, 1},
		"not found":                  {[]error{of(providers.ErrNotFound)}, 1},
		"not a provider's":           {[]error{io.ErrShortWrite}, 1},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				var calls int
				value, err := providers.Retry(t.Context(), failing(&calls, test.errs...))
				if calls != test.calls {
					t.Fatalf("made %d calls, want %d", calls, test.calls)
				}
				if calls > len(test.errs) && (err != nil || value != calls) {
					t.Errorf("got %d, %v; want the last call's value", value, err)
				}
				if calls <= len(test.errs) && !errors.Is(err, test.errs[calls-1]) {
					t.Errorf("got %v, want the last call's error", err)
				}
			})
		})
	}
}

func TestRetryTiming(t *testing.T) {
	t.Parallel()
	fault := &providers.Error{Kind: providers.ErrUnavailable}
	limited := &providers.Error{Kind: providers.ErrRateLimited, RetryAfter: 30 * time.Second}
	for name, test := range map[string]struct {
		errs             []error
		deadline, cancel time.Duration
		least, most      time.Duration
		want             error
	}{
		"waits as asked":            {[]error{limited}, time.Hour, time.Hour, 30 * time.Second, 30 * time.Second, nil},
		"no wait past the deadline": {[]error{limited}, 10 * time.Second, time.Hour, 0, 0, limited},
		"cancelled while waiting":   {[]error{limited}, time.Hour, time.Second, time.Second, time.Second, limited},
		"an outage shows quickly":   {[]error{fault, fault, fault}, time.Hour, time.Hour, 100 * time.Millisecond, time.Second, fault},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				ctx, cancel := context.WithTimeout(t.Context(), test.deadline)
				defer cancel()
				defer time.AfterFunc(test.cancel, cancel).Stop()
				start := time.Now()
				_, err := providers.Retry(ctx, failing(new(0), test.errs...))
				if took := time.Since(start); took < test.least || took > test.most || !errors.Is(err, test.want) {
					t.Errorf("got %v after %v, want %v after %v to %v", err, took, test.want, test.least, test.most)
				}
			})
		})
	}
}
