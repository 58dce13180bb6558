package clock_test

import (
	"context"
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	"github.com/sandmeter/sandmeter/internal/clock"
)

var skews = []time.Duration{0, 2 * time.Second, -2 * time.Second, 30 * time.Second, -30 * time.Second, 10 * time.Minute, -10 * time.Minute}

func start() time.Time { return time.Date(2026, 12, 1, 12, 0, 0, 0, time.UTC) }

func TestClockTellsTheSourcesTimeWhateverTheMachineSays(t *testing.T) {
	const oneWay = 3 * time.Millisecond
	for _, machineSkew := range skews {
		for _, sourceSkew := range skews {
			now := start()
			c := clock.New(func() time.Time { return now.Add(machineSkew) })
			err := c.Sync(t.Context(), func(context.Context) (time.Time, error) {
				now = now.Add(2 * oneWay)
				return now.Add(sourceSkew - oneWay), nil
			})
			now = now.Add(time.Hour)
			if off := c.Since(now.Add(sourceSkew)); err != nil || off.Abs() > oneWay {
				t.Errorf("machine %s, source %s: the clock is off by %s (%v)", machineSkew, sourceSkew, off, err)
			}
			if got := c.MachineOffset(); (got - machineSkew + sourceSkew).Abs() > oneWay {
				t.Errorf("machine %s, source %s: the machine's offset is given as %s", machineSkew, sourceSkew, got)
			}
		}
	}
}

func TestWholeSecondsNarrowToTheOffsetAndFollowAClockThatIsSet(t *testing.T) {
	const roundTrip = 20 * time.Millisecond
	var offset clock.Offset
	now := start()
	for _, skew := range skews {
		for i := range 20 {
			now = now.Add(1370 * time.Millisecond)
			stamp := now.Add(roundTrip/2 + skew).Truncate(time.Second)
			offset.Add(clock.Sample{Sent: now, Received: now.Add(roundTrip), Stamp: stamp, Resolution: time.Second})
			got, _ := offset.Get()
			if miss := (got - skew).Abs(); miss > time.Second || (i == 19 && miss > 100*time.Millisecond) || (skew == 0 && got != 0) {
				t.Fatalf("after %d samples, an offset of %s is taken for %s", i+1, skew, got)
			}
		}
	}
}

func TestSlowAnswerDoesNotMoveAGoodEstimate(t *testing.T) {
	var offset clock.Offset
	now := start()
	offset.Add(clock.Sample{Sent: now, Received: now, Stamp: now.Add(time.Minute)})
	offset.Add(clock.Sample{Sent: now, Received: now.Add(time.Hour), Stamp: now.Add(time.Minute)})
	if got, _ := offset.Get(); got != time.Minute {
		t.Fatalf("the offset is %s, want 1m", got)
	}
}

func TestTransportBelievesOnlyMarkedRequestsThatTheServerAnswered(t *testing.T) {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Date", start().Add(-90*time.Second).Format(http.TimeFormat))
		if r.URL.Path == "/proxy" {
			w.WriteHeader(http.StatusBadGateway)
		}
	}))
	defer server.Close()
	var offset clock.Offset
	client := http.Client{Transport: clock.Transport{Next: server.Client().Transport, Clock: clock.New(start)}}
	get := func(ctx context.Context, path string) (time.Duration, bool) {
		req, err := http.NewRequestWithContext(ctx, http.MethodGet, server.URL+path, nil)
		if err != nil {
			t.Fatal(err)
		}
		resp, err := client.Do(req)
		if err != nil {
			t.Fatal(err)
		}
		resp.Body.Close()
		return offset.Get()
	}
	if _, measured := get(t.Context(), "/"); measured {
		t.Fatal("an unmarked request was measured")
	}
	if _, measured := get(clock.Measuring(t.Context(), &offset), "/proxy"); measured {
		t.Fatal("a proxy's error was measured")
	}
	if got, _ := get(clock.Measuring(t.Context(), &offset), "/"); got != -89500*time.Millisecond {
		t.Fatalf("the offset is %s, want the middle of the second that begins 90 s behind", got)
	}
}
