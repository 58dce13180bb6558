package workspace

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"time"

	"github.com/sandmeter/sandmeter/internal/consumer/state"
	"github.com/sandmeter/sandmeter/internal/consumer/workspace/objects"
	"github.com/sandmeter/sandmeter/internal/consumer/workspace/transfer"
	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/providers"
	"github.com/sandmeter/sandmeter/internal/wait"
)

// errStopped means that the sandbox was paused or terminated meanwhile, or that another consumer took the claim over.
var errStopped = errors.New("the sandbox is no longer available for a checkpoint")

// attempt is a claim on one sandbox's files, whose lease is kept until end. It is its job's [transfer.Record].
type attempt struct {
	state.Attempt
	service *Service
	userID  string
	job     *transfer.Job
	log     *slog.Logger
	// failing is the error that the record had.
	failing string
	// awaited means that a command waits for it.
	awaited bool
	// reserved is the memory that the job has.
	reserved  reservation
	stopLease func()
}

// claim waits until a sandbox's files are free, and takes them. With wanted, an acquire is waiting for this sandbox.
// needed, if set, is asked in the same change; once it gives false, so does claim give nil.
func (s *Service) claim(ctx context.Context, userID string, ref state.Ref, wanted bool, needed func(state.Change, *state.Sandbox) bool) (*attempt, error) {
	for poll := wait.Poll.Backoff(); ; {
		var won, unneeded bool
		rec, err := s.records.Change(ctx, userID, func(rec state.Change) error {
			box := rec.Sandbox(ref)
			if !rec.MayTouch(box) || s.pools[ref.Provider] == nil {
				return errStopped
			}
			unneeded = needed != nil && !needed(rec, box)
			if won = !unneeded && !box.Claimed(state.Checkpoint, rec.Now); won {
				rec.Take(box, state.Checkpoint)
			} else if wanted && !unneeded && box.WantedUntil < rec.Now.Add(rec.Policy.AcquireTimeout/2) {
				rec.Reserve(box)
			}
			return nil
		})
		switch {
		case err != nil || unneeded:
			return nil, err
		case won:
			a := s.begin(ctx, rec, rec.Sandbox(ref), wanted)
			a.awaited, a.job.Urgent = true, true
			return a, nil
		case !poll.Wait(ctx):
			return nil, ctx.Err()
		}
	}
}

// begin takes up the claim that a change has just stored.
func (s *Service) begin(ctx context.Context, claimed state.Change, box *state.Sandbox, wanted bool) *attempt {
	checkpoints := claimed.CheckpointsOf(box.Workspace)
	own := checkpoints.CopyIn(box.Ref)
	a := &attempt{
		Attempt: claimed.AttemptOn(box), service: s, userID: claimed.UserID, failing: own.Error,
		log: s.log.With("provider", box.Provider, "sandbox_id", box.ID),
	}
	a.job = &transfer.Job{
		Box: s.pools[box.Provider].Box(box.ID), Store: s.store, Record: a, Lineage: checkpoints.Lineage, Attempt: a.Name,
		Stored: transfer.Stored(own.Stored), MaxBytes: s.maxBytes, AskQuiet: box.Meter.Holders() == nil, Delivered: checkpoints.SeenByAny(),
	}
	every := min(claimed.Policy.ClaimFor(state.Checkpoint), claimed.Policy.AcquireTimeout) / 3
	a.stopLease = wait.Every(context.WithoutCancel(ctx), every, func(ctx context.Context) {
		// An attempt whose lease runs out finds that out before it changes anything.
		_, _ = a.change(ctx, func(rec state.Change) { rec.KeepAttempt(a.Attempt, wanted) })
	})
	return a
}

func (a *attempt) change(ctx context.Context, edit func(state.Change)) (state.Change, error) {
	return a.service.records.Change(ctx, a.userID, func(rec state.Change) error {
		edit(rec)
		return nil
	})
}

// save takes a checkpoint and records how that went.
func (a *attempt) save(ctx context.Context) (*events.CheckpointResult, error) {
	began := time.Now()
	saved, err := a.job.Save(ctx)
	a.job.Finish(ctx)
	if ctx.Err() != nil || errors.Is(err, errStopped) {
		return nil, errors.Join(err, ctx.Err())
	}
	rec, changeErr := a.change(ctx, func(rec state.Change) { rec.NoteCheckpoint(a.Attempt, a.outcome(saved, err)) })
	a.service.metrics.countCheckpoint(saved, err, time.Since(began))
	a.logOutcome(err)
	if err != nil || changeErr != nil {
		return nil, errors.Join(err, changeErr)
	}
	checkpoints := rec.Own(a.Attempt)
	if checkpoints == nil {
		return nil, errStopped
	}
	return &events.CheckpointResult{At: a.Began.UTC(), Files: checkpoints.Head.Files, Bytes: checkpoints.Head.Bytes, StoredBytes: saved.StoredBytes}, nil
}

