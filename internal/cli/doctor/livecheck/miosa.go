package livecheck

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/google/uuid"

	"github.com/sandmeter/sandmeter/internal/providers"
	"github.com/sandmeter/sandmeter/internal/providers/httpcall"
	"github.com/sandmeter/sandmeter/internal/providers/miosa"
)

// miosaQuestions is one visit, and what its earlier questions found.
type miosaQuestions struct {
	*miosa.Client
	visit *Visit
	id    string
	// counted is the latest reading of the counters.
	counted providers.Usage
}

func askMIOSA(ctx context.Context, c *miosa.Client, v *Visit) {
	q := &miosaQuestions{Client: c, visit: v, id: v.Sandbox.ID}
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

// miosaRecord is a sandbox's record, bare or under "data".
type miosaRecord struct {
	State, Status string
	Data          *miosaRecord
}

func (q *miosaQuestions) record(ctx context.Context) (r miosaRecord, header http.Header, err error) {
	body, header, err := q.Inspect(ctx, "/sandboxes/"+q.id)
	httpcall.Decode(body, &r)
	return r, header, err
}

func (r miosaRecord) state() string {
	if r.Data != nil {
		return r.Data.state()
	}
	return httpcall.Code(strings.ToLower(cmp.Or(r.State, r.Status)))
}

func (q *miosaQuestions) recordForm(ctx context.Context) (string, error) {
	r, header, err := q.record(ctx)
	answer := "bare"
	if r.Data != nil {
		answer = `wrapped in "data"`
	}
	if limit, unread := strconv.Atoi(header.Get("X-RateLimit-Limit")); unread == nil {
		answer += fmt.Sprintf("; the key's rate limit is %d", limit)
	}
	return answer, err
}

// streamForm reads one stream as it comes, without the leniency of Exec.
func (q *miosaQuestions) streamForm(ctx context.Context) (string, error) {
	const sent = "one\n\ntwo"
	var text, first, last string
	err := q.InspectExec(ctx, q.id, `printf 'one\n\ntwo'`, func(event string, data []byte) {
		var keys map[string]json.RawMessage
		var chunk struct{ Data, Text, Line string }
		if last = event; (event != "stdout" && event != "output") || !httpcall.Decode(data, &keys) {
			return
		}
		httpcall.Decode(data, &chunk)
		first = cmp.Or(first, fmt.Sprintf("%q events with keys %q", event, slices.Sorted(maps.Keys(keys))))
		text += cmp.Or(chunk.Data, chunk.Text, chunk.Line)
	})
	if err != nil {
		return "", err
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

func (q *miosaQuestions) longTimeout(ctx context.Context) (string, error) {
	_, err := q.Exec(ctx, q.id, providers.Command{Script: "true", Timeout: 24 * time.Hour})
	if q.ShortExecs() {
		return "refused; a longer command is followed again every 300 s", err
	}
	return "24 hours is accepted", err
}

// createByName asks for the sandbox's name again, under a new idempotency key.
func (q *miosaQuestions) createByName(ctx context.Context) (string, error) {
	id, err := q.visit.Create(ctx, func(ctx context.Context) (string, error) {
		return q.InspectCreate(ctx, q.visit.Spec, uuid.NewString())
	})
	if err != nil {
		refusal, err := Refusal(err)
		return "refused with " + refusal, err
	}
	if id == q.id {
		return "answered with the first sandbox", nil
	}
	_, _ = q.visit.Destroy(ctx, id) // closing the visit tries again, and reports a failure
	return "accepted: it made a new sandbox", nil
}

func (q *miosaQuestions) pause(ctx context.Context) (string, error) {
	if _, err := q.visit.Pause(ctx); err != nil {
		return "", err
	}
	r, _, err := q.record(ctx)
	return "the state is " + r.state(), err
}

func (q *miosaQuestions) destroy(ctx context.Context) (string, error) {
	last, err := q.visit.Destroy(ctx, q.id)
	if last.Runtime == nil {
		return "the reply gives no total_runtime_sec", err
	}
	return "the reply gives a total_runtime_sec of " + last.Runtime.String(), err
}

func (q *miosaQuestions) recordDestroyed(ctx context.Context) (string, error) {
	r, _, err := q.record(ctx)
	if err != nil {
		return Refusal(err)
	}
	return "still readable, in state " + r.state(), nil
}
