package sandboxes

import (
	"context"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/sandmeter/sandmeter/internal/consumer/state"
	"github.com/sandmeter/sandmeter/internal/providers"
)

const (
	tickWorkers  = 32
	choreWorkers = 16
	// retryDelay spaces attempts at work that NATS is failing.
	retryDelay = time.Second
)

// leave is the part of the background burst that each chore leaves to those that matter more.
// What keeps sandboxes alive or stops their cost goes first; polling takes only what is spare.
var leave = map[state.TaskKind]float64{state.Find: 0.05, state.Check: 0.1, state.Cost: 0.25, state.Poll: 0.75}

func (s *Service) dispatchTicks(ctx context.Context) {
	var workers errgroup.Group
	workers.SetLimit(tickWorkers)
	defer workers.Wait() //nolint:errcheck // no worker returns an error
	for {
		it, ok := s.agenda.ticks.pop(ctx)
		if !ok {
			return
		}
		workers.Go(func() error {
			var delay time.Duration
			if record := s.agenda.due(it); record != nil {
				if err := s.tick(ctx, it.userID, record); err != nil {
					s.log.Debug("periodic work failed and will be tried again", "error", err)
					delay = retryDelay
				}
			}
			s.agenda.done(it, delay)
			return nil
		})
	}
}

// tick does what is due for one user and needs no provider. known is the record as last seen.
func (s *Service) tick(ctx context.Context, userID string, known *state.Record) error {
	stored := s.storedRoutine(ctx, known)
	tx, err := s.records.change(ctx, userID, func(tx state.Change) error {
		for _, d := range stored {
			tx.Sent(d.ref, d.seq, d.streamSeq)
		}
		tx.Tick(s.agenda.up(), s.swept)
		return nil
	})
	if err != nil {
		return err
	}
	if err := s.tidy(ctx, tx); err != nil {
		return err
	}
	return s.flush(ctx, tx.Record)
}

func (s *Service) swept(provider string) state.Time {
	if b := s.backends[provider]; b != nil {
		return b.sweep.Load().Swept
	}
	return 0
}

// tidy moves finished sessions out of the record, and keeps the env of open ones from expiring.
func (s *Service) tidy(ctx context.Context, tx state.Change) error {
	moved := tx.Archivable()
	for _, session := range moved {
		if err := s.shelf.archive(ctx, tx.UserID, session); err != nil {
			return err
		}
	}
	var refreshed []string
	for _, session := range tx.Sessions {
		if !session.Open() || session.RefreshAt() > tx.Now {
			continue
		}
		// An env that is already lost cannot be refreshed; the session's commands say so.
		if value, err := s.shelf.setup(ctx, session); err == nil {
			if _, err := s.shelf.saveSetup(ctx, value); err != nil {
				return err
			}
		}
		refreshed = append(refreshed, session.Setup)
	}
	if moved == nil && refreshed == nil {
		return nil
	}
	_, err := s.records.change(ctx, tx.UserID, func(tx state.Change) error {
		tx.Sessions = slices.DeleteFunc(tx.Sessions, func(session *state.Session) bool {
			return slices.ContainsFunc(moved, func(m *state.Session) bool {
				return m.Holder == session.Holder && m.Ending == session.Ending && m.ClosedAt == session.ClosedAt
			})
		})
		for _, session := range tx.Sessions {
			if slices.Contains(refreshed, session.Setup) {
				session.SetupSaved = tx.Now
			}
		}
		return nil
	})
	return err
}

// dispatchChores starts one kind of chore at one provider. Each kind has its own
// workers, so reads that hang never hold up a pause.
func (s *Service) dispatchChores(ctx context.Context, b *backend, chore state.TaskKind) {
	lane := providers.Background
	if chore == state.Kill {
		lane = providers.Urgent
	}
	ctx = providers.InLane(ctx, lane)
	var workers errgroup.Group
	workers.SetLimit(choreWorkers)
	defer workers.Wait() //nolint:errcheck // no worker returns an error
	for {
		it, ok := s.agenda.chores[lineKey{b.Name(), chore}].pop(ctx)
		if !ok {
			return
		}
		if s.agenda.due(it) == nil {
			s.agenda.done(it, 0)
			continue
		}
		if lane == providers.Background && b.Pacer.Admit(ctx, leave[chore]) != nil {
			return
		}
		// The next admission waits for this claim, and so sees the request that follows it.
		claimed := make(chan struct{})
		workers.Go(func() error {
			record := s.claim(ctx, it)
			close(claimed)
			if record != nil {
				s.do(ctx, b, record, it.task)
			}
			return nil
		})
		<-claimed
	}
}

// claim gives the record if this consumer now has the task, and otherwise nil.
func (s *Service) claim(ctx context.Context, it item) *state.Record {
	won := false
	tx, err := s.records.change(ctx, it.userID, func(tx state.Change) error {
		won = tx.Claim(it.task)
		return nil
	})
	if err != nil {
		s.agenda.done(it, retryDelay)
		return nil
	}
	s.agenda.done(it, 0)
	if !won {
		return nil
	}
	return tx.Record
}
