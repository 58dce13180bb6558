package standin

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"regexp"
	"slices"
	"strings"
	"time"
)

// e2bPatience is how long E2B works on one request.
const e2bPatience = 70 * time.Second

// attempt is what became of the first create under an idempotency key.
type attempt struct {
	sandbox *sandbox
	pending bool
	refusal *refusal
}

var idempotencyKey = regexp.MustCompile(`^[a-z0-9-]{1,255}$`)

func isV2(x *exchange) bool { return strings.HasPrefix(x.r.URL.Path, "/v2/") }

func (e *E2B) readCreate(x *exchange) (*sandbox, *refusal) {
	req := struct {
		Template    string            `json:"templateID"`
		Timeout     int               `json:"timeout"`
		AutoPause   bool              `json:"autoPause"`
		PauseMemory bool              `json:"autoPauseMemory"`
		Metadata    map[string]string `json:"metadata"`
		Env         map[string]string `json:"envVars"`
	}{Timeout: 15, PauseMemory: true}
	if isV2(x) {
		req.Timeout = 300
	}
	if no := x.decode(&req); no != nil {
		return nil, no
	}
	sb := e.blank()
	if isV2(x) && !e.common().IgnoreIdempotency {
		sb.CreateKey = x.r.Header.Get("Idempotency-Key")
	}
	switch {
	case req.Template == "":
		return nil, refuse(http.StatusBadRequest, "", "templateID is required")
	case req.Timeout <= 0 || int64(req.Timeout) > wholeSeconds(e.maxRun()):
		return nil, refuse(http.StatusBadRequest, "", fmt.Sprintf("Timeout must be positive and cannot be greater than %s", e.maxRun()))
	case sb.CreateKey != "" && !idempotencyKey.MatchString(sb.CreateKey):
		return nil, refuse(http.StatusBadRequest, "", "Invalid Idempotency-Key")
	}
	sb.Template, sb.Metadata, sb.Env, sb.CreateBody = req.Template, req.Metadata, req.Env, slices.Clone(x.Body)
	sb.TTL, sb.Ephemeral, e2bOf(sb).ColdPause = seconds(req.Timeout), !req.AutoPause, !req.PauseMemory
	return sb, nil
}

func (e *E2B) create(x *exchange) *refusal {
	sb, no := e.readCreate(x)
	if no != nil {
		return no
	}
	e.mu.Lock()
	defer e.unlock()
	a := e.attempts[sb.CreateKey]
	switch {
	case a == nil:
		a = &attempt{sandbox: sb, pending: true}
		if sb.CreateKey != "" {
			e.attempts[sb.CreateKey] = a
		}
		a.refusal = e.boot(sb)
		a.pending = false
	case !bytes.Equal(encode(a.sandbox.CreateBody), encode(json.RawMessage(x.Body))):
		return refuse(http.StatusConflict, "idempotency_request_mismatch", "The key was used for another request")
	case a.pending:
		return refuse(http.StatusConflict, "idempotency_in_progress", "A request with this key is in progress")
	}
	if a.refusal == nil {
		writeJSON(x.w, http.StatusCreated, e.handle(a.sandbox))
	}
	return a.refusal
}

// boot makes a sandbox and waits for it, whether or not the caller does.
func (e *E2B) boot(sb *sandbox) *refusal {
	if e.full() {
		return e.tooMany()
	}
	if err := e.add(sb); err != nil {
		return refuse(http.StatusInternalServerError, "internal_server_error", err.Error())
	}
	switches, outcome := e.switches.get(), StateRunning
	if switches.Workdir != "" && e.options.Exec == nil {
		_ = os.MkdirAll(sb.machine.HostPath(switches.Workdir), 0o755) // a start says so if it is missing
	}
	if switches.BootFails {
		outcome = StateDestroyed
	}
	e.pass(sb, StateStarting, switches.BootDelay, outcome)
	switch e.await(e.ctx, sb, e2bPatience); {
	case sb.State.waking():
		return refuse(http.StatusGatewayTimeout, "sandbox_placement_timeout", "Timed out placing the sandbox")
	case len(sb.Runs) == 0:
		return refuse(http.StatusInternalServerError, "sandbox_create_failed", "Failed to create sandbox")
	}
	return nil
}

func (e *E2B) tooMany() *refusal {
	return refuse(http.StatusTooManyRequests, "",
		fmt.Sprintf("you have reached the maximum number of concurrent E2B sandboxes (%d)", e.common().MaxRunning))
}

func identity(sb *sandbox) object {
	return object{"sandboxID": sb.ID, "templateID": "tpl" + sb.Template, "alias": sb.Template, "clientID": "6532622b", "envdVersion": "0.6.13"}
}

// handle is the reply to a create or connect, which has no times and no size.
func (e *E2B) handle(sb *sandbox) object {
	body := identity(sb)
	body["envdAccessToken"], body["trafficAccessToken"], body["domain"] = e.AccessToken(sb.ID), nil, nil
	return body
}

// listed describes the latest run only.
func (e *E2B) listed(sb *sandbox) object {
	from, to := sb.RunStarted, sb.Deadline
	if shownAs(sb) == StatePaused {
		from, to = cmp.Or(from, sb.Created).Truncate(time.Microsecond), cmp.Or(sb.RunEnded, sb.Created).Truncate(time.Microsecond)
	}
	body := identity(sb)
	body["state"], body["startedAt"], body["endAt"] = shownAs(sb), e.stamp(from), e.stamp(to)
	body["cpuCount"], body["memoryMB"], body["diskSizeMB"] = sb.VCPUs, sb.MemoryMB, 10240
	if len(sb.Metadata) > 0 {
		body["metadata"] = sb.Metadata
	}
	return body
}

