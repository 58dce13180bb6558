package finance

import (
	"crypto/sha256"
	"fmt"
	"testing"
	"time"

	"github.com/sandmeter/sandmeter/internal/events"
)

func TestAPackedPlanIsSmallAndLosesNothing(t *testing.T) {
	t.Parallel()
	const n, bytesEach = 5000, 64
	day := DayOf(time.Date(2026, 11, 3, 0, 0, 0, 0, time.UTC))
	nth := func(i int) events.Adjustment {
		key := sha256.Sum256(fmt.Append(nil, i))
		return events.Adjustment{
			ID: fmt.Sprintf("reprice-%x-1", key[:16]), UserID: fmt.Sprint("<é>", i/50), AmountMicros: events.Micros(i*7919 - 1e6),
			Reason: "Repricing of sandbox time on 2026-11-03", Origin: events.OriginReprice, Provider: "e2b",
			SandboxID: fmt.Sprint("i", i/50), SessionID: fmt.Sprint("s", i), Labels: events.Labels{"org": "acme"}, From: day.Start, To: day.End,
		}
	}
	var list packedAdjustments
	for i := range n {
		if err := list.add(nth(i)); err != nil {
			t.Fatal(err)
		}
	}
	if err := list.seal(); err != nil || list.data.Len() > n*bytesEach {
		t.Fatalf("%d bytes each, want at most %d: %v", list.data.Len()/n, bytesEach, err)
	}
	read := 0
	err := list.each(func(a events.Adjustment) error {
		if want := nth(read); a.ID != want.ID || a.Origin != want.Origin || compare(a, want) != "" {
			t.Fatalf("got %+v, want %+v", a, want)
		}
		read++
		return nil
	})
	if err != nil || read != n {
		t.Errorf("read %d of %d: %v", read, n, err)
	}
}
