package reconcile

import (
	"context"
	"errors"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/sandmeter/sandmeter/internal/consumer/sandboxes"
	"github.com/sandmeter/sandmeter/internal/consumer/state"
	"github.com/sandmeter/sandmeter/internal/consumer/store"
	"github.com/sandmeter/sandmeter/internal/wait"
)

const tickWorkers = 32

// ticker does the work that falls due and needs no provider: readings, leases, budgets and tidying.
type ticker struct {
	store     *store.Store
	records   *store.Records
	pools     sandboxes.Pools
	scheduler *scheduler
	outbox    *outbox
}

func (t *ticker) run(ctx context.Context) {
	var workers errgroup.Group
	workers.SetLimit(tickWorkers)
	defer workers.Wait() //nolint:errcheck // no worker returns an error
	for {
		it, ok := t.scheduler.ticks.pop(ctx)
		if !ok {
			return
		}
		workers.Go(func() error {
			defer t.scheduler.ticks.finish(it)
			var err error
			if record := t.scheduler.due(it); record != nil {
				err = t.tick(ctx, it.userID, record)
			}
			if err != nil {
				wait.LogRetry(ctx, "metering a user", err)
			}
			t.scheduler.done(it, err)
			return nil
		})
	}
}

// tick does what is due for one user and needs no provider. known is the record as last seen.
func (t *ticker) tick(ctx context.Context, userID string, known *state.Record) error {
	stored := t.outbox.storedRoutine(ctx, known)
	rec, err := t.records.Change(ctx, userID, func(rec state.Change) error {
		for _, d := range stored {
			rec.Sent(d.ref, d.seq, d.streamSeq)
		}
		rec.Tick(t.scheduler.upSince(), t.swept)
		return nil
	})
	if err != nil {
		return err
	}
	if err := t.tidy(ctx, rec); err != nil {
		return err
	}
	return t.outbox.flush(ctx, rec.Record)
}

func (t *ticker) swept(provider string) state.Time {
	if pool := t.pools[provider]; pool != nil {
		return pool.Health.Sweep().Swept
	}
	return 0
}

// tidy moves finished sessions out of the record, and keeps the keys of open ones from expiring.
func (t *ticker) tidy(ctx context.Context, rec state.Change) error {
	moved := rec.Archivable()
	for _, session := range moved {
		if err := t.store.Archive(ctx, rec.Record, session); err != nil {
			return err
		}
	}
	var refreshed []string
	for _, session := range rec.Sessions {
		if !session.Open() || session.RefreshAt() > rec.Now {
			continue
		}
		if err := errors.Join(t.store.Setups.Refresh(ctx, session), t.store.Labels.Refresh(ctx, rec.Record, session)); err != nil {
			return err
		}
		refreshed = append(refreshed, session.ID)
	}
	if moved == nil && refreshed == nil {
		return nil
	}
	_, err := t.records.Change(ctx, rec.UserID, func(rec state.Change) error {
		rec.DropArchived(moved)
		for _, session := range rec.Sessions {
			if slices.Contains(refreshed, session.ID) {
				rec.Refreshed(session)
			}
		}
		return nil
	})
	return err
}
