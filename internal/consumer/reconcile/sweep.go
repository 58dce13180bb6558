package reconcile

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"time"

	"github.com/google/uuid"
	lru "github.com/hashicorp/golang-lru/v2"

	"github.com/sandmeter/sandmeter/internal/consumer/sandboxes"
	"github.com/sandmeter/sandmeter/internal/consumer/state"
	"github.com/sandmeter/sandmeter/internal/consumer/store"
	"github.com/sandmeter/sandmeter/internal/providers"
	"github.com/sandmeter/sandmeter/internal/wait"
)

// sweepReserve is the part of the background burst that a sweep leaves to pauses and renewals.
const sweepReserve = 0.15

// sweeper is one consumer's part in the sweeps of one provider.
type sweeper struct {
	store     *store.Store
	records   *store.Records
	pool      *sandboxes.Pool
	scheduler *scheduler
	policy    *state.Policy
	log       *slog.Logger
	self      string
	// applied holds runs that are already in their records. History is read with an overlap, because it lags.
	applied *lru.Cache[string, struct{}]
}

func newSweeper(stored *store.Store, pool *sandboxes.Pool, s *scheduler, policy *state.Policy, log *slog.Logger) *sweeper {
	applied, _ := lru.New[string, struct{}](65536) // fails only for a size below 1
	return &sweeper{
		store: stored, records: stored.Records, pool: pool, scheduler: s, policy: policy,
		log: log.With("provider", pool.Name()), self: uuid.NewString(), applied: applied,
	}
}

// run sweeps whenever a sweep is due and no other consumer has claimed it.
func (w *sweeper) run(ctx context.Context) {
	for wait.For(ctx, min(time.Second, w.policy.MeterInterval/4)) {
		sweep, err := w.edit(ctx, func(sweep *store.Sweep) {
			if sweep.Due <= w.records.Now() && w.scheduler.loaded.Load() {
				sweep.Due, sweep.By = w.claimEnd(), w.self
			}
		})
		if err == nil && sweep.By == w.self {
			w.sweep(providers.InLane(ctx, providers.Background), *sweep)
		}
	}
}

func (w *sweeper) claimEnd() state.Time { return w.records.Now().Add(w.policy.ClaimFor(state.Check)) }

func (w *sweeper) edit(ctx context.Context, edit func(*store.Sweep)) (*store.Sweep, error) {
	sweep, err := w.store.Sweeps.Change(ctx, w.pool.Name(), edit)
	if err == nil {
		w.pool.Health.SetSweep(*sweep)
	}
	return sweep, err
}

func (w *sweeper) sweep(ctx context.Context, last store.Sweep) {
	stopClaim := wait.Every(ctx, w.policy.ClaimFor(state.Check)/3, func(ctx context.Context) {
		// If the claim runs out, another consumer sweeps as well, which does no harm.
		_, _ = w.edit(ctx, func(sweep *store.Sweep) {
			if sweep.By == w.self {
				sweep.Due = w.claimEnd()
			}
		})
	})
	began := w.records.Now()
	awake := w.scheduler.awake(w.pool.Name())
	listErr := w.compare(ctx, awake, began)
	var historyErr error
	if w.pool.Provider.Traits().KeepsHistory {
		historyErr = w.readHistory(ctx, awake, cmp.Or(last.HistoryRead, began))
	}
	stopClaim()
	_, err := w.edit(ctx, func(sweep *store.Sweep) {
		sweep.Due, sweep.By, sweep.Failing = began.Add(w.policy.MeterInterval), "", listErr != nil
		if listErr == nil {
			sweep.Swept = max(sweep.Swept, began)
		}
		if historyErr == nil {
			sweep.HistoryRead = max(sweep.HistoryRead, began)
		}
		sweep.HistoryRead = cmp.Or(sweep.HistoryRead, began)
	})
	if err := errors.Join(listErr, historyErr, err); err != nil && ctx.Err() == nil {
		w.pool.CountFailure("sweep")
		w.log.Warn("could not check the provider's sandboxes; they are metered up to their deadlines", "error", err)
	}
}

// compare marks for a check every sandbox that the provider's list and the records disagree about.
func (w *sweeper) compare(ctx context.Context, awake map[string]userBox, began state.Time) error {
	listed := map[string]bool{}
	var errs []error
	admit := func() error { return w.pool.Pacer.Admit(ctx, sweepReserve) }
	err := w.pool.List(ctx, providers.Filter{RunningOnly: true}, admit, func(seen providers.Sandbox) {
		listed[seen.ID] = true
		if known, ok := awake[seen.ID]; !ok {
			errs = append(errs, w.unexpected(ctx, seen, began))
		} else if known.box.Surprises(seen, w.records.Now()) {
			errs = append(errs, w.markMismatch(ctx, known, began, false))
		}
	})
	if err != nil {
		return err
	}
	for id, known := range awake {
		if !listed[id] && known.box.State == providers.Running {
			errs = append(errs, w.markMismatch(ctx, known, began, true))
		}
	}
	return errors.Join(errs...)
}

func (w *sweeper) markMismatch(ctx context.Context, known userBox, began state.Time, lacked bool) error {
	_, err := w.records.ChangeSandbox(ctx, known.userID, known.box.Ref, func(rec state.Change, box *state.Sandbox) {
		rec.NoteListMismatch(box, began, w.pool.Health.Sweep().Swept, lacked)
	})
	return unlessOneUsers(ctx, err)
}

// unlessOneUsers logs and drops the error of one user's record. A sweep that fails slows everybody's commands and stops their corrections.
func unlessOneUsers(ctx context.Context, err error) error {
	if errors.Is(err, store.ErrBadRecord) {
		wait.LogRetry(ctx, "checking a user's sandboxes", err)
		return nil
	}
	return err
}

// userOf gives the user who has a sandbox by its mark or by adoption, or "" if it is none of ours.
func (w *sweeper) userOf(ctx context.Context, seen providers.Sandbox) (string, error) {
	if userID := w.pool.MarkedUser(seen); userID != "" {
		return userID, nil
	}
	return w.store.Owners.Load(ctx, w.pool.Ref(seen.ID))
}

// unexpected deals with a running sandbox that no record expects to run.
func (w *sweeper) unexpected(ctx context.Context, seen providers.Sandbox, began state.Time) error {
	userID, err := w.userOf(ctx, seen)
	if userID == "" {
		return err
	}
	ref, observation, stray := w.pool.Ref(seen.ID), w.pool.Observation(seen, 0, false), false
	_, err = w.records.Change(ctx, userID, func(rec state.Change) error {
		if box := rec.Sandbox(ref); box != nil {
			stray = false
			rec.NoteListMismatch(box, began, w.pool.Health.Sweep().Swept, false)
		} else if w.pool.MarkedUser(seen) != "" {
			stray = rec.Discover(ref.Provider, observation).Role == state.Stray
		}
		return nil
	})
	if stray && err == nil {
		w.log.Warn("found a sandbox with our mark but no record; it is metered and left running until it is adopted or its user is terminated", "sandbox_id", ref.ID)
	}
	return unlessOneUsers(ctx, err)
}
