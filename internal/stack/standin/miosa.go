package standin

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/google/uuid"
)

const miosaPrefix = "/api/v1"

// MIOSA imitates MIOSA's sandbox API.
type MIOSA struct {
	*cloud
	switches switchboard[MIOSASwitches]
	// These are guarded by the cloud's lock.
	names     map[string]*sandbox
	terminals map[string]*terminal
}

// miosaOwn is what MIOSA alone keeps of a sandbox.
type miosaOwn struct {
	RawMetadata map[string]json.RawMessage `json:"raw_metadata,omitempty"`
	Workspace   string                     `json:"workspace,omitempty"`
	Project     string                     `json:"project,omitempty"`
	lastUsage   *usage
	execs       int
}

func miosaOf(sb *sandbox) *miosaOwn { return sb.Own.(*miosaOwn) }

// NewMIOSA starts a MIOSA.
func NewMIOSA(options Options) (*MIOSA, error) {
	m := &MIOSA{names: map[string]*sandbox{}, terminals: map[string]*terminal{}}
	var err error
	if m.cloud, err = newCloud("miosa", "msk_", m, options); err != nil {
		return nil, err
	}
	if err := m.load(); err != nil {
		return nil, err
	}
	for _, sb := range m.all {
		m.names[sb.Name] = sb
	}
	if m.url, err = m.listen(m.routes()); err == nil {
		err = m.keepSaving()
	}
	if err != nil {
		return nil, errors.Join(err, m.Close())
	}
	return m, nil
}

// URL is the base URL to give a client, ending in /api/v1.
func (m *MIOSA) URL() string { return m.url + miosaPrefix }

// Env gives the consumer's settings, as NAME=value.
func (m *MIOSA) Env() []string {
	return []string{"MIOSA_BASE_URL=" + m.URL(), "MIOSA_API_KEY=" + m.key}
}

// Set changes switches, for requests from now on.
func (m *MIOSA) Set(change func(*MIOSASwitches)) { m.switches.set(change) }

// Break puts a sandbox in state error, which ends its run and its processes.
func (m *MIOSA) Break(id string) error {
	return m.control(id, "break", exists, func(sb *sandbox) { m.enter(sb, StateBroken) })
}

// CrashAgent is BreakAgent until the sandbox is restarted. Its record goes on saying that it is ready.
func (m *MIOSA) CrashAgent(id string) error {
	return m.control(id, "crash", exists, func(sb *sandbox) {
		sb.AgentDown, sb.AgentCrashed = true, true
		sb.cutStreams()
	})
}

func (m *MIOSA) routes() http.Handler {
	mux := http.NewServeMux()
	route := func(method, path string, call Call, handle handler) {
		mux.HandleFunc(method+" "+miosaPrefix+"/sandboxes"+path, m.endpoint(call, handle))
	}
	route("POST", "", CallCreate, m.create)
	route("GET", "", CallList, m.list)
	route("GET", "/{id}", CallGet, m.locked(m.get))
	route("PATCH", "/{id}", CallUpdate, m.locked(m.update))
	route("DELETE", "/{id}", CallDestroy, m.locked(m.remove))
	route("GET", "/{id}/readiness", CallReadiness, m.locked(m.readiness))
	route("GET", "/{id}/readiness/stream", CallReadiness, m.locked(m.readinessStream))
	route("POST", "/{id}/pause", CallPause, m.locked(m.pause))
	route("POST", "/{id}/stop", CallPause, m.locked(m.halt))
	route("POST", "/{id}/resume", CallResume, m.locked(m.resume))
	route("POST", "/{id}/restart", CallRestart, m.locked(m.restart))
	route("POST", "/{id}/extend", CallRenew, m.locked(m.extend))
	route("GET", "/{id}/usage", CallUsage, m.usage)
	route("GET", "/{id}/metrics", CallMetrics, m.locked(m.metrics))
	route("POST", "/{id}/exec", CallExec, m.exec(m.collect))
	route("POST", "/{id}/exec/stream", CallExec, m.exec(m.streamEvents))
	route("POST", "/{id}/terminal", CallTerminal, m.inside(m.openTerminal))
	route("GET", "/{id}/terminal/stream", CallAttach, m.attach)
	route("DELETE", "/{id}/terminal/{session}", CallProcess, m.closeTerminal)
	route("POST", "/{id}/files", CallUpload, m.inside(m.write))
	route("POST", "/{id}/files/write", CallUpload, m.inside(m.write))
	route("POST", "/{id}/fs/write", CallUpload, m.inside(m.write))
	route("GET", "/{id}/files/{path...}", CallFiles, m.onFile(m.download))
	route("GET", "/{id}/fs/download", CallFiles, m.onFile(m.download))
	route("GET", "/{id}/fs/read", CallFiles, m.onFile(m.read))
	route("GET", "/{id}/fs", CallFiles, m.onFile(m.listDir))
	route("DELETE", "/{id}/fs", CallFiles, m.onFile(m.removeFile))
	route("POST", "/{id}/fs/mkdir", CallFiles, m.onFile(m.mkdir))
	route("POST", "/{id}/fs/stat", CallFiles, m.onFile(m.stat))
	mux.HandleFunc("GET "+miosaPrefix+"/pricing", m.endpoint(CallPricing, m.pricing))

	// The lookup by name overlaps the routes above, so it is matched before them.
	outer := http.NewServeMux()
	outer.Handle("/", mux)
	outer.HandleFunc("GET "+miosaPrefix+"/sandboxes/by-name/{name}", m.endpoint(CallFind, m.byName))
	return outer
}

