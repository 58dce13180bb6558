package wait_test

import (
	"bytes"
	"context"
	"errors"
	"log/slog"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sandmeter/sandmeter/internal/wait"
)

func TestDelayDoublesUpToItsMax(t *testing.T) {
	for earlier, want := range map[int]time.Duration{
		0: 500 * time.Millisecond, 1: time.Second, 5: 16 * time.Second, 6: 30 * time.Second, 1 << 30: 30 * time.Second,
	} {
		if got := wait.Task.Delay(earlier); got != want {
			t.Errorf("after %d earlier failures the delay is %s, want %s", earlier, got, want)
		}
	}
}

func TestBackoffStaysWithinItsSchedule(t *testing.T) {
	b := wait.Provider.Backoff()
	for range 2 {
		for earlier := range 100 {
			if got, most := b.Next(), wait.Provider.Delay(earlier); got < most/2 || got > most {
				t.Fatalf("after %d earlier failures it waits %s, want %s to %s", earlier, got, most/2, most)
			}
		}
		b.Reset()
	}
}

func TestOnlyTheFirstFailureOfARunIsLogged(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var out bytes.Buffer
		ctx, cancel := context.WithCancel(wait.WithLog(t.Context(), slog.New(slog.NewTextHandler(&out, nil))))
		defer cancel()
		expect := func(when string, want int) {
			t.Helper()
			if got := strings.Count(out.String(), "no room"); got != want {
				t.Fatalf("%s: %d lines, want %d:\n%s", when, got, want, &out)
			}
		}
		full := errors.New("no room")
		for range 3 {
			wait.Request.Backoff().Failed(ctx, "write", full)
		}
		expect("three requests that fail alike", 1)

		time.Sleep(time.Minute)
		b := wait.Loop.Backoff()
		for range 100 {
			b.Failed(ctx, "write", full)
		}
		expect("a long run", 2)
		b.Reset()
		b.Failed(ctx, "write", full)
		expect("a new run", 3)

		time.Sleep(time.Minute)
		cancel()
		if wait.Loop.Backoff().Failed(ctx, "write", full) {
			t.Error("it goes on after its context ended")
		}
		expect("at shutdown", 3)
	})
}
