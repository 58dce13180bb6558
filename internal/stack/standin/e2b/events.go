package e2b

import (
	"fmt"
	"net/http"
	"slices"
	"sort"
	"time"

	"github.com/google/uuid"

	"github.com/sandmeter/sandmeter/internal/stack/standin"
	"github.com/sandmeter/sandmeter/internal/stack/standin/cloud"
	"github.com/sandmeter/sandmeter/internal/stack/standin/loopback"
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
func (e *Server) announce(sb *sandbox, from standin.State) {
	ended := event{Time: sb.RunEnded, Started: sb.RunStarted, Ran: sb.RunEnded.Sub(sb.RunStarted)}
	switch {
	case sb.State == standin.StateRunning && from == standin.StateStarting:
		e.publish(sb, event{Type: "created", Time: sb.Runs[0].From})
	case sb.State == standin.StateRunning:
		e.publish(sb, event{Type: "resumed", Time: sb.RunStarted})
	case from == standin.StateRunning && sb.State == standin.StateDestroyed:
		ended.Type = "killed"
		e.publish(sb, ended)
	case from == standin.StateRunning:
		ended.Type, ended.Ran = "paused", ended.Ran+e.switches.Get().SnapshotTime
		e.publish(sb, ended)
	}
}

func (e *Server) publish(sb *sandbox, ev event) {
	if !e.switches.Get().DropEvents && !own(sb).silent {
		ev.Sandbox, ev.Run = sb.ID, len(sb.Runs)
		own(sb).Events, e.events = append(own(sb).Events, ev), append(e.events, ev)
	}
}

func (e *Server) describe(ev event, sb *sandbox) object {
	name := func(parts ...any) uuid.UUID { return uuid.NewSHA1(uuid.Nil, fmt.Appendln(nil, parts...)) }
	data := object{"sandbox_metadata": sb.Metadata}
	if !ev.Started.IsZero() {
		data["execution"] = object{
			"started_at": cloud.Stamp(e.Skewed(ev.Started).Truncate(time.Second)), "execution_time": ev.Ran.Milliseconds(),
			"vcpu_count": sb.VCPUs, "memory_mb": sb.MemoryMB,
		}
	}
	if ev.Type == "killed" {
		data["kill_reason"] = sb.KillReason
	}
	if !ev.Deadline.IsZero() {
		data["set_timeout"] = e.Stamp(ev.Deadline)
	}
	return object{
		"id": name(sb.ID, ev.Type, ev.Time.UnixNano()), "version": "v2", "type": eventPrefix + ev.Type, "timestamp": e.Stamp(ev.Time),
		"sandboxId": sb.ID, "sandboxExecutionId": name(sb.ID, ev.Run), "sandboxTemplateId": "tpl" + sb.Template,
		"sandboxBuildId": name(sb.Template), "sandboxTeamId": name("team"), "eventData": data,
	}
}

func (e *Server) listEvents(x *exchange) *refusal {
	switches := e.switches.Get()
	offset, limit, types := x.Number("offset", 0), x.Number("limit", 10), x.R.URL.Query()["types"]
	if offset < 0 || limit < 1 || limit > 100 {
		return cloud.Refuse(http.StatusBadRequest, "", "Invalid offset or limit")
	}
	e.Mu.Lock()
	var events []event
	if x.Sandbox == "" {
		events = e.events
	} else if sb := e.ByID[x.Sandbox]; sb != nil {
		events = own(sb).Events
	}
	horizon := time.Now().Add(-switches.EventDelay)
	events = events[:sort.Search(len(events), func(i int) bool { return events[i].Time.After(horizon) })]
	order := slices.Backward(events)
	if x.Query("orderAsc") == "true" {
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
		if rows = append(rows, e.describe(ev, e.ByID[ev.Sandbox])); len(rows) == cloud.Capped(limit, switches.PageSize) {
			break
		}
	}
	e.Mu.Unlock()
	if len(events) == 0 && x.Sandbox != "" && switches.NoEventsAsNotFound {
		return noSuchSandbox(x.Sandbox)
	}
	loopback.WriteJSON(x.W, http.StatusOK, rows)
	return nil
}