func (m *MIOSA) endpoint(call Call, handle handler) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("X-Request-Id", randomHex(8))
		// A terminal's socket has credentials of its own.
		if call != CallAttach && !sameSecret(bearer(r), m.key) {
			writeJSON(w, http.StatusUnauthorized, object{"error": object{"type": "authentication_error", "code": "invalid_token"}})
			return
		}
		m.serve(api{limited: true, fail: m.fail}, receive(w, r, call, r.PathValue("id")), handle)
	}
}

var miosaCodes = map[int]string{
	400: "MISSING_PARAM", 401: "invalid_token", 402: "INSUFFICIENT_CREDITS", 403: "FORBIDDEN", 404: "NOT_FOUND",
	409: "SANDBOX_BUSY", 422: "VALIDATION_ERROR", 429: "RATE_LIMIT_EXCEEDED", 502: "AGENT_UNAVAILABLE",
}

func miosaError(no *refusal) object {
	code := cmp.Or(no.code, miosaCodes[no.status], "INTERNAL_ERROR")
	detail := object{"code": code, "message": no.message, "details": nil, "retryable": no.retryAfter > 0 || code == "AGENT_UNAVAILABLE"}
	if no.retryAfter > 0 {
		detail["retry_after_ms"] = no.retryAfter.Milliseconds()
	}
	return detail
}

func (m *MIOSA) fail(w http.ResponseWriter, no *refusal) {
	switches, detail := m.switches.get(), miosaError(no)
	if no.retryAfter >= time.Second || no.retryAfter > 0 && no.status == http.StatusTooManyRequests {
		if !switches.RetryHintInBody {
			w.Header().Set("Retry-After", strconv.FormatInt(wholeSeconds(no.retryAfter), 10))
		}
	}
	body := object{"ok": false, "error": detail}
	switch switches.ErrorShape {
	case ErrorsFlat:
		body = object{"code": detail["code"], "error": no.message}
	case ErrorsTyped:
		body = object{"error": object{"type": "api_error", "code": strings.ToLower(fmt.Sprint(detail["code"]))}}
	case ErrorsText:
		body = object{"error": no.message}
	case ErrorsMessage:
		body = object{"message": no.message}
	case ErrorsHTML:
		w.Header().Set("Content-Type", "text/html")
		w.WriteHeader(no.status)
		fmt.Fprintf(w, "<html><body><h1>%s</h1></body></html>", http.StatusText(no.status))
		return
	}
	writeJSON(w, no.status, body)
}

// bare and wrapped answer with an object in its usual envelope, unless a switch says otherwise.
func (m *MIOSA) bare(x *exchange, status int, body object) *refusal {
	if m.switches.get().Envelope == EnvelopeWrapped {
		body = object{"data": body}
	}
	writeJSON(x.w, status, body)
	return nil
}

func (m *MIOSA) wrapped(x *exchange, body object) *refusal {
	if m.switches.get().Envelope != EnvelopeBare {
		body = object{"data": body}
	}
	writeJSON(x.w, http.StatusOK, body)
	return nil
}

