package standin

import (
	"cmp"
	"fmt"
	"net/http"
	"time"
)

func (m *MIOSA) stateName(sb *sandbox) string {
	if sb.State == StateStarting {
		return cmp.Or(m.switches.get().BootState, string(sb.State))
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
	if sb.State != StateRunning || sb.Deadline.IsZero() {
		return nil
	}
	return max(time.Until(sb.Deadline).Milliseconds(), 0)
}

func (m *MIOSA) finalRuntime(sb *sandbox) any {
	if sb.State != StateDestroyed || m.switches.get().NullRuntime {
		return nil
	}
	return wholeSeconds(sb.RunningTime() + sb.PriorRuntime)
}

func (m *MIOSA) record(sb *sandbox) object {
	metadata, size := object{}, sizeOf(sb)
	for key, value := range sb.Metadata {
		metadata[key] = value
	}
	for key, value := range miosaOf(sb).RawMetadata {
		metadata[key] = value
	}
	if m.switches.get().ServerMetadata || sb.State == StateBroken {
		metadata["last_error"] = object{"reason": "host_lost", "attempts": 1}
	}
	return object{
		"id": sb.ID, "name": nullable(sb.Name), "slug": sb.ID[:8], "state": m.stateName(sb), "ready": sb.State == StateRunning,
		"template_id": sb.Template, "size": size.name, "cpu_count": sb.VCPUs, "memory_mb": sb.MemoryMB, "disk_size_mb": size.diskMB,
		"resource_contract": object{
			"id": "sandbox/" + size.name + "@v1", "version": "v1", "product": "sandbox", "size": size.name,
			"vcpus": sb.VCPUs, "memory_mb": sb.MemoryMB, "disk_size_mb": size.diskMB,
		},
		"persistent": !sb.Ephemeral, "always_on": sb.TTL == 0, "timeout_sec": wholeSeconds(sb.TTL),
		"timeout_remaining_ms": remainingMillis(sb), "idle_timeout_sec": wholeSeconds(sb.Idle),
		"external_user_id": nullable(sb.UserID), "external_workspace_id": nullable(miosaOf(sb).Workspace),
		"external_project_id": nullable(miosaOf(sb).Project), "metadata": metadata,
		"created_at": m.stamp(sb.Created), "started_at": m.stamp(sb.FirstStarted), "ready_at": m.stamp(sb.FirstStarted),
		"destroyed_at": m.stamp(sb.Destroyed), "total_runtime_sec": m.finalRuntime(sb),
	}
}

func (m *MIOSA) get(x *exchange, sb *sandbox) *refusal { return m.bare(x, http.StatusOK, m.record(sb)) }

func (m *MIOSA) byName(x *exchange) *refusal {
	m.mu.Lock()
	defer m.mu.Unlock()
	if sb := m.holder(x.r.PathValue("name")); sb != nil {
		return m.get(x, sb)
	}
	return refuse(http.StatusNotFound, "", "sandbox not found")
}

// changed answers a lifecycle call.
func (m *MIOSA) changed(x *exchange, sb *sandbox) *refusal {
	if m.switches.get().SparseReplies {
		return m.bare(x, http.StatusOK, object{"id": sb.ID, "state": m.stateName(sb)})
	}
	return m.get(x, sb)
}

func (m *MIOSA) readiness(x *exchange, sb *sandbox) *refusal {
	body := object{"state": m.stateName(sb), "ready": sb.State == StateRunning}
	if m.switches.get().ReadinessByStatus {
		body = object{"state": m.stateName(sb), "status": m.stateName(sb)}
		if sb.State == StateRunning {
			body["status"] = "ready"
		}
	}
	return m.wrapped(x, body)
}

func (m *MIOSA) readinessStream(x *exchange, sb *sandbox) *refusal {
	name := "timeout"
	if m.await(x.r.Context(), sb, 30*time.Second); sb.State == StateRunning {
		name = "ready"
	}
	x.w.Header().Set("Content-Type", "text/event-stream")
	fmt.Fprintf(x.w, "event: %s\ndata: %s\n\n", name, encode(object{"state": m.stateName(sb)}))
	return nil
}

func (m *MIOSA) pause(x *exchange, sb *sandbox) *refusal {
	if sb.State != StateRunning {
		return notRunning(sb)
	}
	m.pass(sb, StatePausing, m.common().PauseDelay, StatePaused)
	return m.changed(x, sb)
}

func (m *MIOSA) halt(x *exchange, sb *sandbox) *refusal {
	if sb.State != StateRunning {
		return notRunning(sb)
	}
	m.enter(sb, StateStopped)
	return m.changed(x, sb)
}

// restart reboots a sandbox on its own disk. A reboot that takes BootDelay is answered with 202.
func (m *MIOSA) restart(x *exchange, sb *sandbox) *refusal {
	if sb.State != StateRunning {
		return notRunning(sb)
	}
	if sb.AgentCrashed {
		sb.AgentDown, sb.AgentCrashed = false, false
	}
	sb.cutStreams()
	m.forgetTerminals(sb)
	sb.machine.WantKill()
	m.unsettled = append(m.unsettled, sb.machine)
	if delay := m.common().BootDelay; delay > 0 {
		m.pass(sb, StateResuming, delay, StateRunning)
		return m.bare(x, http.StatusAccepted, m.record(sb))
	}
	return m.changed(x, sb)
}

func busy(message string) *refusal {
	return refuse(http.StatusConflict, "SANDBOX_BUSY", message).after(200 * time.Millisecond)
}

func (m *MIOSA) resume(x *exchange, sb *sandbox) *refusal {
	notPaused := refuse(http.StatusConflict, "SANDBOX_NOT_PAUSED", "sandbox is not paused")
	if sb.State == StatePausing {
		return busy("a pause is under way")
	}
	if !sb.State.asleep() {
		return notPaused
	}
	if no := m.wake(sb); no != nil {
		return no
	}
	if m.switches.get().ResumeRace {
		return notPaused
	}
	return m.changed(x, sb)
}

func (m *MIOSA) wake(sb *sandbox) *refusal {
	if status := m.switches.get().SnapshotMissing; sb.Unrestorable && status != 0 {
		return refuse(status, "SNAPSHOT_MISSING", "the sandbox's snapshot is missing")
	}
	if sb.Unrestorable {
		return refuse(http.StatusConflict, "SANDBOX_NOT_RESTORABLE", "sandbox has no usable snapshot")
	}
	no := m.admits()
	if no == nil {
		m.pass(sb, StateResuming, m.common().ResumeDelay, StateRunning)
	}
	return no
}

func (m *MIOSA) extend(x *exchange, sb *sandbox) *refusal {
	var req miosaSettings
	if no := req.read(x); no != nil {
		return no
	}
	if req.Timeout == nil {
		return refuse(http.StatusBadRequest, "", "timeout_sec is required")
	}
	if sb.State != StateRunning {
		return notRunning(sb)
	}
	m.renew(sb, seconds(*req.Timeout))
	return m.changed(x, sb)
}

func (m *MIOSA) update(x *exchange, sb *sandbox) *refusal {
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
	m.changes++
	if sb.State == StateRunning && req.Timeout != nil {
		m.renew(sb, sb.TTL)
	} else if sb.State == StateRunning {
		m.watch(sb)
	}
	return m.get(x, sb)
}

func (m *MIOSA) remove(x *exchange, sb *sandbox) *refusal {
	if sb.State == StateDestroyed {
		return refuse(http.StatusNotFound, "", "sandbox not found")
	}
	m.destroy(sb, "request")
	return m.bare(x, http.StatusOK, object{"id": sb.ID, "state": sb.State, "total_runtime_sec": m.finalRuntime(sb), "operation_id": nil})
}

// metrics gives only the configured shape, as MIOSA's does.
func (m *MIOSA) metrics(x *exchange, sb *sandbox) *refusal {
	return m.wrapped(x, object{"cpu_count": sb.VCPUs, "memory_mb": sb.MemoryMB, "disk_size_mb": sizeOf(sb).diskMB, "series": []object{}})
}
