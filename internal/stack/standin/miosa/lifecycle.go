package miosa

import (
	"cmp"
	"fmt"
	"net/http"
	"time"

	"github.com/sandmeter/sandmeter/internal/stack/standin"
	"github.com/sandmeter/sandmeter/internal/stack/standin/cloud"
	"github.com/sandmeter/sandmeter/internal/stack/standin/loopback"
)

func (m *Server) stateName(sb *sandbox) string {
	if sb.State == standin.StateStarting {
		return cmp.Or(m.switches.Get().BootState, string(sb.State))
	}
	return string(sb.State)
}

func nullable(text string) any {
	if text == "" {
		return nil
	}
	return text
}

func remainingMillis(sb *sandbox) any {
	if sb.State != standin.StateRunning || sb.Deadline.IsZero() {
		return nil
	}
	return max(time.Until(sb.Deadline).Milliseconds(), 0)
}

func (m *Server) finalRuntime(sb *sandbox) any {
	if sb.State != standin.StateDestroyed || m.switches.Get().NullRuntime {
		return nil
	}
	return cloud.WholeSeconds(sb.RunningTime() + sb.PriorRuntime)
}

func (m *Server) record(sb *sandbox) object {
	metadata, size := object{}, sizeOf(sb)
	for key, value := range sb.Metadata {
		metadata[key] = value
	}
	for key, value := range own(sb).RawMetadata {
		metadata[key] = value
	}
	if m.switches.Get().ServerMetadata || sb.State == standin.StateBroken {
		metadata["last_error"] = object{"reason": "host_lost", "attempts": 1}
	}
	return object{
		"id": sb.ID, "name": nullable(sb.Name), "slug": sb.ID[:8], "state": m.stateName(sb), "ready": sb.State == standin.StateRunning,
		"template_id": sb.Template, "size": size.name, "cpu_count": sb.VCPUs, "memory_mb": sb.MemoryMB, "disk_size_mb": size.diskMB,
		"resource_contract": object{
			"id": "sandbox/" + size.name + "@v1", "version": "v1", "product": "sandbox", "size": size.name,
			"vcpus": sb.VCPUs, "memory_mb": sb.MemoryMB, "disk_size_mb": size.diskMB,
		},
		"persistent": !sb.Ephemeral, "always_on": sb.TTL == 0, "timeout_sec": cloud.WholeSeconds(sb.TTL),
		"timeout_remaining_ms": remainingMillis(sb), "idle_timeout_sec": cloud.WholeSeconds(sb.Idle),
		"external_user_id": nullable(sb.UserID), "external_workspace_id": nullable(own(sb).Workspace),
		"external_project_id": nullable(own(sb).Project), "metadata": metadata,
		"created_at": m.Stamp(sb.Created), "started_at": m.Stamp(sb.FirstStarted), "ready_at": m.Stamp(sb.FirstStarted),
		"destroyed_at": m.Stamp(sb.Destroyed), "total_runtime_sec": m.finalRuntime(sb),
	}
}

func (m *Server) get(x *exchange, sb *sandbox) *refusal {
	return m.bare(x, http.StatusOK, m.record(sb))
}

func (m *Server) byName(x *exchange) *refusal {
	m.Mu.Lock()
	defer m.Mu.Unlock()
	if sb := m.holder(x.R.PathValue("name")); sb != nil {
		return m.get(x, sb)
	}
	return cloud.Refuse(http.StatusNotFound, "", "sandbox not found")
}

// changed answers a lifecycle call.
func (m *Server) changed(x *exchange, sb *sandbox) *refusal {
	if m.switches.Get().SparseReplies {
		return m.bare(x, http.StatusOK, object{"id": sb.ID, "state": m.stateName(sb)})
	}
	return m.get(x, sb)
}

func (m *Server) readiness(x *exchange, sb *sandbox) *refusal {
	body := object{"state": m.stateName(sb), "ready": sb.State == standin.StateRunning}
	if m.switches.Get().ReadinessByStatus {
		body = object{"state": m.stateName(sb), "status": m.stateName(sb)}
		if sb.State == standin.StateRunning {
			body["status"] = "ready"
		}
	}
	return m.wrapped(x, body)
}

func (m *Server) readinessStream(x *exchange, sb *sandbox) *refusal {
	name := "timeout"
	if m.Await(x.R.Context(), sb, 30*time.Second); sb.State == standin.StateRunning {
		name = "ready"
	}
	x.W.Header().Set("Content-Type", "text/event-stream")
	fmt.Fprintf(x.W, "event: %s\ndata: %s\n\n", name, loopback.Encode(object{"state": m.stateName(sb)}))
	return nil
}

