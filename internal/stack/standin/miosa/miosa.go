// Package miosa is a stand-in for MIOSA's sandbox API.
package miosa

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

	"github.com/sandmeter/sandmeter/internal/stack/standin"
	"github.com/sandmeter/sandmeter/internal/stack/standin/cloud"
	"github.com/sandmeter/sandmeter/internal/stack/standin/loopback"
)

// Short names for what every handler takes and gives.
type (
	exchange = cloud.Exchange
	refusal  = cloud.Refusal
	sandbox  = cloud.Record
	object   = loopback.Object
)

const miosaPrefix = "/api/v1"

// Server imitates MIOSA's sandbox API.
type Server struct {
	*cloud.Cloud
	switches loopback.Switchboard[Switches]
	// These are guarded by the cloud's lock.
	names     map[string]*sandbox
	terminals map[string]*terminal
}

// details is what MIOSA alone keeps of a sandbox.
type details struct {
	RawMetadata map[string]json.RawMessage `json:"raw_metadata,omitempty"`
	Workspace   string                     `json:"workspace,omitempty"`
	Project     string                     `json:"project,omitempty"`
	lastUsage   *usage
	previews    []*preview
	execs       int
}

func own(sb *sandbox) *details { return sb.Own.(*details) }

// New starts a MIOSA.
func New(options standin.Options) (*Server, error) {
	m := &Server{names: map[string]*sandbox{}, terminals: map[string]*terminal{}}
	var err error
	if m.Cloud, err = cloud.New("miosa", "msk_", m, options); err != nil {
		return nil, err
	}
	if err := m.Load(); err != nil {
		return nil, err
	}
	for _, sb := range m.All {
		m.names[sb.Name] = sb
	}
	if m.Addr, err = m.Listen(m.routes()); err == nil {
		err = m.KeepSaving()
	}
	if err != nil {
		return nil, errors.Join(err, m.Close())
	}
	return m, nil
}

// URL is the base URL to give a client, ending in /api/v1.
func (m *Server) URL() string { return m.Addr + miosaPrefix }

// Env gives the consumer's settings, as NAME=value.
func (m *Server) Env() []string {
	return []string{"MIOSA_BASE_URL=" + m.URL(), "MIOSA_API_KEY=" + m.APIKey}
}

// Set changes switches, for requests from now on.
func (m *Server) Set(change func(*Switches)) { m.switches.Set(change) }

// Break puts a sandbox in state error, which ends its run and its processes.
func (m *Server) Break(id string) error {
	return m.Control(id, "break", cloud.Exists, func(sb *sandbox) { m.Enter(sb, standin.StateBroken) })
}

// CrashAgent is BreakAgent until the sandbox is restarted. Its record goes on saying that it is ready.
func (m *Server) CrashAgent(id string) error {
	return m.Control(id, "crash", cloud.Exists, func(sb *sandbox) {
		sb.AgentDown, sb.AgentCrashed = true, true
		sb.CutStreams()
	})
}

func (m *Server) routes() http.Handler {
	mux := http.NewServeMux()
	route := func(method, path string, call standin.Call, handle cloud.Handler) {
		mux.HandleFunc(method+" "+miosaPrefix+"/sandboxes"+path, m.endpoint(call, handle))
	}
	route("POST", "", standin.CallCreate, m.create)
	route("GET", "", standin.CallList, m.list)
	route("GET", "/{id}", standin.CallGet, m.locked(m.get))
	route("PATCH", "/{id}", standin.CallUpdate, m.locked(m.update))
	route("DELETE", "/{id}", standin.CallDestroy, m.locked(m.remove))
	route("GET", "/{id}/readiness", standin.CallReadiness, m.locked(m.readiness))
	route("GET", "/{id}/readiness/stream", standin.CallReadiness, m.locked(m.readinessStream))
	route("POST", "/{id}/pause", standin.CallPause, m.locked(m.pause))
	route("POST", "/{id}/stop", standin.CallPause, m.locked(m.halt))
	route("POST", "/{id}/resume", standin.CallResume, m.locked(m.resume))
	route("POST", "/{id}/restart", standin.CallRestart, m.locked(m.restart))
	route("POST", "/{id}/extend", standin.CallRenew, m.locked(m.extend))
	route("GET", "/{id}/usage", standin.CallUsage, m.usage)
	route("GET", "/{id}/metrics", standin.CallMetrics, m.locked(m.metrics))
	route("GET", "/{id}/previews", standin.CallPort, m.locked(m.listPreviews))
	route("POST", "/{id}/previews", standin.CallPort, m.locked(m.createPreview))
	route("POST", "/{id}/previews/{preview}/share", standin.CallPort, m.locked(m.sharePreview))
	route("POST", "/{id}/exec", standin.CallExec, m.exec(m.collect))
	route("POST", "/{id}/exec/stream", standin.CallExec, m.exec(m.streamEvents))
	route("POST", "/{id}/terminal", standin.CallTerminal, m.inside(m.openTerminal))
	route("GET", "/{id}/terminal/stream", standin.CallAttach, m.attach)
	route("DELETE", "/{id}/terminal/{session}", standin.CallProcess, m.closeTerminal)
	route("POST", "/{id}/files", standin.CallUpload, m.inside(m.write))
	route("POST", "/{id}/files/write", standin.CallUpload, m.inside(m.write))
	route("POST", "/{id}/fs/write", standin.CallUpload, m.inside(m.write))
	route("GET", "/{id}/files/{path...}", standin.CallFiles, m.onFile(m.download))
	route("GET", "/{id}/fs/download", standin.CallFiles, m.onFile(m.download))
	route("GET", "/{id}/fs/read", standin.CallFiles, m.onFile(m.read))
	route("GET", "/{id}/fs", standin.CallFiles, m.onFile(m.listDir))
	route("DELETE", "/{id}/fs", standin.CallFiles, m.onFile(m.removeFile))
	route("POST", "/{id}/fs/mkdir", standin.CallFiles, m.onFile(m.mkdir))
	route("POST", "/{id}/fs/stat", standin.CallFiles, m.onFile(m.stat))
	mux.HandleFunc("GET "+miosaPrefix+"/pricing", m.endpoint(standin.CallPricing, m.pricing))

	// The lookup by name overlaps the routes above, so it is matched before them.
	outer := http.NewServeMux()
	outer.Handle("/", mux)
	outer.HandleFunc("GET "+miosaPrefix+"/sandboxes/by-name/{name}", m.endpoint(standin.CallFind, m.byName))
	return outer
}

