package e2b

import (
	"context"
	"errors"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"time"

	"github.com/sandmeter/sandmeter/internal/providers"
	"github.com/sandmeter/sandmeter/internal/providers/httpcall"
)

const (
	callHistory   = "history"
	eventsPerPage = 100
	eventPaused   = "sandbox.lifecycle.paused"
	eventKilled   = "sandbox.lifecycle.killed"
)

type lifecycleEvent struct {
	Type        string        `json:"type"`
	At          httpcall.Time `json:"timestamp"`
	SandboxID   string        `json:"sandboxId"`
	ExecutionID string        `json:"sandboxExecutionId"`
	Data        struct {
		Metadata  metadata `json:"sandbox_metadata"`
		Execution struct {
			StartedAt httpcall.Time   `json:"started_at"`
			Millis    httpcall.Number `json:"execution_time"`
		} `json:"execution"`
	} `json:"eventData"`
}

// run gives the run that e ended, if it ended one and says when that began.
//
// The length is exact, but started_at is cut to a second and the timestamp may
// lag. So the run ends at the timestamp, unless it would then begin outside that second.
func (e lifecycleEvent) run() (providers.Run, bool) {
	if (e.Type != eventPaused && e.Type != eventKilled) || e.SandboxID == "" || e.At.IsZero() {
		return providers.Run{}, false
	}
	second := e.Data.Execution.StartedAt.Time
	run := providers.Run{
		SandboxID: e.SandboxID, Mark: e.Data.Metadata.mark(), From: second, To: e.At.Time, Killed: e.Type == eventKilled,
	}
	length := e.Data.Execution.Millis.Duration(time.Millisecond)
	if length == nil {
		return run, !second.IsZero() && !second.After(run.To)
	}
	run.From = e.At.Add(-*length)
	switch latest := second.Add(time.Second - time.Millisecond); {
	case second.IsZero():
	case run.From.Before(second), second.Nanosecond() != 0:
		run.From = second
	case run.From.After(latest):
		run.From = latest
	}
	run.To = run.From.Add(*length)
	return run, true
}

// History implements [providers.Provider]. E2B keeps events for seven days, and
// has none for the destruction of a paused sandbox.
func (c *Client) History(ctx context.Context, id string, since time.Time) ([]providers.Run, error) {
	events, err := c.eventsSince(ctx, id, since)
	if err != nil {
		return nil, err
	}
	var runs []providers.Run
	ended := map[[2]string]bool{}
	for _, event := range slices.Backward(events) {
		run, ok := event.run()
		execution := [2]string{event.SandboxID, event.ExecutionID}
		if !ok || ended[execution] {
			continue
		}
		ended[execution] = event.ExecutionID != ""
		if run.To.After(since) {
			runs = append(runs, run)
		}
	}
	slices.SortStableFunc(runs, func(a, b providers.Run) int { return a.To.Compare(b.To) })
	return runs, nil
}

// eventsSince reads back, newest first, until it has passed since.
func (c *Client) eventsSince(ctx context.Context, id string, since time.Time) ([]lifecycleEvent, error) {
	type identity struct {
		sandboxID, kind string
		at              time.Time
	}
	var events []lifecycleEvent
	seen := map[identity]bool{} // new events push old ones onto the next page
	offset := 0
	for range httpcall.MaxPages {
		rows, err := c.eventPage(ctx, id, offset)
		if err != nil {
			return nil, err
		}
		offset += len(rows)
		before, passed := len(events), false
		for _, event := range rows {
			if key := (identity{event.SandboxID, event.Type, event.At.Time}); !seen[key] {
				seen[key] = true
				events = append(events, event)
			}
			passed = !event.At.IsZero() && !event.At.After(since)
		}
		// A short page may be only the server's cap, so the end is a short one with no news.
		stalled := len(events) == before
		if passed || (stalled && len(rows) < eventsPerPage) {
			return events, nil
		}
		if stalled {
			break
		}
	}
	return nil, c.api.Endless(callHistory)
}

func (c *Client) eventPage(ctx context.Context, id string, offset int) ([]lifecycleEvent, error) {
	query := url.Values{
		"limit": {strconv.Itoa(eventsPerPage)}, "offset": {strconv.Itoa(offset)}, "types": {eventPaused, eventKilled},
	}.Encode()
	var body []byte
	var err error
	if id == "" {
		body, _, err = c.api.Fetch(ctx, c.request(callHistory, http.MethodGet, "/events/sandboxes?"+query, nil))
	} else {
		body, err = c.on(ctx, callHistory, http.MethodGet, "/events/sandboxes/{id}?"+query, id, nil)
	}
	switch {
	case errors.Is(err, providers.ErrNotFound) && id == "":
		return nil, c.api.Unsent(callHistory, providers.ErrUnsupported, "no_such_route")
	case errors.Is(err, providers.ErrNotFound):
		return nil, nil // a sandbox with no events may be answered so
	case err != nil:
		return nil, err
	}
	rows, ok := readArray[lifecycleEvent](body)
	if !ok {
		return nil, c.api.Garbled(callHistory)
	}
	return rows, nil
}
