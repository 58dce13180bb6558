package e2b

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

	"github.com/sandmeter/sandmeter/internal/stack/standin"
	"github.com/sandmeter/sandmeter/internal/stack/standin/cloud"
	"github.com/sandmeter/sandmeter/internal/stack/standin/loopback"
)

// e2bTimeout is how long E2B works on one request.
const e2bTimeout = 70 * time.Second

// attempt is what became of the first create under an idempotency key.
type attempt struct {
	sandbox *sandbox
	pending bool
	refusal *refusal
}

var idempotencyKey = regexp.MustCompile(`^[a-z0-9-]{1,255}$`)

func isV2(x *exchange) bool { return strings.HasPrefix(x.R.URL.Path, "/v2/") }

func (e *Server) readCreate(x *exchange) (*sandbox, *refusal) {
	req := struct {
		Template    string            `json:"templateID"`
		Timeout     int               `json:"timeout"`
		AutoPause   bool              `json:"autoPause"`
		PauseMemory bool              `json:"autoPauseMemory"`
		Metadata    map[string]string `json:"metadata"`
		Env         map[string]string `json:"envVars"`
		Network     struct {
			Public *bool `json:"allowPublicTraffic"`
		} `json:"network"`
	}{Timeout: 15, PauseMemory: true}
	if isV2(x) {
		req.Timeout = 300
	}
	if no := x.Decode(&req); no != nil {
		return nil, no
	}
	sb := e.Blank()
	if isV2(x) && !e.Common().IgnoreIdempotency {
		sb.CreateKey = x.R.Header.Get("Idempotency-Key")
	}
	switch {
	case req.Template == "":
		return nil, cloud.Refuse(http.StatusBadRequest, "", "templateID is required")
	case req.Timeout <= 0 || int64(req.Timeout) > cloud.WholeSeconds(e.maxRun()):
		return nil, cloud.Refuse(http.StatusBadRequest, "", fmt.Sprintf("Timeout must be positive and cannot be greater than %s", e.maxRun()))
	case sb.CreateKey != "" && !idempotencyKey.MatchString(sb.CreateKey):
		return nil, cloud.Refuse(http.StatusBadRequest, "", "Invalid Idempotency-Key")
	}
	sb.Template, sb.Metadata, sb.Env, sb.CreateBody = req.Template, req.Metadata, req.Env, slices.Clone(x.Body)
	sb.TTL, sb.Ephemeral, own(sb).ColdPause = cloud.Seconds(req.Timeout), !req.AutoPause, !req.PauseMemory
	own(sb).PrivatePorts = req.Network.Public != nil && !*req.Network.Public
	return sb, nil
}

func (e *Server) create(x *exchange) *refusal {
	sb, no := e.readCreate(x)
	if no != nil {
		return no
	}
	e.Mu.Lock()
	defer e.Unlock()
	a := e.attempts[sb.CreateKey]
	switch {
	case a == nil:
		a = &attempt{sandbox: sb, pending: true}
		if sb.CreateKey != "" {
			e.attempts[sb.CreateKey] = a
		}
		a.refusal = e.boot(sb)
		a.pending = false
	case !bytes.Equal(loopback.Encode(a.sandbox.CreateBody), loopback.Encode(json.RawMessage(x.Body))):
		return cloud.Refuse(http.StatusConflict, "idempotency_request_mismatch", "The key was used for another request")
	case a.pending:
		return cloud.Refuse(http.StatusConflict, "idempotency_in_progress", "A request with this key is in progress")
	}
	if a.refusal == nil {
		loopback.WriteJSON(x.W, http.StatusCreated, e.handle(a.sandbox))
	}
	return a.refusal
}

// boot makes a sandbox and waits for it, whether or not the caller does.
func (e *Server) boot(sb *sandbox) *refusal {
	if e.Full() {
		return e.tooMany()
	}
	if err := e.Add(sb); err != nil {
		return cloud.Refuse(http.StatusInternalServerError, "internal_server_error", err.Error())
	}
	switches, outcome := e.switches.Get(), standin.StateRunning
	if switches.Workdir != "" && e.Options.Exec == nil {
		_ = os.MkdirAll(sb.Machine.HostPath(switches.Workdir), 0o755) // a start says so if it is missing
	}
	if switches.BootFails {
		outcome = standin.StateDestroyed
	}
	e.Pass(sb, standin.StateStarting, switches.BootDelay, outcome)
	switch e.Await(e.Ctx, sb, e2bTimeout); {
	case sb.State.Waking():
		return cloud.Refuse(http.StatusGatewayTimeout, "sandbox_placement_timeout", "Timed out placing the sandbox")
	case len(sb.Runs) == 0:
		return cloud.Refuse(http.StatusInternalServerError, "sandbox_create_failed", "Failed to create sandbox")
	}
	return nil
}

func (e *Server) tooMany() *refusal {
	return cloud.Refuse(http.StatusTooManyRequests, "",
		fmt.Sprintf("you have reached the maximum number of concurrent E2B sandboxes (%d)", e.Common().MaxRunning))
}

func identity(sb *sandbox) object {
	return object{"sandboxID": sb.ID, "templateID": "tpl" + sb.Template, "alias": sb.Template, "clientID": "6532622b", "envdVersion": "0.6.13"}
}

// handle is the reply to a create or connect, which has no times and no size.
func (e *Server) handle(sb *sandbox) object {
	body := identity(sb)
	body["envdAccessToken"], body["trafficAccessToken"], body["domain"] = e.AccessToken(sb.ID), nil, nil
	if own(sb).PrivatePorts {
		body["trafficAccessToken"] = e.trafficToken(sb.ID)
	}
	return body
}

