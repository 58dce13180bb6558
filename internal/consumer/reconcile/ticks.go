package reconcile

import (
	"context"
	"log/slog"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/sandmeter/sandmeter/internal/consumer/sandboxes"
	"github.com/sandmeter/sandmeter/internal/consumer/state"
	"github.com/sandmeter/sandmeter/internal/consumer/store"
)

const (
	tickWorkers = 32
	// retryDelay spaces attempts at work that NATS is failing.
	retryDelay = time.Second
)

// ticker does the work that falls due and needs no provider: readings, leases, budgets and tidying.
type ticker struct {
	store     *store.Store
	records   *store.Records
	pools     sandboxes.Pools
	scheduler *scheduler
	outbox    *outbox
	log       *slog.Logger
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
			var delay time.Duration
			if record := t.scheduler.due(it); record != nil {
				if err := t.tick(ctx, it.userID, record); err != nil {
					t.log.Debug("periodic work failed and will be tried again", "error", err)
					delay = retryDelay
				}
			}
			t.scheduler.done(it, delay)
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
		rec.Tick(t.scheduler.up(), t.swept)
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

// tidy moves finished sessions out of the record, and keeps the env of open ones from expiring.
func (t *ticker) tidy(ctx context.Context, rec state.Change) error {
	moved := rec.Archivable()
	for _, session := range moved {
		if err := t.store.ClosedSessions.Archive(ctx, rec.UserID, session); err != nil {
			return err
		}
	}
	var refreshed []string
	for _, session := range rec.Sessions {
		if !session.Open() || session.RefreshAt() > rec.Now {
			continue
		}
		// An env that is already lost cannot be refreshed; the session's commands say so.
		if value, err := t.store.Setups.Load(ctx, session); err == nil {
			if _, err := t.store.Setups.Save(ctx, value); err != nil {
				return err
			}
		}
		refreshed = append(refreshed, session.Setup)
	}
	if moved == nil && refreshed == nil {
		return nil
	}
	_, err := t.records.Change(ctx, rec.UserID, func(rec state.Change) error {
		rec.Sessions = slices.DeleteFunc(rec.Sessions, func(session *state.Session) bool {
			return slices.ContainsFunc(moved, func(m *state.Session) bool {
				return m.Holder == session.Holder && m.Ending == session.Ending && m.ClosedAt == session.ClosedAt
			})
		})
		for _, session := range rec.Sessions {
			if slices.Contains(refreshed, session.Setup) {
				session.SetupSaved = rec.Now
			}
		}
		return nil
	})
	return err
}
