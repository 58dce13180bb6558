package finance

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"

	"github.com/nats-io/nats.go"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/ledger"
)

// Acceptable picks the warnings to accept.
type Acceptable struct {
	// Sandbox is a sandbox's ID, or its identity such as e2b:iabc123.
	Sandbox           string
	Rejected, Imports bool
}

// find lists the warnings as they stand, accepted or not.
func (a Acceptable) find(ctx context.Context, snapshot *ledger.Snapshot) (found []ledger.Warning, err error) {
	if a.Sandbox != "" {
		if found, err = a.findForSandbox(ctx, snapshot); err != nil {
			return nil, err
		}
	}
	var topics []ledger.Topic
	if a.Rejected {
		topics = append(topics, ledger.TopicRejected)
	}
	if a.Imports {
		topics = append(topics, ledger.TopicImport)
	}
	for _, topic := range topics {
		more, err := snapshot.Warnings(ctx, topic, "")
		if err != nil {
			return nil, err
		}
		found = append(found, more...)
	}
	return found, nil
}

func (a Acceptable) findForSandbox(ctx context.Context, snapshot *ledger.Snapshot) ([]ledger.Warning, error) {
	found, err := snapshot.Warnings(ctx, ledger.TopicGap, a.Sandbox)
	if err != nil {
		return nil, err
	}
	late, err := snapshot.LateTrueUps(ctx)
	if err != nil {
		return nil, err
	}
	for _, t := range late {
		if a.Sandbox == t.SandboxID || a.Sandbox == events.Identity(t.Provider, t.SandboxID) {
			found = append(found, ledger.Warning{ID: t.WarningID, Provider: t.Provider, Problem: "a true-up came after its repricing", Accepted: t.Accepted})
		}
	}
	if len(found) == 0 {
		return nil, fmt.Errorf("no sandbox %q has a warning to accept; ledger.gaps lists those that have gaps", a.Sandbox)
	}
	if i := slices.IndexFunc(found, func(w ledger.Warning) bool { return w.Provider != found[0].Provider }); i >= 0 {
		return nil, fmt.Errorf("two providers have a sandbox %q; give %s or %s", a.Sandbox,
			events.Identity(found[0].Provider, a.Sandbox), events.Identity(found[i].Provider, a.Sandbox))
	}
	return found, nil
}

// Accept records that some warnings have been dealt with, as they stand in the
// ledger now. It gives those that nobody had accepted before.
func Accept(ctx context.Context, l *ledger.Ledger, stream *Stream, which Acceptable, reason, author string) ([]ledger.Warning, error) {
	for {
		var open []ledger.Warning
		var after uint64
		err := l.Read(ctx, func(snapshot *ledger.Snapshot) (err error) {
			open, after, err = which.findOpen(ctx, snapshot, stream)
			return err
		})
		if err == nil {
			err = stream.postAcceptance(ctx, after, open, events.Acceptance{AcceptedAt: stream.now().UTC(), Author: author, Reason: reason})
		}
		if !errors.Is(err, ErrOvertaken) {
			return open, err
		}
	}
}

// findOpen leaves out what is accepted in the ledger or in the stream, and says how far it read the stream.
func (a Acceptable) findOpen(ctx context.Context, snapshot *ledger.Snapshot, stream *Stream) (open []ledger.Warning, after uint64, err error) {
	reader, err := stream.unsettled(ctx, snapshot.State)
	if err != nil {
		return nil, 0, err
	}
	if reader.after != snapshot.State.StreamSeq {
		return nil, 0, errors.New("this usage stream is not the one that the ledger last read, so nothing was accepted; check NATS_URL")
	}
	if open, err = a.find(ctx, snapshot); err != nil {
		return nil, 0, err
	}
	accepted := map[string]bool{}
	err = reader.read(ctx, func(e events.Billable) error {
		if e.Acceptance != nil {
			for _, id := range e.Acceptance.Warnings {
				accepted[id] = true
			}
		}
		return nil
	})
	return slices.DeleteFunc(open, func(w ledger.Warning) bool { return w.Accepted || accepted[w.ID] }), reader.after, err
}

func (s *Stream) postAcceptance(ctx context.Context, after uint64, open []ledger.Warning, a events.Acceptance) error {
	var ids []string
	for _, w := range open {
		ids = append(ids, w.ID)
	}
	chunks := chunkBySize(ids, func(id string) int { return escapedBytes(id) + len(`"",`) }, s.partBytes())
	return s.post(ctx, posting{
		after: after, count: len(chunks),
		each: func(send func(*nats.Msg) error) (err error) {
			for i := 0; i < len(chunks) && err == nil; i++ {
				a.ID, a.Warnings = rand.Text(), chunks[i]
				if err = a.Validate(); err == nil {
					err = sendEvent(send, events.AcceptanceSubject, events.NewAcceptanceEvent(a))
				}
			}
			return err
		},
		overtakenBy: func(e events.Billable) bool { return e.Acceptance != nil },
	})
}