func (m *Server) endpoint(call standin.Call, handle cloud.Handler) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("X-Request-Id", loopback.RandomHex(8))
		if limit := m.Common().RateLimit; limit > 0 {
			w.Header().Set("X-RateLimit-Limit", strconv.Itoa(limit))
		}
		// A terminal's socket has credentials of its own.
		if call != standin.CallAttach && !loopback.SameSecret(loopback.Bearer(r), m.APIKey) {
			loopback.WriteJSON(w, http.StatusUnauthorized, object{"error": object{"type": "authentication_error", "code": "invalid_token"}})
			return
		}
		m.Serve(cloud.API{Limited: true, Fail: m.fail}, cloud.Receive(w, r, call, r.PathValue("id")), handle)
	}
}

var miosaCodes = map[int]string{
	400: "MISSING_PARAM", 401: "invalid_token", 402: "INSUFFICIENT_CREDITS", 403: "FORBIDDEN", 404: "NOT_FOUND",
	409: "SANDBOX_BUSY", 422: "VALIDATION_ERROR", 429: "RATE_LIMIT_EXCEEDED", 502: "AGENT_UNAVAILABLE",
}

func miosaError(no *refusal) object {
	code := cmp.Or(no.Code, miosaCodes[no.Status], "INTERNAL_ERROR")
	detail := object{"code": code, "message": no.Message, "details": nil, "retryable": no.RetryAfter > 0 || code == "AGENT_UNAVAILABLE"}
	if no.RetryAfter > 0 {
		detail["retry_after_ms"] = no.RetryAfter.Milliseconds()
	}
	return detail
}

func (m *Server) fail(w http.ResponseWriter, no *refusal) {
	switches, detail := m.switches.Get(), miosaError(no)
	if no.RetryAfter >= time.Second || no.RetryAfter > 0 && no.Status == http.StatusTooManyRequests {
		if !switches.RetryHintInBody {
			w.Header().Set("Retry-After", strconv.FormatInt(cloud.WholeSeconds(no.RetryAfter), 10))
		}
	}
	body := object{"ok": false, "error": detail}
	switch switches.ErrorShape {
	case ErrorsFlat:
		body = object{"code": detail["code"], "error": no.Message}
	case ErrorsTyped:
		body = object{"error": object{"type": "api_error", "code": strings.ToLower(fmt.Sprint(detail["code"]))}}
	case ErrorsText:
		body = object{"error": no.Message}
	case ErrorsMessage:
		body = object{"message": no.Message}
	case ErrorsHTML:
		w.Header().Set("Content-Type", "text/html")
		w.WriteHeader(no.Status)
		fmt.Fprintf(w, "<html><body><h1>%s</h1></body></html>", http.StatusText(no.Status))
		return
	}
	loopback.WriteJSON(w, no.Status, body)
}

// bare and wrapped answer with an object in its usual envelope, unless a switch says otherwise.
func (m *Server) bare(x *exchange, status int, body object) *refusal {
	if m.switches.Get().Envelope == EnvelopeWrapped {
		body = object{"data": body}
	}
	loopback.WriteJSON(x.W, status, body)
	return nil
}

