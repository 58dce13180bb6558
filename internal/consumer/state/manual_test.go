package state_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/providers"
)

// The figures are those of docs/metering.md.
func TestTheManualsCharge(t *testing.T) {
	w := newWorld(t)
	began := w.Now
	at := func(seconds int) { w.Now = began.Add(time.Duration(seconds) * time.Second) }
	ref := w.open("A", events.E2B)
	at(20)
	w.open("B", events.E2B)
	at(50)
	w.release("A")
	at(70)
	w.release("B")
	at(130)
	w.tick()
	w.see(ref, providers.Sandbox{State: providers.Paused, RunStarted: began.UTC(), RunEnded: began.Add(time.Minute).UTC()}, false)
	w.wantRan(ref, time.Minute)

	var got strings.Builder
	for _, r := range w.stream {
		fmt.Fprint(&got, "\n", r.From.Sub(began.UTC()).Seconds(), " to ", r.To.Sub(began.UTC()).Seconds(), ": ", r.TotalMicros)
		for _, e := range r.Entries {
			fmt.Fprintf(&got, ", %s %s %d", e.Kind, e.SessionID, e.AmountMicros)
		}
	}
	const want = `
0 to 20: 605, compute A 605
20 to 50: 1513, compute A 454, compute B 454
50 to 70: 2118, compute B 605
70 to 130: 3933, idle  1815
60 to 70: 3630, correction B -303
70 to 130: 1815, correction  -1815`
	if got.String() != want {
		t.Errorf("the readings are%s\nwant%s", got.String(), want)
	}
}
