package sessions

import (
	"context"
	"errors"
	"slices"

	"github.com/sandmeter/sandmeter/internal/consumer/sandboxes"
	"github.com/sandmeter/sandmeter/internal/consumer/state"
	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/providers"
)

// Stopped says why the commands with a session's tag were told to end, or gives
// "" if they were not. confirmed means that none of them is left in the sandbox.
func (s *Service) Stopped(ctx context.Context, userID, sessionID, tag string, ref state.Ref) (why events.Status, confirmed bool, err error) {
	rec, err := s.records.Read(ctx, userID)
	if err != nil {
		return "", false, err
	}
	box := rec.Sandbox(ref)
	if box != nil {
		if i := slices.IndexFunc(box.Stops, func(stop state.Stop) bool { return stop.Tag == tag }); i >= 0 {
			return box.Stops[i].Reason, false, nil
		}
	}
	confirmed = box == nil || box.Role != state.ToDestroy || box.State == providers.Gone
	switch session := rec.Session(sessionID, rec.Now); {
	case session != nil && (session.Exhausted || session.OverLimit || session.Tag != tag):
		return events.StatusBudgetExceeded, confirmed, nil
	case session == nil || !session.Open():
		return events.StatusCancelled, confirmed, nil
	}
	return "", false, nil
}

// RolledBack reports whether a sandbox's disk may have gone back in time since a command was sent
// to it under the given binding. If so, nothing that the sandbox says of that command is proof.
func (s *Service) RolledBack(ctx context.Context, userID string, sent state.Binding) (bool, error) {
	rec, err := s.records.Read(ctx, userID)
	return err == nil && rec.RolledBackSince(sent), err
}

// Fate is what has become of a sandbox that a command lost touch with.
type Fate int

const (
	// Unclear: following the command again may work.
	Unclear Fate = iota
	// Terminated: we destroyed it, and the command with it.
	Terminated
	// Lost: it is gone or broken, and nothing more can be learnt from it.
	Lost
)

// Recover finds out why a command lost touch with its sandbox, and resumes the sandbox if its session still holds it.
func (s *Service) Recover(ctx, callCtx context.Context, userID, sessionID string, ref state.Ref) (Fate, error) {
	box, err := s.records.ChangeSandbox(ctx, userID, ref, state.Change.RequireProbe)
	pool := s.pools[ref.Provider]
	if err != nil || pool == nil {
		return Unclear, err
	}
	if box != nil && box.State != providers.Gone {
		if box, err = pool.Observe(ctx, callCtx, userID, box); err != nil {
			return Unclear, ctx.Err()
		}
	}
	switch {
	case box != nil && box.State == providers.Gone && box.TerminatedBy != "":
		return Terminated, nil
	case box == nil || box.State == providers.Gone || box.State == providers.Broken:
		return Lost, nil
	case box.Awake() || box.Dead():
		return Unclear, nil
	}

	err = pool.WakeIf(ctx, callCtx, userID, ref, func(rec state.Change, box *state.Sandbox) bool {
		session := rec.Session(sessionID, rec.Now)
		return session != nil && box.Meter.Held(session.Holder)
	})
	if errors.Is(err, sandboxes.ErrUnusable) {
		return Lost, nil
	}
	return Unclear, ctx.Err()
}
