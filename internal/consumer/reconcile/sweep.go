package sandboxes

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/google/uuid"
	lru "github.com/hashicorp/golang-lru/v2"

	"github.com/sandmeter/sandmeter/internal/consumer/state"
	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/meter"
	"github.com/sandmeter/sandmeter/internal/providers"
	"github.com/sandmeter/sandmeter/internal/streams"
	"github.com/sandmeter/sandmeter/internal/wait"
)

// sweepState is the consumers' shared record of one provider's sweeps. A sweep
// lists all that is running and holds it against the records, so its cost does
// not depend on how many sandboxes are paused.
type sweepState struct {
	// Due is when the next sweep starts or, during one, when the claim of By ends.
	Due state.Time `json:"due"`
	By  string     `json:"by,omitempty"`
	// Swept is when the last complete list began, and Recalled the same for the provider's history.
	Swept    state.Time `json:"swept,omitempty"`
	Recalled state.Time `json:"recalled,omitempty"`
	// Failing means that the last list failed.
	Failing bool `json:"failing,omitempty"`
}

// sweepLeave is the part of the background burst that a sweep leaves to pauses and renewals.
const sweepLeave = 0.15

// sweeper is one consumer's part in the sweeps of one provider.
type sweeper struct {
	*Service
	backend *backend
	self    string
	// recalled holds runs that are already in their records. History is read with an overlap, because it lags.
	recalled *lru.Cache[string, struct{}]
}

func (s *Service) sweepWhenDue(ctx context.Context, b *backend) {
	w := sweeper{s, b, uuid.NewString(), newCache[struct{}](65536)}
	for wait.For(ctx, min(time.Second, s.policy.MeterInterval/4)) {
		state, err := w.edit(ctx, func(state *sweepState) {
			if state.Due <= now() && s.agenda.loaded.Load() {
				state.Due, state.By = w.claimEnd(), w.self
			}
		})
		if err == nil && state.By == w.self {
			w.sweep(providers.InLane(ctx, providers.Background), *state)
		}
	}
}

func (w sweeper) claimEnd() state.Time { return now().Add(w.policy.ClaimFor(state.Check)) }

func (w sweeper) edit(ctx context.Context, edit func(*sweepState)) (*sweepState, error) {
	stored, err := streams.Change(ctx, w.shelf.index, "sweep."+w.backend.Name(), func(state *sweepState) error {
		edit(state)
		return nil
	})
	if err == nil {
		w.backend.sweep.Store(stored.Value)
	}
	return stored.Value, err
}

func (w sweeper) sweep(ctx context.Context, last sweepState) {
	stopClaim := wait.Every(ctx, w.policy.ClaimFor(state.Check)/3, func(ctx context.Context) {
		// If the claim runs out, another consumer sweeps as well, which does no harm.
		_, _ = w.edit(ctx, func(state *sweepState) {
			if state.By == w.self {
				state.Due = w.claimEnd()
			}
		})
	})
	began := now()
	awake := w.agenda.awake(w.backend.Name())
	listErr := w.compare(ctx, awake, began)
	var recallErr error
	if w.backend.Traits().KeepsHistory {
		recallErr = w.recall(ctx, awake, cmp.Or(last.Recalled, began))
	}
	stopClaim()
	_, err := w.edit(ctx, func(state *sweepState) {
		state.Due, state.By, state.Failing = began.Add(w.policy.MeterInterval), "", listErr != nil
		if listErr == nil {
			state.Swept = max(state.Swept, began)
		}
		if recallErr == nil {
			state.Recalled = max(state.Recalled, began)
		}
		state.Recalled = cmp.Or(state.Recalled, began)
	})
	if err := errors.Join(listErr, recallErr, err); err != nil && ctx.Err() == nil {
		w.metrics.choreFailures.WithLabelValues(w.backend.Name(), "sweep").Inc()
		w.backend.log.Warn("could not check the provider's sandboxes; they are metered up to their deadlines", "error", err)
	}
}

// compare marks for a check every sandbox that the provider's list and the records disagree about.
func (w sweeper) compare(ctx context.Context, awake map[string]userBox, began state.Time) error {
	listed := map[string]bool{}
	var errs []error
	admit := func() error { return w.backend.Pacer.Admit(ctx, sweepLeave) }
	err := listAll(ctx, w.backend, providers.Filter{RunningOnly: true}, admit, func(seen providers.Sandbox) {
		listed[seen.ID] = true
		if known, ok := awake[seen.ID]; !ok {
			errs = append(errs, w.unexpected(ctx, seen, began))
		} else if known.box.Surprises(seen, now()) {
			errs = append(errs, w.question(ctx, known.userID, known.box.Ref, began))
		}
	})
	if err != nil {
		return err
	}
	for id, known := range awake {
		if !listed[id] && known.box.State == providers.Running {
			errs = append(errs, w.question(ctx, known.userID, known.box.Ref, began))
		}
	}
	return errors.Join(errs...)
}

