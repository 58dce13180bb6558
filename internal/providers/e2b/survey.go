package e2b

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/sandmeter/sandmeter/internal/providers"
	"github.com/sandmeter/sandmeter/internal/providers/httpcall"
	"github.com/sandmeter/sandmeter/internal/providers/survey"
)

// inquiry is one survey, and what its earlier questions found.
type inquiry struct {
	*Client
	visit *survey.Visit
	id    string
	// paused describes the first run once it has ended, and event is the last one awaited.
	paused providers.Sandbox
	event  lifecycleEvent
}

// Survey implements [survey.Surveyor].
func (c *Client) Survey(ctx context.Context, v *survey.Visit) {
	q := &inquiry{Client: c, visit: v, id: v.Sandbox.ID}
	v.Ask(ctx, "envd version", q.envdVersion)
	v.Ask(ctx, "dropped stream", v.DroppedStream)
	v.Ask(ctx, "idempotency key", q.createAgain)
	v.Ask(ctx, "an ID without events", q.noEvents)
	if v.Rely(ctx, "pause", q.pause) {
		v.Ask(ctx, "pause event", q.awaitEvent(eventPaused))
		v.Ask(ctx, "execution_time", q.executionTime)
		if v.Rely(ctx, "resume", v.Resume) {
			v.Ask(ctx, "startedAt, resumed", q.startedAt)
		}
	}
	if v.Rely(ctx, "destroy", q.destroy) {
		v.Ask(ctx, "kill event", q.awaitEvent(eventKilled))
	}
	v.CannotTell("invoice", "which duration is billed, its rounding and any minimum; no call gives a price")
	v.CannotTell("lost events", "whether events go missing when a host dies")
	v.CannotTell("envd's timers", "whether they count paused time; Sandmeter uses neither its timeout nor its exit memory")
	v.CannotTell("limits", "the largest request, the longest stream, how long a key lasts, and the reply when credit runs out")
}

func (q *inquiry) envdVersion(ctx context.Context) (string, error) {
	body, err := q.on(ctx, "get", http.MethodGet, "/sandboxes/{id}", q.id, nil)
	var r struct{ EnvdVersion string }
	if httpcall.Decode(body, &r); err == nil && r.EnvdVersion == "" {
		err = errors.New("the record gives none")
	}
	return fmt.Sprintf("%.40q", r.EnvdVersion), err
}

func (q *inquiry) createAgain(ctx context.Context) (string, error) {
	id, err := q.visit.Create(ctx, q.visit.CreateAsUsual)
	if err != nil {
		refusal, err := survey.Refusal(err)
		return "a repeated create is refused with " + refusal, err
	}
	if id == q.id {
		return "honoured: a repeated create gives the same sandbox", nil
	}
	_, _ = q.visit.Destroy(ctx, id) // closing the visit tries again, and reports a failure
	return "ignored: a repeated create makes a second sandbox", nil
}

func (q *inquiry) noEvents(ctx context.Context) (string, error) {
	if _, err := q.on(ctx, callHistory, http.MethodGet, "/events/sandboxes/{id}", "i"+strings.ToLower(rand.Text()[:20]), nil); err != nil {
		return survey.Refusal(err)
	}
	return "an empty list", nil
}

func (q *inquiry) pause(ctx context.Context) (answer string, err error) {
	if q.paused, err = q.visit.Pause(ctx); err == nil && (q.paused.RunStarted.IsZero() || q.paused.RunEnded.IsZero()) {
		err = errors.New("the paused record lacks startedAt or endAt")
	}
	return "endAt - startedAt is " + q.firstRun().String(), err
}

func (q *inquiry) firstRun() time.Duration {
	return q.paused.RunEnded.Sub(q.paused.RunStarted).Round(time.Millisecond)
}

// awaitEvent times an event from the reply to the call that caused it.
func (q *inquiry) awaitEvent(kind string) func(context.Context) (string, error) {
	return func(ctx context.Context) (string, error) {
		began, looks := time.Now(), 0
		came, err := q.visit.Await(ctx, func() (bool, error) {
			looks++
			page, err := q.eventPage(ctx, q.id, 0)
			i := slices.IndexFunc(page, func(e lifecycleEvent) bool { return e.Type == kind })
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
			return "", survey.Worry{
				Answer: "none came in " + waited.String(),
				Remedy: "Ask E2B whether lifecycle events are on for your team. Without them, a run that ends while every consumer is down is metered less exactly.",
			}
		case looks == 1:
			return "there at the first look", nil
		}
		return "came within " + waited.String(), nil
	}
}

func (q *inquiry) executionTime(context.Context) (string, error) {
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

func (q *inquiry) startedAt(ctx context.Context) (string, error) {
	now, err := q.Get(ctx, q.id)
	if err == nil && !now.RunStarted.After(q.paused.RunStarted) {
		err = survey.Worry{
			Answer: "not reset, though metering takes it for the start of the latest run",
			Remedy: "Report this to Sandmeter's maintainers, and hold ledger.provider_months against E2B's bill.",
		}
	}
	return "reset to the start of the new run", err
}

func (q *inquiry) destroy(ctx context.Context) (string, error) {
	_, err := q.visit.Destroy(ctx, q.id)
	return "accepted", err
}