func (e *E2B) get(x *exchange, sb *sandbox) *refusal {
	body, onTimeout := e.listed(sb), "pause"
	if sb.Ephemeral {
		onTimeout = "kill"
	}
	body["envdAccessToken"], body["domain"] = e.AccessToken(sb.ID), nil
	body["lifecycle"] = object{"onTimeout": onTimeout, "autoResume": false}
	var no *refusal
	if s := e.switches.get(); sb.State == StateRunning && s.FalseNotFound+s.FalsePaused > 0 {
		e.Set(func(s *E2BSwitches) {
			if s.FalseNotFound > 0 {
				s.FalseNotFound--
				no = noSuchSandbox(sb.ID)
			} else if s.FalsePaused > 0 {
				s.FalsePaused--
				e.lastSnapshot(sb, body)
			}
		})
	}
	if no == nil {
		writeJSON(x.w, http.StatusOK, body)
	}
	return no
}

// lastSnapshot makes a running sandbox's description that of its previous pause.
func (e *E2B) lastSnapshot(sb *sandbox, body object) {
	run := Run{From: sb.RunStarted, To: sb.RunStarted}
	if n := len(sb.Runs); n > 1 {
		run = sb.Runs[n-2]
	}
	body["state"] = StatePaused
	body["startedAt"], body["endAt"] = e.stamp(run.From.Truncate(time.Microsecond)), e.stamp(run.To.Truncate(time.Microsecond))
}

// readTimeout reads a body's timeout, which is required unless it has a fallback.
func readTimeout(x *exchange, fallback int) (time.Duration, *refusal) {
	req := struct {
		Timeout int32 `json:"timeout"`
	}{int32(fallback)}
	if no := x.decode(&req); no != nil {
		return 0, no
	}
	if req.Timeout < 0 {
		return 0, refuse(http.StatusBadRequest, "", "timeout is required, and cannot be negative")
	}
	return max(seconds(int(req.Timeout)), 1), nil // a TTL of zero would mean for ever
}

func (e *E2B) connect(x *exchange, sb *sandbox) *refusal {
	fallback := -1
	if isV2(x) {
		fallback = 300
	}
	ttl, no := readTimeout(x, fallback)
	if no != nil {
		return no
	}
	status := http.StatusOK
	if e.await(e.ctx, sb, e2bPatience); sb.State == StatePaused && !e.closed {
		if sb.Unrestorable {
			return refuse(http.StatusInternalServerError, "sandbox_create_refused", "Failed to resume sandbox")
		}
		if e.full() {
			return e.tooMany()
		}
		status, sb.TTL = http.StatusCreated, min(ttl, e.maxRun())
		e.pass(sb, StateResuming, e.common().ResumeDelay, StateRunning)
		e.await(e.ctx, sb, e2bPatience)
	} else if sb.State == StateRunning && time.Until(sb.Deadline) < ttl {
		e.extend(sb, ttl)
	}
	if sb.State != StateRunning {
		return refuse(http.StatusConflict, "", "Sandbox is changing state")
	}
	writeJSON(x.w, status, e.handle(sb))
	return nil
}

// extend is silently cut to the plan's longest run.
func (e *E2B) extend(sb *sandbox, ttl time.Duration) {
	e.renew(sb, max(min(ttl, e.longestRun()-time.Since(sb.RunStarted)), 1))
	e.publish(sb, event{Type: "updated", Time: time.Now(), Deadline: sb.Deadline})
}

func (e *E2B) setTimeout(x *exchange, sb *sandbox) *refusal {
	ttl, no := readTimeout(x, -1)
	switch {
	case no != nil:
		return no
	case sb.State == StatePaused:
		return noSuchSandbox(sb.ID)
	case sb.State != StateRunning:
		return refuse(http.StatusConflict, "", "Sandbox is changing state")
	}
	e.extend(sb, ttl)
	x.w.WriteHeader(http.StatusNoContent)
	return nil
}

func (e *E2B) pause(x *exchange, sb *sandbox) *refusal {
	req := struct {
		Memory bool `json:"memory"`
	}{true}
	if no := x.decode(&req); no != nil {
		return no
	}
	switches := e.switches.get()
	if sb.State != StateRunning || switches.PauseRace {
		return refuse(http.StatusConflict, "", "Sandbox is already paused")
	}
	failed := refuse(http.StatusInternalServerError, "", "Error pausing sandbox")
	if switches.PauseFails {
		e.rollBack(sb)
		return failed
	}
	if !req.Memory {
		sb.machine.WantKill()
		e2bOf(sb).jobs = nil
	}
	e.pass(sb, StatePausing, switches.PauseDelay, StatePaused)
	if !switches.HangUpFailsPause {
		e.await(e.ctx, sb, e2bPatience)
	} else if e.await(x.r.Context(), sb, e2bPatience); sb.State == StatePausing {
		e.rollBack(sb)
		return failed
	}
	x.w.WriteHeader(http.StatusNoContent)
	return nil
}

func (e *E2B) remove(x *exchange, sb *sandbox) *refusal {
	e.destroy(sb, "request")
	x.w.WriteHeader(http.StatusNoContent)
	return nil
}
