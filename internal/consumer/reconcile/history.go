package reconcile

import (
	"context"
	"fmt"
	"time"

	"github.com/sandmeter/sandmeter/internal/consumer/state"
	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/meter"
	"github.com/sandmeter/sandmeter/internal/providers"
)

// readHistory puts the provider's finished runs into the records. Only this finds a run that began and ended between two sweeps.
func (w *sweeper) readHistory(ctx context.Context, awake map[string]userBox, since state.Time) error {
	if err := w.pool.Pacer.Admit(ctx, sweepReserve); err != nil {
		return err
	}
	// No list is made while this waits, so a read that hangs may cost about one sweep.
	callCtx, cancel := context.WithTimeout(ctx, max(w.policy.MeterInterval, 15*time.Second))
	defer cancel()
	overlap := min(max(3*w.policy.MeterInterval, 30*time.Second), 10*time.Minute)
	ahead, _ := w.pool.ClockOffset.Get()
	runs, err := w.pool.Provider.History(callCtx, "", since.Add(ahead-overlap).UTC())
	if err != nil {
		return err
	}
	for _, run := range runs {
		key := fmt.Sprint(run.SandboxID, " ", meter.At(run.To))
		if w.applied.Contains(key) || !events.ValidID(run.SandboxID) {
			continue
		}
		userID := awake[run.SandboxID].userID
		if userID == "" {
			if userID, err = w.userOf(ctx, providers.Sandbox{ID: run.SandboxID, Mark: run.Mark}); err != nil {
				return err
			}
		}
		if userID != "" {
			if err := w.applyRun(ctx, userID, run); err != nil {
				return err
			}
		}
		w.applied.Add(key, struct{}{})
	}
	return nil
}

func (w *sweeper) applyRun(ctx context.Context, userID string, run providers.Run) error {
	_, err := w.records.Change(ctx, userID, func(rec state.Change) error {
		if box := rec.Sandbox(w.pool.Ref(run.SandboxID)); box != nil {
			rec.ApplyHistory(box, []providers.Run{run}, w.pool.ClockBounds())
		} else if run.Killed {
			// A create that was never heard of again may have run and been killed, and then no list shows it.
			gone := providers.Sandbox{ID: run.SandboxID, State: providers.Gone, RunStarted: run.From, RunEnded: run.To}
			rec.CompleteCreate(run.Mark.Token, w.pool.Observation(gone, 0, false))
		}
		return nil
	})
	return unlessOneUsers(ctx, err)
}
