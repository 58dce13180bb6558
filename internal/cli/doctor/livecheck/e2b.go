package livecheck

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/sandmeter/sandmeter/internal/providers"
	"github.com/sandmeter/sandmeter/internal/providers/e2b"
	"github.com/sandmeter/sandmeter/internal/providers/httpcall"
)

// e2bQuestions is one visit, and what its earlier questions found.
type e2bQuestions struct {
	*e2b.Client
	visit *Visit
	id    string
	// paused describes the first run once it has ended, and event is the last one awaited.
	paused providers.Sandbox
	event  e2bEvent
}

type e2bEvent struct {
	Type string
	Data struct {
		Execution struct {
			Millis httpcall.Number `json:"execution_time"`
		}
	} `json:"eventData"`
}

func askE2B(ctx context.Context, c *e2b.Client, v *Visit) {
	q := &e2bQuestions{Client: c, visit: v, id: v.Sandbox.ID}
	v.Ask(ctx, "envd version", q.envdVersion)
	v.Ask(ctx, "dropped stream", v.DroppedStream)
	v.Ask(ctx, "idempotency key", q.createAgain)
	v.Ask(ctx, "an ID without events", q.noEvents)
	if v.Rely(ctx, "pause", q.pause) {
		v.Ask(ctx, "pause event", q.awaitEvent("sandbox.lifecycle.paused"))
		v.Ask(ctx, "execution_time", q.executionTime)
		if v.Rely(ctx, "resume", v.Resume) {
			v.Ask(ctx, "startedAt, resumed", q.startedAt)
		}
	}
	if v.Rely(ctx, "destroy", q.destroy) {
		v.Ask(ctx, "kill event", q.awaitEvent("sandbox.lifecycle.killed"))
	}
	v.CannotTell("invoice", "which duration is billed, its rounding and any minimum; no call gives a price")
	v.CannotTell("lost events", "whether events go missing when a host dies")
	v.CannotTell("envd's timers", "whether they count paused time; Sandmeter uses neither its timeout nor its exit memory")
	v.CannotTell("limits", "the largest request, the longest stream, how long a key lasts, and the reply when credit runs out")
}

func (q *e2bQuestions) envdVersion(ctx context.Context) (string, error) {
	body, err := q.Inspect(ctx, "/sandboxes/"+q.id)
	var r struct{ EnvdVersion string }
	if httpcall.Decode(body, &r); err == nil && r.EnvdVersion == "" {
		err = errors.New("the record gives none")
	}
	return fmt.Sprintf("%.40q", r.EnvdVersion), err
}

func (q *e2bQuestions) createAgain(ctx context.Context) (string, error) {
	id, err := q.visit.Create(ctx, q.visit.CreateAsUsual)
	if err != nil {
		refusal, err := Refusal(err)
		return "a repeated create is refused with " + refusal, err
	}
	if id == q.id {
		return "honoured: a repeated create gives the same sandbox", nil
	}
	_, _ = q.visit.Destroy(ctx, id) // closing the visit tries again, and reports a failure
	return "ignored: a repeated create makes a second sandbox", nil
}

func (q *e2bQuestions) noEvents(ctx context.Context) (string, error) {
	if _, err := q.Inspect(ctx, "/events/sandboxes/i"+strings.ToLower(rand.Text()[:20])); err != nil {
		return Refusal(err)
	}
	return "an empty list", nil
}

func (q *e2bQuestions) pause(ctx context.Context) (answer string, err error) {
	if q.paused, err = q.visit.Pause(ctx); err == nil && (q.paused.RunStarted.IsZero() || q.paused.RunEnded.IsZero()) {
		err = errors.New("the paused record lacks startedAt or endAt")
	}
	return "endAt - startedAt is " + q.firstRun().String(), err
}

func (q *e2bQuestions) firstRun() time.Duration {
	return q.paused.RunEnded.Sub(q.paused.RunStarted).Round(time.Millisecond)
}

// awaitEvent times an event from the reply to the call that caused it.
func (q *e2bQuestions) awaitEvent(kind string) func(context.Context) (string, error) {
	return func(ctx context.Context) (string, error) {
		began, looks := time.Now(), 0
		came, err := q.visit.Await(ctx, func() (bool, error) {
			looks++
			body, err := q.Inspect(ctx, "/events/sandboxes/"+q.id+"?limit=100")
			if errors.Is(err, providers.ErrNotFound) {
				return false, nil // none so far
			}
			var page []e2bEvent
			httpcall.Decode(body, &page)
			i := slices.IndexFunc(page, func(e e2bEvent) bool { return e.Type == kind })
			if i >= 0 {
				q.event = page[i]
			}
			return i >= 0, err
		})
		waited := time.Since(began).Round(100 * time.Millisecond)
		switch {
		case err != nil:
			return "", err
		case !came:
			return "", Worry{
				Answer: "none came in " + waited.String(),
				Remedy: "Ask E2B whether lifecycle events are on for your team. Without them, a run that ends while every consumer is down is metered less exactly.",
			}
		case looks == 1:
			return "there at the first look", nil
		}
		return "came within " + waited.String(), nil
	}
}

func (q *e2bQuestions) executionTime(context.Context) (string, error) {
	length := q.event.Data.Execution.Millis.Duration(time.Millisecond)
	if length == nil {
		return "", errors.New("no event gave one")
	}
	switch excess := (*length - q.firstRun()).Round(10 * time.Millisecond); {
	case excess > 0:
		return fmt.Sprintf("%s longer than endAt - startedAt", excess), nil
	case excess < 0:
		return fmt.Sprintf("%s shorter than endAt - startedAt", -excess), nil
	}
	return "the same as endAt - startedAt", nil
}

func (q *e2bQuestions) startedAt(ctx context.Context) (string, error) {
	now, err := q.Get(ctx, q.id)
	if err == nil && !now.RunStarted.After(q.paused.RunStarted) {
		err = Worry{
			Answer: "not reset, though metering takes it for the start of the latest run",
			Remedy: "Report this to Sandmeter's maintainers, and hold ledger.provider_months against E2B's bill.",
		}
	}
	return "reset to the start of the new run", err
}

func (q *e2bQuestions) destroy(ctx context.Context) (string, error) {
	_, err := q.visit.Destroy(ctx, q.id)
	return "accepted", err
}