// listed describes the latest run only.
func (e *Server) listed(sb *sandbox) object {
	from, to := sb.RunStarted, sb.Deadline
	if shownAs(sb) == standin.StatePaused {
		from, to = cmp.Or(from, sb.Created).Truncate(time.Microsecond), cmp.Or(sb.RunEnded, sb.Created).Truncate(time.Microsecond)
	}
	body := identity(sb)
	body["state"], body["startedAt"], body["endAt"] = shownAs(sb), e.Stamp(from), e.Stamp(to)
	body["cpuCount"], body["memoryMB"], body["diskSizeMB"] = sb.VCPUs, sb.MemoryMB, 10240
	if len(sb.Metadata) > 0 {
		body["metadata"] = sb.Metadata
	}
	return body
}

func (e *Server) get(x *exchange, sb *sandbox) *refusal {
	body, onTimeout := e.listed(sb), "pause"
	if sb.Ephemeral {
		onTimeout = "kill"
	}
	body["envdAccessToken"], body["domain"] = e.AccessToken(sb.ID), nil
	body["lifecycle"] = object{"onTimeout": onTimeout, "autoResume": false}
	var no *refusal
	if s := e.switches.Get(); sb.State == standin.StateRunning && s.FalseNotFound+s.FalsePaused > 0 {
		e.Set(func(s *Switches) {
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
		loopback.WriteJSON(x.W, http.StatusOK, body)
	}
	return no
}

// lastSnapshot makes a running sandbox's description that of its previous pause.
func (e *Server) lastSnapshot(sb *sandbox, body object) {
	run := standin.Run{From: sb.RunStarted, To: sb.RunStarted}
	if n := len(sb.Runs); n > 1 {
		run = sb.Runs[n-2]
	}
	body["state"] = standin.StatePaused
	body["startedAt"], body["endAt"] = e.Stamp(run.From.Truncate(time.Microsecond)), e.Stamp(run.To.Truncate(time.Microsecond))
}

// readTimeout reads a body's timeout, which is required unless it has a fallback.
func readTimeout(x *exchange, fallback int) (time.Duration, *refusal) {
	req := struct {
		Timeout int32 `json:"timeout"`
	}{int32(fallback)}
	if no := x.Decode(&req); no != nil {
		return 0, no
	}
	if req.Timeout < 0 {
		return 0, cloud.Refuse(http.StatusBadRequest, "", "timeout is required, and cannot be negative")
	}
	return max(cloud.Seconds(int(req.Timeout)), 1), nil // a TTL of zero would mean for ever
}

func (e *Server) connect(x *exchange, sb *sandbox) *refusal {
	fallback := -1
	if isV2(x) {
		fallback = 300
	}
	ttl, no := readTimeout(x, fallback)
	if no != nil {
		return no
	}
	status := http.StatusOK
	if e.Await(e.Ctx, sb, e2bTimeout); sb.State == standin.StatePaused && !e.Closed {
		if sb.Unrestorable {
			return cloud.Refuse(http.StatusInternalServerError, "sandbox_create_refused", "Failed to resume sandbox")
		}
		if e.Full() {
			return e.tooMany()
		}
		status, sb.TTL = http.StatusCreated, min(ttl, e.maxRun())
		e.Pass(sb, standin.StateResuming, e.Common().ResumeDelay, standin.StateRunning)
		e.Await(e.Ctx, sb, e2bTimeout)
	} else if sb.State == standin.StateRunning && time.Until(sb.Deadline) < ttl {
		e.extend(sb, ttl)
	}
	if sb.State != standin.StateRunning {
		return cloud.Refuse(http.StatusConflict, "", "Sandbox is changing state")
	}
	loopback.WriteJSON(x.W, status, e.handle(sb))
	return nil
}

// extend is silently cut to the plan's longest run.
func (e *Server) extend(sb *sandbox, ttl time.Duration) {
	e.Renew(sb, max(min(ttl, e.longestRun()-time.Since(sb.RunStarted)), 1))
	e.publish(sb, event{Type: "updated", Time: time.Now(), Deadline: sb.Deadline})
}

func (e *Server) setTimeout(x *exchange, sb *sandbox) *refusal {
	ttl, no := readTimeout(x, -1)
	switch {
	case no != nil:
		return no
	case sb.State == standin.StatePaused:
		return noSuchSandbox(sb.ID)
	case sb.State != standin.StateRunning:
		return cloud.Refuse(http.StatusConflict, "", "Sandbox is changing state")
	}
	e.extend(sb, ttl)
	x.W.WriteHeader(http.StatusNoContent)
	return nil
}

func (e *Server) pause(x *exchange, sb *sandbox) *refusal {
	req := struct {
		Memory bool `json:"memory"`
	}{true}
	if no := x.Decode(&req); no != nil {
		return no
	}
	switches := e.switches.Get()
	if sb.State != standin.StateRunning || switches.PauseRace {
		return cloud.Refuse(http.StatusConflict, "", "Sandbox is already paused")
	}
	failed := cloud.Refuse(http.StatusInternalServerError, "", "Error pausing sandbox")
	if switches.PauseFails {
		e.rollBack(sb)
		return failed
	}
	if !req.Memory {
		sb.Machine.WantKill()
		own(sb).jobs = nil
	}
	e.Pass(sb, standin.StatePausing, switches.PauseDelay, standin.StatePaused)
	if !switches.HangUpFailsPause {
		e.Await(e.Ctx, sb, e2bTimeout)
	} else if e.Await(x.R.Context(), sb, e2bTimeout); sb.State == standin.StatePausing {
		e.rollBack(sb)
		return failed
	}
	x.W.WriteHeader(http.StatusNoContent)
	return nil
}

func (e *Server) remove(x *exchange, sb *sandbox) *refusal {
	e.Destroy(sb, "request")
	x.W.WriteHeader(http.StatusNoContent)
	return nil
}
