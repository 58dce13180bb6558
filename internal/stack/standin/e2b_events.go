package standin

import (
	"fmt"
	"net/http"
	"slices"
	"sort"
	"time"

	"github.com/google/uuid"
)

const eventPrefix = "sandbox.lifecycle."

// event is a lifecycle event as it is stored.
type event struct {
	Sandbox string    `json:"sandbox"`
	Type    string    `json:"type"`
	Time    time.Time `json:"time"`
	// Run numbers the sandbox's runs from 1.
	Run      int           `json:"run"`
	Started  time.Time     `json:"started,omitzero"`
	Ran      time.Duration `json:"ran,omitempty"`
	Deadline time.Time     `json:"deadline,omitzero"`
}

// announce publishes the event of a change of state. Only a running machine
// publishes, so the kill of a paused sandbox leaves none.
func (e *E2B) announce(sb *sandbox, from State) {
	ended := event{Time: sb.RunEnded, Started: sb.RunStarted, Ran: sb.RunEnded.Sub(sb.RunStarted)}
	switch {
	case sb.State == StateRunning && from == StateStarting:
		e.publish(sb, event{Type: "created", Time: sb.Runs[0].From})
	case sb.State == StateRunning:
		e.publish(sb, event{Type: "resumed", Time: sb.RunStarted})
	case from == StateRunning && sb.State == StateDestroyed:
		ended.Type = "killed"
		e.publish(sb, ended)
	case from == StateRunning:
		ended.Type, ended.Ran = "paused", ended.Ran+e.switches.get().SnapshotTime
		e.publish(sb, ended)
	}
}

func (e *E2B) publish(sb *sandbox, ev event) {
	if !e.switches.get().DropEvents && !e2bOf(sb).silent {
		ev.Sandbox, ev.Run = sb.ID, len(sb.Runs)
		e2bOf(sb).Events, e.events = append(e2bOf(sb).Events, ev), append(e.events, ev)
	}
}

func (e *E2B) describe(ev event, sb *sandbox) object {
	name := func(parts ...any) uuid.UUID { return uuid.NewSHA1(uuid.Nil, fmt.Appendln(nil, parts...)) }
	data := object{"sandbox_metadata": sb.Metadata}
	if !ev.Started.IsZero() {
		data["execution"] = object{
			"started_at": stamp(e.skewed(ev.Started).Truncate(time.Second)), "execution_time": ev.Ran.Milliseconds(),
			"vcpu_count": sb.VCPUs, "memory_mb": sb.MemoryMB,
		}
	}
	if ev.Type == "killed" {
		data["kill_reason"] = sb.KillReason
	}
	if !ev.Deadline.IsZero() {
		data["set_timeout"] = e.stamp(ev.Deadline)
	}
	return object{
		"id": name(sb.ID, ev.Type, ev.Time.UnixNano()), "version": "v2", "type": eventPrefix + ev.Type, "timestamp": e.stamp(ev.Time),
		"sandboxId": sb.ID, "sandboxExecutionId": name(sb.ID, ev.Run), "sandboxTemplateId": "tpl" + sb.Template,
		"sandboxBuildId": name(sb.Template), "sandboxTeamId": name("team"), "eventData": data,
	}
}

func (e *E2B) listEvents(x *exchange) *refusal {
	switches := e.switches.get()
	offset, limit, types := x.number("offset", 0), x.number("limit", 10), x.r.URL.Query()["types"]
	if offset < 0 || limit < 1 || limit > 100 {
		return refuse(http.StatusBadRequest, "", "Invalid offset or limit")
	}
	e.mu.Lock()
	var events []event
	if x.Sandbox == "" {
		events = e.events
	} else if sb := e.byID[x.Sandbox]; sb != nil {
		events = e2bOf(sb).Events
	}
	horizon := time.Now().Add(-switches.EventDelay)
	events = events[:sort.Search(len(events), func(i int) bool { return events[i].Time.After(horizon) })]
	order := slices.Backward(events)
	if x.query("orderAsc") == "true" {
		order = slices.All(events)
	}
	rows := []object{}
	for _, ev := range order {
		if len(types) > 0 && !slices.ContainsFunc(types, func(t string) bool { return t == eventPrefix+ev.Type }) {
			continue
		}
		if offset--; offset >= 0 {
			continue
		}
		if rows = append(rows, e.describe(ev, e.byID[ev.Sandbox])); len(rows) == capped(limit, switches.PageSize) {
			break
		}
	}
	e.mu.Unlock()
	if len(events) == 0 && x.Sandbox != "" && switches.NoEventsAsNotFound {
		return noSuchSandbox(x.Sandbox)
	}
	writeJSON(x.w, http.StatusOK, rows)
	return nil
}
