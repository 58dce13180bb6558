package miosa

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"slices"
	"strings"

	"github.com/google/uuid"

	"github.com/sandmeter/sandmeter/internal/providers"
	"github.com/sandmeter/sandmeter/internal/providers/httpcall"
	"github.com/sandmeter/sandmeter/internal/providers/survey"
)

// inquiry is one survey, and what its earlier questions found.
type inquiry struct {
	*Client
	visit *survey.Visit
	id    string
	// counted is the latest reading of the counters.
	counted providers.Usage
}

// Survey implements [survey.Surveyor].
func (c *Client) Survey(ctx context.Context, v *survey.Visit) {
	q := &inquiry{Client: c, visit: v, id: v.Sandbox.ID}
	v.Ask(ctx, "record form", q.recordForm)
	v.Ask(ctx, "stream form", q.streamForm)
	v.Ask(ctx, "long exec timeout", q.longTimeout)
	v.Ask(ctx, "dropped stream", v.DroppedStream)
	v.Ask(ctx, "duplicate name", q.createByName)
	v.Ask(ctx, "price", q.price)
	v.Ask(ctx, "usage, running", q.usageRunning)
	if v.Rely(ctx, "pause", q.pause) {
		v.Ask(ctx, "usage, paused", q.usagePaused)
		if v.Rely(ctx, "resume", v.Resume) {
			v.Ask(ctx, "usage, resumed", q.usageResumed)
		}
	}
	if v.Rely(ctx, "destroy", q.destroy) {
		v.Ask(ctx, "usage, destroyed", q.usageDestroyed)
		v.Ask(ctx, "record, destroyed", q.recordDestroyed)
		v.Ask(ctx, "destroyed name", q.createByName)
	}
	v.CannotTell("invoice", "whether the reported cost matches the bill, or includes storage and egress")
	v.CannotTell("timeout", "what counts as activity, and whether a timeout pauses or stops: it takes too long")
}

func (q *inquiry) recordForm(ctx context.Context) (string, error) {
	body, header, err := q.caller.Fetch(ctx, q.request("get", http.MethodGet, "/sandboxes/"+q.id, nil))
	answer := "bare"
	if len(unwrap(body)) < len(body) {
		answer = `wrapped in "data"`
	}
	if limit := httpcall.Code(header.Get("X-RateLimit-Limit")); limit != "" {
		answer += "; the key's rate limit is " + limit
	}
	return answer, err
}

// streamForm reads one stream as it comes, without the leniency of Exec.
func (q *inquiry) streamForm(ctx context.Context) (string, error) {
	const sent = "one\n\ntwo"
	body, err := q.startExec(ctx, q.id, providers.Command{Script: `printf 'one\n\ntwo'`})
	if err != nil {
		return "", err
	}
	defer body.Close()
	var text, first, last string
	for stream := newSSEReader(body); last != "exit"; {
		event, err := stream.next()
		if errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return "", q.caller.BrokeOff(ctx, callExec, err)
		}
		var chunk map[string]json.RawMessage
		if last = event.name; (last != "stdout" && last != "output") || !httpcall.Decode(event.data, &chunk) {
			continue
		}
		if first == "" {
			first = fmt.Sprintf("%q events with keys %q", last, slices.Sorted(maps.Keys(chunk)))
		}
		var part strings.Builder
		if err := q.deliver(event, providers.Command{Stdout: &part}); err != nil {
			return "", err
		}
		text += part.String()
	}
	newlines := fmt.Sprintf("%q came as %.60q", sent, text)
	switch {
	case first == "":
		return "", fmt.Errorf("no output event came; the last event was %q", last)
	case strings.HasSuffix(text, sent):
		newlines = "newlines are kept"
	case strings.HasSuffix(text, "onetwo"):
		newlines = "newlines are stripped"
	}
	return fmt.Sprintf("%s; %s; ends with %q", first, newlines, last), nil
}

func (q *inquiry) longTimeout(ctx context.Context) (string, error) {
	_, err := q.Exec(ctx, q.id, providers.Command{Script: "true", Timeout: maxTimeout})
	if q.shortExecs.Load() {
		return "refused; a longer command is followed again every 300 s", err
	}
	return "24 hours is accepted", err
}

// createByName asks for the sandbox's name again, under a new idempotency key.
func (q *inquiry) createByName(ctx context.Context) (string, error) {
	id, err := q.visit.Create(ctx, func(ctx context.Context) (string, error) {
		body, err := q.fetch(ctx, q.createCall(q.visit.Spec, uuid.NewString()))
		id := readRecord(body).ID
		if err == nil && id == "" {
			err = q.caller.Garbled("create")
		}
		return id, err
	})
	if err != nil {
		refusal, err := survey.Refusal(err)
		return "refused with " + refusal, err
	}
	if id == q.id {
		return "answered with the first sandbox", nil
	}
	_, _ = q.visit.Destroy(ctx, id) // closing the visit tries again, and reports a failure
	return "accepted: it made a new sandbox", nil
}

func (q *inquiry) pause(ctx context.Context) (string, error) {
	if _, err := q.visit.Pause(ctx); err != nil {
		return "", err
	}
	r, err := q.get(ctx, "get", q.id)
	return "the state is " + httpcall.Code(r.phase()), err
}

func (q *inquiry) destroy(ctx context.Context) (string, error) {
	last, err := q.visit.Destroy(ctx, q.id)
	if last.Runtime == nil {
		return "the reply gives no total_runtime_sec", err
	}
	return "the reply gives a total_runtime_sec of " + last.Runtime.String(), err
}

func (q *inquiry) recordDestroyed(ctx context.Context) (string, error) {
	body, err := q.on(ctx, "get", http.MethodGet, q.id, "", nil)
	if err != nil {
		return survey.Refusal(err)
	}
	return "still readable, in state " + httpcall.Code(readRecord(body).phase()), nil
}
