package stack

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/sandmeter/sandmeter/internal/consumer/state"
	"github.com/sandmeter/sandmeter/internal/meter"
	"github.com/sandmeter/sandmeter/internal/streams"
)

const (
	// windDownLimit is how long a stop waits for the providers to pause what is idle.
	windDownLimit = 15 * time.Second
	// soonestPause is the least IDLE_PAUSE_AFTER.
	soonestPause = time.Second
)

// LeftRunning is a real sandbox that outlives its stack.
type LeftRunning struct {
	Identity string `json:"identity"`
	UserID   string `json:"user_id"`
	// Held means that a session has it open. Otherwise it could not be paused.
	Held bool `json:"held"`
	// Until is when the provider will pause it by itself, if that is known.
	Until time.Time `json:"until,omitzero"`
}

func (l LeftRunning) String() string {
	why, until := "it could not be paused", "its timeout ends"
	if l.Held {
		why = "a session holds it"
	}
	if !l.Until.IsZero() {
		until = l.Until.Local().Format("15:04 MST")
	}
	return fmt.Sprintf("Sandbox %s of user %q is still running, because %s. The provider bills it until %s, and then pauses it. The next start meters that time.",
		l.Identity, l.UserID, why, until)
}

// windDown has the consumer pause the idle sandboxes, so that each pause is metered like any other.
func (s *Stack) windDown(ctx context.Context) ([]LeftRunning, error) {
	for deadline := time.Now().Add(windDownLimit); ; time.Sleep(50 * time.Millisecond) {
		left, settled, err := s.stillRunning(ctx)
		if err != nil {
			return nil, fmt.Errorf("cannot tell which sandboxes still run: %w", err)
		}
		if settled || time.Now().After(deadline) {
			if s.StandIns != nil {
				return nil, nil // they stop with the stack
			}
			return left, nil
		}
		if s.consumer.IdlePauseAfter > soonestPause {
			s.stopConsumer()
			s.consumer.IdlePauseAfter, s.consumer.HTTPAddr = soonestPause, ""
			s.startConsumer()
		}
	}
}

// stillRunning gives the sandboxes that run, and whether there is nothing left to wait for.
func (s *Stack) stillRunning(ctx context.Context) (left []LeftRunning, settled bool, err error) {
	bucket, err := s.js.KeyValue(ctx, streams.BucketUsers)
	if err != nil {
		return nil, false, err
	}
	watcher, err := bucket.WatchAll(ctx)
	if err != nil {
		return nil, false, err
	}
	defer func() { _ = watcher.Stop() }()
	settled = true
	for entry := range watcher.Updates() {
		if entry == nil {
			return left, settled, nil
		}
		record, err := streams.Decode[state.Record](entry.Value())
		if err != nil {
			return nil, false, err
		}
		if record == nil {
			continue
		}
		creating := slices.ContainsFunc(record.Creates, func(c *state.Create) bool { return !c.Abandoned })
		settled = settled && len(record.Outbox) == 0 && !creating
		for _, box := range record.Sandboxes {
			if !box.Awake() {
				continue
			}
			l := LeftRunning{Identity: box.String(), UserID: record.UserID, Held: box.Meter.Holders() != nil}
			if box.Run.To != 0 && box.Run.To != meter.Forever {
				l.Until = box.Run.To.UTC()
			}
			left = append(left, l)
			settled = settled && (l.Held || box.Role == state.Stray || !slices.Contains(s.Providers, box.Provider))
		}
	}
	return nil, false, fmt.Errorf("reading the user records broke off: %w", context.Cause(ctx))
}