func (a *attempt) outcome(saved transfer.Saved, err error) state.Outcome {
	down := unreachable(err) && !errors.Is(err, providers.ErrRateLimited)
	missing := errors.Is(err, objects.ErrNotFound)
	if missing {
		err = fmt.Errorf("the workspace store has lost the latest checkpoint; if that lasts, all files are stored afresh: %w", err)
	}
	return state.Outcome{Error: inWords(err), Through: a.job.Seen().Through(), Quiet: saved.Quiet, Unreadable: saved.Unreadable, Down: down, Missing: missing}
}

// inWords bounds an error that goes into the record.
func inWords(err error) string {
	if err == nil {
		return ""
	}
	return fmt.Sprintf("%.400s", strings.Join(strings.Fields(err.Error()), " "))
}

// logOutcome logs when checkpoints begin to fail, and when they work again.
func (a *attempt) logOutcome(err error) {
	if err != nil && a.failing == "" {
		a.log.Warn("checkpoints of a sandbox are failing, and will be tried again", "error", err)
	} else if err == nil && a.failing != "" {
		a.log.Info("checkpoints of a sandbox work again")
	}
}

// endLater is end, for a caller that somebody waits for.
func (a *attempt) endLater(ctx context.Context) {
	ctx, cancel := context.WithCancel(context.WithoutCancel(ctx))
	stop := context.AfterFunc(a.service.closing, cancel)
	a.service.tidying.Go(func() {
		defer cancel()
		defer stop()
		a.end(ctx)
	})
}

// end tidies the store, and gives the claim back.
func (a *attempt) end(ctx context.Context) {
	swept, err := a.tidy(ctx)
	if err != nil && ctx.Err() == nil && !errors.Is(err, errStopped) && a.failing == "" {
		a.log.Warn("could not tidy a workspace's checkpoints, and will try again", "error", err)
	}
	a.stopLease()
	a.reserved.release()
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), time.Second)
	defer cancel()
	// A claim that is not given back runs out.
	_, _ = a.change(ctx, func(rec state.Change) { rec.EndAttempt(a.Attempt, a.job.Littered(), swept) })
}

func (a *attempt) tidy(ctx context.Context) (swept int, err error) {
	a.job.Finish(ctx)
	if err := a.job.Discard(ctx); err != nil {
		return 0, err
	}
	rec, checkpoints, err := a.read(ctx)
	if err != nil {
		return 0, err
	}
	// Litter may be what fills the store, so it goes first.
	if checkpoints.Littered > 0 {
		if err := a.job.Sweep(ctx); err != nil {
			return 0, err
		}
	}
	err = a.job.Compact(ctx, rec.SeenByAll(checkpoints))
	return checkpoints.Littered, errors.Join(err, a.job.Discard(ctx))
}

func (a *attempt) read(ctx context.Context) (state.Change, *state.Checkpoints, error) {
	rec, err := a.service.records.Read(ctx, a.userID)
	if err != nil {
		return rec, nil, err
	}
	if checkpoints := rec.Own(a.Attempt); checkpoints != nil {
		return rec, checkpoints, nil
	}
	return rec, nil, errStopped
}

// Head implements [transfer.Record].
func (a *attempt) Head(ctx context.Context) (transfer.Head, error) {
	head, _, err := a.Attempts(ctx)
	return head, err
}

// Attempts implements [transfer.Record].
func (a *attempt) Attempts(ctx context.Context) (head transfer.Head, live []string, err error) {
	_, checkpoints, err := a.read(ctx)
	if err != nil {
		return head, nil, err
	}
	for _, own := range checkpoints.Copies {
		live = append(live, own.Attempt)
	}
	return transfer.Head(checkpoints.Head), live, nil
}

// Swap implements [transfer.Record].
func (a *attempt) Swap(ctx context.Context, old, next transfer.Head, stored transfer.Stored) (swapped bool, err error) {
	_, err = a.service.records.Change(ctx, a.userID, func(rec state.Change) error {
		checkpoints := rec.Own(a.Attempt)
		if checkpoints == nil {
			return errStopped
		}
		swapped = checkpoints.SwapHead(a.Attempt, state.Head(old), state.Head(next), state.StoredListing(stored))
		return nil
	})
	return swapped, err
}

// Proceed implements [transfer.Record].
func (a *attempt) Proceed(ctx context.Context) error {
	rec, _, err := a.read(ctx)
	if err == nil && !rec.MayTouch(rec.Sandbox(a.Ref)) {
		return errStopped
	}
	return err
}

// Reserve implements [transfer.Record].
func (a *attempt) Reserve(ctx context.Context, paths int, bytes int64) error {
	return a.service.memory.grow(ctx, &a.reserved, a.userID, a.awaited, memoryFor(paths, bytes))
}