func (m *Server) wrapped(x *exchange, body object) *refusal {
	if m.switches.Get().Envelope != EnvelopeBare {
		body = object{"data": body}
	}
	loopback.WriteJSON(x.W, http.StatusOK, body)
	return nil
}

// locked serves a call about one sandbox under the lock. Its reply is small
// enough to stay in net/http's buffer until the handler returns.
func (m *Server) locked(handle cloud.SandboxHandler) cloud.Handler {
	return func(x *exchange) *refusal {
		m.Mu.Lock()
		defer m.Unlock()
		sb, no := m.named(x.Sandbox, m.switches.Get().NotFoundAfterDestroy)
		if no != nil {
			return no
		}
		return handle(x, sb)
	}
}

func (m *Server) named(id string, hideDestroyed bool) (*sandbox, *refusal) {
	sb := m.ByID[id]
	switch {
	case m.Closed:
		return nil, cloud.Refuse(http.StatusServiceUnavailable, "", cloud.ErrClosed.Error())
	case sb == nil && uuid.Validate(id) != nil:
		return nil, cloud.Refuse(http.StatusBadRequest, "INVALID_ID", "invalid sandbox id")
	case sb == nil || sb.State == standin.StateDestroyed && hideDestroyed:
		return nil, cloud.Refuse(http.StatusNotFound, "", "sandbox not found")
	}
	return sb, nil
}

// inside serves a call that needs the guest agent, without the lock.
func (m *Server) inside(handle cloud.SandboxHandler) cloud.Handler {
	return func(x *exchange) *refusal {
		sb, no := m.reach(x, 0)
		if no != nil {
			return no
		}
		return handle(x, sb)
	}
}

// reach counts as activity, and wakes a sandbox that sleeps.
func (m *Server) reach(x *exchange, maxWait time.Duration) (*sandbox, *refusal) {
	m.Mu.Lock()
	defer m.Unlock()
	switches := m.switches.Get()
	sb, no := m.named(x.Sandbox, switches.NotFoundAfterDestroy)
	if no != nil {
		return nil, no
	}
	if sb.State.Asleep() && !switches.NoWakeOnExec && !sb.Ephemeral && x.Call != standin.CallTerminal {
		if no := m.wake(sb); no != nil {
			return nil, no
		}
		maxWait = 2 * time.Minute
	}
	if maxWait > 0 {
		m.Await(m.Ctx, sb, maxWait)
	}
	switch {
	case sb.State.Waking():
		return nil, cloud.Refuse(http.StatusConflict, "SANDBOX_STARTING", "sandbox is starting").After(200 * time.Millisecond)
	case sb.State != standin.StateRunning:
		return nil, notRunning(sb)
	case sb.AgentDown:
		return nil, agentUnavailable()
	}
	m.touch(sb)
	return sb, nil
}

func (m *Server) touch(sb *sandbox) {
	sb.Active = time.Now()
	if m.switches.Get().TimeoutFromActivity && sb.TTL > 0 {
		sb.Deadline = sb.Active.Add(sb.TTL)
	}
}

func notRunning(sb *sandbox) *refusal {
	return cloud.Refuse(http.StatusConflict, "SANDBOX_NOT_RUNNING", fmt.Sprintf("sandbox is not running (state: %s)", sb.State))
}

func agentUnavailable() *refusal {
	return cloud.Refuse(http.StatusBadGateway, "AGENT_UNAVAILABLE", "the sandbox's agent did not answer")
}

func (m *Server) Common() standin.Switches { return m.switches.Get().Switches }

func (m *Server) Blank() *sandbox {
	return &sandbox{Sandbox: standin.Sandbox{ID: uuid.NewString(), Template: "miosa-sandbox", VCPUs: 2, MemoryMB: 4096}, Own: &details{}}
}

func (m *Server) Entered(sb *sandbox, from standin.State) {
	if from == standin.StateStarting && m.names[sb.Name] == nil { // a seed has had no create
		m.names[sb.Name] = sb
	}
	if from == standin.StateRunning && sb.State != standin.StatePaused && sb.State != standin.StatePausing || sb.State == standin.StateDestroyed {
		m.forgetTerminals(sb)
	}
}

func (m *Server) forgetTerminals(sb *sandbox) {
	for id, t := range m.terminals {
		if t.sandbox == sb {
			m.forget(id)
		}
	}
}

func (m *Server) Expire(sb *sandbox) {
	switch switches := m.switches.Get(); {
	case sb.Ephemeral:
		m.Destroy(sb, "timeout")
	case switches.IdleStops:
		m.Enter(sb, standin.StateStopped)
	default:
		m.Pass(sb, standin.StatePausing, switches.PauseDelay, standin.StatePaused)
	}
}