// listAll visits every page of a list. admit, if given, is called before each.
func listAll(ctx context.Context, b *backend, filter providers.Filter, admit func() error, visit func(providers.Sandbox)) error {
	const pageTimeout = 15 * time.Second
	for cursor := ""; ; {
		if admit != nil {
			if err := admit(); err != nil {
				return err
			}
		}
		limit, cancel := context.WithTimeout(ctx, pageTimeout)
		page, err := providers.Retry(limit, func(limit context.Context) (providers.Page, error) { return b.List(limit, filter, cursor) })
		cancel()
		if err != nil {
			return err
		}
		for _, seen := range page.Sandboxes {
			if events.ValidID(seen.ID) {
				visit(seen)
			}
		}
		if cursor = page.Next; cursor == "" {
			return nil
		}
	}
}

func (w sweeper) question(ctx context.Context, userID string, ref state.Ref, began state.Time) error {
	_, err := w.records.changeBox(ctx, userID, ref, func(tx state.Change, box *state.Sandbox) { tx.Question(box, began, w.swept(ref.Provider)) })
	return err
}

// markedUser gives the user for whom this deployment made a sandbox, or "".
func (s *Service) markedUser(seen providers.Sandbox) string {
	if seen.Mark.Deployment == s.deployment && events.ValidUserID(seen.Mark.UserID) {
		return seen.Mark.UserID
	}
	return ""
}

// userOf gives the user who has a sandbox by its mark or by adoption, or "" if it is none of ours.
func (w sweeper) userOf(ctx context.Context, seen providers.Sandbox) (string, error) {
	if userID := w.markedUser(seen); userID != "" {
		return userID, nil
	}
	return w.shelf.owner(ctx, state.Ref{Provider: w.backend.Name(), ID: seen.ID})
}

// unexpected deals with a running sandbox that no record expects to run.
func (w sweeper) unexpected(ctx context.Context, seen providers.Sandbox, began state.Time) error {
	userID, err := w.userOf(ctx, seen)
	if userID == "" {
		return err
	}
	ref, sighting, stray := state.Ref{Provider: w.backend.Name(), ID: seen.ID}, w.sighting(w.backend, seen, 0, false), false
	_, err = w.records.change(ctx, userID, func(tx state.Change) error {
		if box := tx.Sandbox(ref); box != nil {
			stray = false
			tx.Question(box, began, w.swept(ref.Provider))
		} else if w.markedUser(seen) != "" {
			stray = tx.Discover(ref.Provider, sighting).Role == state.Stray
		}
		return nil
	})
	if stray && err == nil {
		w.logFor(ref).Warn("found a sandbox with our mark but no record; it is metered and left running until it is adopted or its user is terminated")
	}
	return err
}

// recall puts the provider's finished runs into the records. Only this finds a run that began and ended between two sweeps.
func (w sweeper) recall(ctx context.Context, awake map[string]userBox, since state.Time) error {
	if err := w.backend.Pacer.Admit(ctx, sweepLeave); err != nil {
		return err
	}
	// No list is made while this waits, so a read that hangs may cost about one sweep.
	limit, cancel := context.WithTimeout(ctx, max(w.policy.MeterInterval, 15*time.Second))
	defer cancel()
	overlap := min(max(3*w.policy.MeterInterval, 30*time.Second), 10*time.Minute)
	runs, err := w.backend.History(limit, "", since.Add(-overlap).UTC())
	if err != nil {
		return err
	}
	for _, run := range runs {
		key := fmt.Sprint(run.SandboxID, " ", meter.At(run.To))
		if w.recalled.Contains(key) || !events.ValidID(run.SandboxID) {
			continue
		}
		userID := awake[run.SandboxID].userID
		if userID == "" {
			if userID, err = w.userOf(ctx, providers.Sandbox{ID: run.SandboxID, Mark: run.Mark}); err != nil {
				return err
			}
		}
		if userID != "" {
			if err := w.recallRun(ctx, userID, run); err != nil {
				return err
			}
		}
		w.recalled.Add(key, struct{}{})
	}
	return nil
}

func (w sweeper) recallRun(ctx context.Context, userID string, run providers.Run) error {
	_, err := w.records.change(ctx, userID, func(tx state.Change) error {
		if box := tx.Sandbox(state.Ref{Provider: w.backend.Name(), ID: run.SandboxID}); box != nil {
			tx.ApplyHistory(box, []providers.Run{run})
		} else if run.Killed {
			// A create that was never heard of again may have run and been killed, and then no list shows it.
			gone := providers.Sandbox{ID: run.SandboxID, State: providers.Gone, RunStarted: run.From, RunEnded: run.To}
			tx.CompleteCreate(run.Mark.Token, w.sighting(w.backend, gone, 0, false))
		}
		return nil
	})
	return err
}