func (m *Server) pause(x *exchange, sb *sandbox) *refusal {
	if sb.State != standin.StateRunning {
		return notRunning(sb)
	}
	m.Pass(sb, standin.StatePausing, m.Common().PauseDelay, standin.StatePaused)
	return m.changed(x, sb)
}

func (m *Server) halt(x *exchange, sb *sandbox) *refusal {
	if sb.State != standin.StateRunning {
		return notRunning(sb)
	}
	m.Enter(sb, standin.StateStopped)
	return m.changed(x, sb)
}

// restart reboots a sandbox on its own disk. A reboot that takes BootDelay is answered with 202.
func (m *Server) restart(x *exchange, sb *sandbox) *refusal {
	if sb.State != standin.StateRunning {
		return notRunning(sb)
	}
	if sb.AgentCrashed {
		sb.AgentDown, sb.AgentCrashed = false, false
	}
	sb.CutStreams()
	m.forgetTerminals(sb)
	sb.Machine.WantKill()
	m.Unsettled = append(m.Unsettled, sb.Machine)
	if delay := m.Common().BootDelay; delay > 0 {
		m.Pass(sb, standin.StateResuming, delay, standin.StateRunning)
		return m.bare(x, http.StatusAccepted, m.record(sb))
	}
	return m.changed(x, sb)
}

func busy(message string) *refusal {
	return cloud.Refuse(http.StatusConflict, "SANDBOX_BUSY", message).After(200 * time.Millisecond)
}

func (m *Server) resume(x *exchange, sb *sandbox) *refusal {
	notPaused := cloud.Refuse(http.StatusConflict, "SANDBOX_NOT_PAUSED", "sandbox is not paused")
	if sb.State == standin.StatePausing {
		return busy("a pause is under way")
	}
	if !sb.State.Asleep() {
		return notPaused
	}
	if no := m.wake(sb); no != nil {
		return no
	}
	if m.switches.Get().ResumeRace {
		return notPaused
	}
	return m.changed(x, sb)
}

func (m *Server) wake(sb *sandbox) *refusal {
	if status := m.switches.Get().SnapshotMissing; sb.Unrestorable && status != 0 {
		return cloud.Refuse(status, "SNAPSHOT_MISSING", "the sandbox's snapshot is missing")
	}
	if sb.Unrestorable {
		return cloud.Refuse(http.StatusConflict, "SANDBOX_NOT_RESTORABLE", "sandbox has no usable snapshot")
	}
	no := m.admits()
	if no == nil {
		m.Pass(sb, standin.StateResuming, m.Common().ResumeDelay, standin.StateRunning)
	}
	return no
}

func (m *Server) extend(x *exchange, sb *sandbox) *refusal {
	var req miosaSettings
	if no := req.read(x); no != nil {
		return no
	}
	if req.Timeout == nil {
		return cloud.Refuse(http.StatusBadRequest, "", "timeout_sec is required")
	}
	if sb.State != standin.StateRunning {
		return notRunning(sb)
	}
	m.Renew(sb, cloud.Seconds(*req.Timeout))
	return m.changed(x, sb)
}

func (m *Server) update(x *exchange, sb *sandbox) *refusal {
	var req miosaSettings
	if no := req.read(x); no != nil {
		return no
	}
	if req.Name != "" && req.Name != sb.Name {
		if no := m.nameFree(req.Name); no != nil {
			return no
		}
		if m.names[sb.Name] == sb {
			delete(m.names, sb.Name)
		}
		m.names[req.Name] = sb
	}
	req.apply(sb)
	m.Changes++
	if sb.State == standin.StateRunning && req.Timeout != nil {
		m.Renew(sb, sb.TTL)
	} else if sb.State == standin.StateRunning {
		m.Watch(sb)
	}
	return m.get(x, sb)
}

func (m *Server) remove(x *exchange, sb *sandbox) *refusal {
	if sb.State == standin.StateDestroyed {
		return cloud.Refuse(http.StatusNotFound, "", "sandbox not found")
	}
	m.Destroy(sb, "request")
	return m.bare(x, http.StatusOK, object{"id": sb.ID, "state": sb.State, "total_runtime_sec": m.finalRuntime(sb), "operation_id": nil})
}

// metrics gives only the configured shape, as MIOSA's does.
func (m *Server) metrics(x *exchange, sb *sandbox) *refusal {
	return m.wrapped(x, object{"cpu_count": sb.VCPUs, "memory_mb": sb.MemoryMB, "disk_size_mb": sizeOf(sb).diskMB, "series": []object{}})
}
