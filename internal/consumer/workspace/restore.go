package workspace

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/sandmeter/sandmeter/internal/consumer/state"
	"github.com/sandmeter/sandmeter/internal/consumer/workspace/transfer"
)

// Arrival is a session that is about to be given a sandbox which is ready.
type Arrival struct {
	UserID, SessionID string
	Box               state.Ref
	// Resumed means that the sandbox was paused until now, so its disk may have gone back in time.
	Resumed bool
	// FallbackFrom is a provider that has failed the session.
	FallbackFrom string
}

// Prepare brings a sandbox up to date with its workspace. If the files cannot be had, it still gives nil: the
// session goes on without them, and the record says so. After an error the sandbox must not be given to the session.
func (s *Service) Prepare(ctx context.Context, arrival Arrival) error {
	if s.store == nil {
		return nil
	}
	rec, err := s.records.Read(ctx, arrival.UserID)
	if err != nil {
		return err
	}
	session, box := rec.Session(arrival.SessionID, rec.Now), rec.Sandbox(arrival.Box)
	if session == nil || box == nil {
		return nil
	}
	sources := rec.Sources(session, box.Ref)
	for _, source := range sources {
		if err := s.saveSource(ctx, rec, source, arrival); err != nil {
			return err
		}
	}
	needed := func(rec state.Change, box *state.Sandbox) bool {
		checkpoints := rec.CheckpointsOf(box.Workspace)
		mayHaveRolledBack := (arrival.Resumed || box.Rollbacks.Untold) && checkpoints != nil && checkpoints.Head.Rev > 0
		unborn := box.Fresh && checkpoints.CopyIn(box.Ref).Saved == 0
		return unborn || rec.Behind(box) || mayHaveRolledBack
	}
	if sources == nil && !needed(rec, box) {
		return nil
	}
	a, err := s.claim(ctx, arrival.UserID, box.Ref, true, needed)
	if a != nil {
		err = a.prepare(ctx, arrival.SessionID)
		a.endLater(ctx)
	}
	if errors.Is(err, errStopped) && !errors.Is(err, transfer.ErrHalfRestored) {
		return nil // giving it to the session will fail too, or else its checkpoints were just erased
	}
	return err
}

// saveSource checkpoints a sandbox that the session is leaving, if that can be done soon. Only
// for fresh is a failure an error, since nothing would ever bring the files of a retired sandbox.
func (s *Service) saveSource(ctx context.Context, rec state.Change, source *state.Sandbox, arrival Arrival) error {
	pool, fresh, limit := s.pools[source.Provider], rec.Replacing(source), rec.Policy.AcquireTimeout
	if pool == nil || pool.Health.BreakerOpen() || source.Trouble.Since != 0 {
		return nil
	}
	if !fresh {
		limit /= 4
		if source.Provider == arrival.FallbackFrom && !pool.Health.Drained() {
			return nil
		}
	}
	callCtx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	asleep := func(rec state.Change, box *state.Sandbox) bool { return !box.Running(rec.Now) }
	if pool.WakeIf(ctx, callCtx, arrival.UserID, source.Ref, asleep) != nil {
		return ctx.Err()
	}
	// The checkpoint at the end of the last session may be under way, and then there is no need of another.
	a, err := s.claim(callCtx, arrival.UserID, source.Ref, false, func(rec state.Change, box *state.Sandbox) bool {
		return !rec.CheckpointsOf(box.Workspace).CopyIn(box.Ref).Settled
	})
	if a != nil {
		_, err = a.save(callCtx)
		a.endLater(ctx)
	}
	switch {
	case !fresh || err == nil || (unreachable(err) && callCtx.Err() == nil):
		return ctx.Err()
	case callCtx.Err() != nil:
		err = errors.New("it took longer than ACQUIRE_TIMEOUT; send checkpoint first")
	}
	return refusal(ctx, fmt.Errorf("fresh needs one of %s, but %w", source.Ref, err))
}

// prepare notes a new sandbox's own files, and restores the workspace's.
func (a *attempt) prepare(ctx context.Context, sessionID string) error {
	var told state.Restored
	var fresh, restores, shared, maybeHalf bool
	_, err := a.service.records.Change(ctx, a.userID, func(rec state.Change) error {
		checkpoints, session := rec.Own(a.Attempt), rec.Session(sessionID, rec.Now)
		if checkpoints == nil || session == nil {
			return errStopped
		}
		box := rec.Sandbox(a.Ref)
		fresh, restores, shared, maybeHalf = box.Fresh, checkpoints.Head.Rev > 0, rec.HeldByAnother(box, session), rec.Restoring(box)
		if restores {
			told = rec.BeginRestore(a.Attempt, session)
		}
		return nil
	})
	if err != nil {
		return err
	}
	if fresh {
		birthErr := a.job.Birth(ctx)
		if unreachable(birthErr) || ctx.Err() != nil {
			return errors.Join(birthErr, ctx.Err())
		}
		if !restores {
			a.logOutcome(birthErr)
			_, err = a.change(ctx, func(rec state.Change) { rec.NoteCheckpoint(a.Attempt, a.outcome(transfer.Saved{}, birthErr)) })
		}
	}
	if !restores {
		return err
	}
	return a.restore(ctx, told, shared, maybeHalf)
}

func (a *attempt) restore(ctx context.Context, told state.Restored, shared, maybeHalf bool) error {
	began := time.Now()
	r, err := a.job.Restore(ctx, shared, maybeHalf)
	if ctx.Err() != nil {
		return ctx.Err()
	}
	a.service.metrics.countRestore(r, err, time.Since(began))
	if err != nil {
		a.log.Warn("could not bring a sandbox's files up to date", "error", err)
	}
	if errors.Is(err, transfer.ErrHalfRestored) {
		return err
	}
	var done *state.Restored
	var failure string
	if r.Wrote {
		told.Conflicts, told.Complete, done = r.Conflicts, told.Complete && err == nil, &told
	}
	if err != nil && r.SaveErr == nil && !errors.Is(err, transfer.ErrBusy) {
		failure = "the latest files could not be restored, and come at a later acquire: " + inWords(err)
	}
	_, err = a.change(ctx, func(rec state.Change) {
		if !r.Saved.Skipped {
			rec.NoteCheckpoint(a.Attempt, a.outcome(transfer.Saved{Unreadable: r.Saved.Unreadable}, r.SaveErr))
		}
		through := rec.Own(a.Attempt).CopyIn(a.Ref).Through
		if r.Saved.Answered {
			through = a.job.Seen().Through()
		}
		rec.EndRestore(a.Attempt, through, done, failure)
	})
	return err
}