type sandboxHandler func(*exchange, *sandbox) *refusal

// locked serves a call about one sandbox under the lock. Its reply is small
// enough to stay in net/http's buffer until the handler returns.
func (m *MIOSA) locked(handle sandboxHandler) handler {
	return func(x *exchange) *refusal {
		m.mu.Lock()
		defer m.unlock()
		sb, no := m.named(x.Sandbox, m.switches.get().NotFoundAfterDestroy)
		if no != nil {
			return no
		}
		return handle(x, sb)
	}
}

func (m *MIOSA) named(id string, hideDestroyed bool) (*sandbox, *refusal) {
	sb := m.byID[id]
	switch {
	case m.closed:
		return nil, refuse(http.StatusServiceUnavailable, "", errClosed.Error())
	case sb == nil && uuid.Validate(id) != nil:
		return nil, refuse(http.StatusBadRequest, "INVALID_ID", "invalid sandbox id")
	case sb == nil || sb.State == StateDestroyed && hideDestroyed:
		return nil, refuse(http.StatusNotFound, "", "sandbox not found")
	}
	return sb, nil
}

// inside serves a call that needs the guest agent, without the lock.
func (m *MIOSA) inside(handle sandboxHandler) handler {
	return func(x *exchange) *refusal {
		sb, no := m.reach(x, 0)
		if no != nil {
			return no
		}
		return handle(x, sb)
	}
}

// reach counts as activity, and wakes a sandbox that sleeps.
func (m *MIOSA) reach(x *exchange, patience time.Duration) (*sandbox, *refusal) {
	m.mu.Lock()
	defer m.unlock()
	switches := m.switches.get()
	sb, no := m.named(x.Sandbox, switches.NotFoundAfterDestroy)
	if no != nil {
		return nil, no
	}
	if sb.State.asleep() && !switches.NoWakeOnExec && !sb.Ephemeral && x.Call != CallTerminal {
		if no := m.wake(sb); no != nil {
			return nil, no
		}
		patience = 2 * time.Minute
	}
	if patience > 0 {
		m.await(m.ctx, sb, patience)
	}
	switch {
	case sb.State.waking():
		return nil, refuse(http.StatusConflict, "SANDBOX_STARTING", "sandbox is starting").after(200 * time.Millisecond)
	case sb.State != StateRunning:
		return nil, notRunning(sb)
	case sb.AgentDown:
		return nil, agentUnavailable()
	}
	m.touch(sb)
	return sb, nil
}

func (m *MIOSA) touch(sb *sandbox) {
	sb.active = time.Now()
	if m.switches.get().TimeoutFromActivity && sb.TTL > 0 {
		sb.Deadline = sb.active.Add(sb.TTL)
	}
}

func notRunning(sb *sandbox) *refusal {
	return refuse(http.StatusConflict, "SANDBOX_NOT_RUNNING", fmt.Sprintf("sandbox is not running (state: %s)", sb.State))
}

func agentUnavailable() *refusal {
	return refuse(http.StatusBadGateway, "AGENT_UNAVAILABLE", "the sandbox's agent did not answer")
}

func (m *MIOSA) common() Switches { return m.switches.get().Switches }

func (m *MIOSA) blank() *sandbox {
	return &sandbox{Sandbox: Sandbox{ID: uuid.NewString(), Template: "miosa-sandbox", VCPUs: 2, MemoryMB: 4096}, Own: &miosaOwn{}}
}

func (m *MIOSA) entered(sb *sandbox, from State) {
	if from == StateStarting && m.names[sb.Name] == nil { // a seed has had no create
		m.names[sb.Name] = sb
	}
	if from == StateRunning && sb.State != StatePaused && sb.State != StatePausing || sb.State == StateDestroyed {
		m.forgetTerminals(sb)
	}
}

func (m *MIOSA) forgetTerminals(sb *sandbox) {
	for id, t := range m.terminals {
		if t.sandbox == sb {
			m.forget(id)
		}
	}
}

func (m *MIOSA) expire(sb *sandbox) {
	switch switches := m.switches.get(); {
	case sb.Ephemeral:
		m.destroy(sb, "timeout")
	case switches.IdleStops:
		m.enter(sb, StateStopped)
	default:
		m.pass(sb, StatePausing, switches.PauseDelay, StatePaused)
	}
}
