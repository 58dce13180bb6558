// Package workspace keeps a copy of each user's files outside the providers, and
// brings a sandbox up to date from it before a session gets that sandbox.
//
// The user's record says when a checkpoint is due and names the latest one. This
// package claims a sandbox there, has package transfer do the work, and records
// the outcome. A claim has a lease, so any consumer can go on after a crash.
package workspace

import (
	"context"
	"errors"
	"log/slog"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/sandmeter/sandmeter/internal/consumer/sandboxes"
	"github.com/sandmeter/sandmeter/internal/consumer/state"
	"github.com/sandmeter/sandmeter/internal/consumer/store"
	"github.com/sandmeter/sandmeter/internal/consumer/workspace/objects"
	"github.com/sandmeter/sandmeter/internal/consumer/workspace/transfer"
	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/providers"
)

// Options is what a Service is made of.
type Options struct {
	// Store is nil if there is none. The Service then does nothing.
	Store    objects.Store
	MaxBytes int64
	Records  *store.Records
	Pools    sandboxes.Pools
	Log      *slog.Logger
	Metrics  prometheus.Registerer
}

// Service is safe for concurrent use.
type Service struct {
	store    objects.Store
	maxBytes int64
	records  *store.Records
	pools    sandboxes.Pools
	log      *slog.Logger
	metrics  *metrics
	memory   *memory

	// An attempt tidies the store after its caller has been answered. closing ends that, and tidying waits for it.
	closing context.Context
	close   context.CancelFunc
	tidying sync.WaitGroup
}

// New does no I/O.
func New(o Options) *Service {
	s := &Service{
		store: o.Store, maxBytes: o.MaxBytes, records: o.Records, pools: o.Pools, log: o.Log,
		metrics: newMetrics(o.Metrics), memory: newMemory(),
	}
	s.closing, s.close = context.WithCancel(context.Background())
	return s
}

// Close ends the work that outlives its callers. No other method is running by then.
func (s *Service) Close() {
	s.close()
	s.tidying.Wait()
}

// Do carries out a claimed Checkpoint or Erase task.
func (s *Service) Do(ctx context.Context, claimed state.Change, task state.Task) {
	if task.TaskKind == state.Erase {
		err := s.erase(ctx, task.ID, state.EraseTimeout)
		_, _ = s.records.Change(ctx, claimed.UserID, func(rec state.Change) error { // a claim that is not given back runs out
			rec.FinishErasure(task.ID, err == nil)
			return nil
		})
		return
	}
	a := s.begin(ctx, claimed, claimed.Sandbox(task.Ref), false)
	_, _ = a.save(ctx) // the outcome is in the record
	a.end(ctx)
}

// Checkpoint stores the files of a running sandbox as they are now.
func (s *Service) Checkpoint(ctx context.Context, userID string, ref state.Ref) (*events.CheckpointResult, error) {
	if s.store == nil {
		return nil, events.Errorf(events.CodeInvalidCommand, "checkpoint needs WORKSPACE_STORE, and this deployment has none")
	}
	a, err := s.claim(ctx, userID, ref, false, nil)
	if err != nil {
		return nil, err
	}
	defer a.endLater(ctx)
	a.job.Urgent = false // the session's other commands go first
	result, err := a.save(ctx)
	return result, refusal(ctx, err)
}

// refusal gives the error that a caller is answered with. What the provider is to blame for stays as it is, to be tried again.
func refusal(ctx context.Context, err error) error {
	switch {
	case err == nil || ctx.Err() != nil || unreachable(err):
		return err
	case errors.Is(err, transfer.ErrTooLarge), errors.Is(err, objects.ErrFull):
		return events.Errorf(events.CodeLimitExceeded, "no checkpoint was stored: %v", err)
	}
	return events.Errorf(events.CodeWorkspaceUnavailable, "no checkpoint was stored: %v", err)
}

// unreachable reports whether the sandbox or its provider failed, rather than the store or the files.
func unreachable(err error) bool {
	_, byProvider := errors.AsType[*providers.Error](err)
	return byProvider || errors.Is(err, transfer.ErrNoAnswer) || errors.Is(err, errStopped)
}

// Erase empties the folders that a terminate has cut loose. What fails is done in the background.
func (s *Service) Erase(ctx context.Context, record *state.Record, commandID string) (err error) {
	for _, e := range record.Erasures {
		if e.By == commandID && s.store != nil && err == nil {
			err = s.erase(ctx, e.Lineage, s.records.Policy().ClaimFor(state.Destroy))
		}
	}
	return err
}

func (s *Service) erase(ctx context.Context, lineage string, limit time.Duration) error {
	callCtx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	err := transfer.Erase(callCtx, s.store, lineage)
	if err != nil && ctx.Err() == nil {
		s.metrics.eraseFailures.Inc()
		s.log.Warn("could not erase a workspace's checkpoints, and will try again", "lineage", lineage, "error", err)
	}
	return err
}
