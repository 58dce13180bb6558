package e2b

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"mime"
	"net/http"
	"strconv"
	"strings"

	"github.com/sandmeter/sandmeter/internal/stack/standin"
	"github.com/sandmeter/sandmeter/internal/stack/standin/cloud"
	"github.com/sandmeter/sandmeter/internal/stack/standin/loopback"
)

const envdPort = "49983"

func (e *Server) envdRoutes() http.Handler {
	mux := http.NewServeMux()
	route := func(pattern string, call standin.Call, handle cloud.SandboxHandler) {
		mux.HandleFunc(pattern, e.proxy(call, e.envd(handle)))
	}
	route("POST /process.Process/Start", standin.CallExec, streaming(e.startJob))
	route("POST /process.Process/Connect", standin.CallAttach, streaming(e.connectJob))
	route("POST /process.Process/List", standin.CallProcess, unary(e.listJobs))
	route("POST /process.Process/SendSignal", standin.CallProcess, unary(e.onJob(sendSignal)))
	route("POST /process.Process/SendInput", standin.CallProcess, unary(e.onJob(sendInput)))
	route("POST /process.Process/CloseStdin", standin.CallProcess, unary(e.onJob(closeStdin)))
	route("POST /process.Process/Update", standin.CallProcess, unary(e.onJob(resizeJob)))
	route("POST /filesystem.Filesystem/Stat", standin.CallFiles, unary(e.onFile(statFile)))
	route("POST /filesystem.Filesystem/ListDir", standin.CallFiles, unary(e.onFile(listDir)))
	route("POST /filesystem.Filesystem/MakeDir", standin.CallFiles, unary(e.onFile(makeDir)))
	route("POST /filesystem.Filesystem/Remove", standin.CallFiles, unary(e.onFile(removeFile)))
	route("POST /files", standin.CallUpload, e.upload)
	route("GET /files", standin.CallFiles, e.download)
	route("GET /health", standin.CallReadiness, func(x *exchange, _ *sandbox) *refusal {
		x.W.WriteHeader(http.StatusNoContent)
		return nil
	})
	return mux
}

// destination reads the sandbox and the port from a request's headers, or else from its host.
func destination(r *http.Request) (id, port string) {
	id, port = r.Header.Get("E2b-Sandbox-Id"), r.Header.Get("E2b-Sandbox-Port")
	if id == "" && port == "" {
		host, _, _ := strings.Cut(r.Host, ".")
		port, id, _ = strings.Cut(host, "-")
	}
	return id, port
}

// proxyRoutes sends a request to envd, or to a user's own server.
func (e *Server) proxyRoutes() http.Handler {
	envd, visit := e.envdRoutes(), e.proxy(standin.CallVisit, e.visit)
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if _, port := destination(r); port == envdPort {
			envd.ServeHTTP(w, r)
		} else {
			visit(w, r)
		}
	})
}

// proxy serves a request if its sandbox is running.
func (e *Server) proxy(call standin.Call, handle cloud.SandboxHandler) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		id, port := destination(r)
		if id == "" || port == "" {
			http.Error(w, "missing sandbox id or port", http.StatusBadRequest)
			return
		}
		x := cloud.Receive(w, r, call, id)
		if call == standin.CallExec && asksForTerminal(x.Body) {
			x.Call = standin.CallTerminal
		}
		e.Serve(cloud.API{Fail: e.fail}, x, func(x *exchange) *refusal {
			e.Mu.Lock()
			sb := e.ByID[id]
			running := sb != nil && sb.State == standin.StateRunning && !e.switches.Get().RoutingFault
			e.Mu.Unlock()
			if running {
				return handle(x, sb)
			}
			loopback.WriteJSON(x.W, http.StatusBadGateway, object{"sandboxId": id, "message": "The sandbox was not found", "code": 502})
			return nil
		})
	}
}

func portNotOpen(x *exchange) *refusal {
	id, port := destination(x.R)
	number, _ := strconv.Atoi(port)
	loopback.WriteJSON(x.W, http.StatusBadGateway, object{
		"sandboxId": id, "message": "The sandbox is running but port is not open", "port": number, "code": 502,
	})
	return nil
}

// envd checks the token, if it is alive to do so.
func (e *Server) envd(handle cloud.SandboxHandler) cloud.SandboxHandler {
	return func(x *exchange, sb *sandbox) *refusal {
		e.Mu.Lock()
		down := sb.AgentDown
		e.Mu.Unlock()
		switch {
		case down:
			return portNotOpen(x)
		case x.Call != standin.CallReadiness && !loopback.SameSecret(x.R.Header.Get("X-Access-Token"), e.AccessToken(sb.ID)):
			return cloud.Refuse(http.StatusUnauthorized, "", "unauthorized access, please provide a valid access token")
		}
		return handle(x, sb)
	}
}

func (e *Server) trafficToken(id string) string { return e.AccessToken("traffic " + id) }

// visit serves any port but envd's.
func (e *Server) visit(x *exchange, sb *sandbox) *refusal {
	const tokenHeader = "E2b-Traffic-Access-Token"
	if own(sb).PrivatePorts && !loopback.SameSecret(x.R.Header.Get(tokenHeader), e.trafficToken(sb.ID)) {
		return cloud.Refuse(http.StatusForbidden, "", "Sandbox is secured with traffic access token")
	}
	_, text := destination(x.R)
	port, err := strconv.ParseUint(text, 10, 16)
	if err != nil || !cloud.Forward(x, sb, uint16(port), tokenHeader) {
		return portNotOpen(x)
	}
	return nil
}

func asksForTerminal(body []byte) bool {
	var req startRequest
	return bytes.Contains(body, []byte(`"pty"`)) && unframe(body, &req) == nil && req.PTY != nil
}

// rpcError is a failure in the Connect protocol.
type rpcError struct {
	Code    string `json:"code"`
	Message string `json:"message"`
}

func rpcErrorf(code, format string, args ...any) *rpcError {
	return &rpcError{code, fmt.Sprintf(format, args...)}
}

var rpcStatus = map[string]int{
	"invalid_argument": 400, "unauthenticated": 401, "not_found": 404, "already_exists": 409, "internal": 500, "unimplemented": 501,
}

func knownAccount(name string) bool { return name == "user" || name == "root" }

// account is the Linux user that an RPC asks for.
func account(x *exchange) string {
	name, _, _ := x.R.BasicAuth()
	return cmp.Or(name, "user")
}

func checkAccount(x *exchange) *rpcError {
	if !knownAccount(account(x)) {
		return rpcErrorf("unauthenticated", "invalid username: '%s'", account(x))
	}
	return nil
}

func mediaType(x *exchange) string {
	kind, _, _ := mime.ParseMediaType(x.R.Header.Get("Content-Type"))
	return kind
}

// accepts checks the codec. Only JSON is spoken, though envd speaks protobuf too.
func accepts(x *exchange, kind string) bool {
	if mediaType(x) != kind {
		x.W.Header().Set("Accept-Post", kind)
		x.W.WriteHeader(http.StatusUnsupportedMediaType)
		return false
	}
	return true
}

func unmarshal(data []byte, into any) *rpcError {
	if err := json.Unmarshal(data, into); err != nil {
		return rpcErrorf("invalid_argument", "unmarshal message: %v", err)
	}
	return nil
}

type unaryHandler func(*exchange, *sandbox) (object, *rpcError)

func unary(handle unaryHandler) cloud.SandboxHandler {
	return func(x *exchange, sb *sandbox) *refusal {
		if !accepts(x, "application/json") {
			return nil
		}
		var reply object
		failure := checkAccount(x)
		if failure == nil {
			reply, failure = handle(x, sb)
		}
		if failure != nil {
			loopback.WriteJSON(x.W, rpcStatus[failure.Code], failure)
		} else {
			loopback.WriteJSON(x.W, http.StatusOK, reply)
		}
		return nil
	}
}

// streaming answers 200 whatever happens; a failure goes in the last frame.
func streaming(handle func(*exchange, *sandbox) *rpcError) cloud.SandboxHandler {
	return func(x *exchange, sb *sandbox) *refusal {
		if !accepts(x, "application/connect+json") {
			return nil
		}
		x.W.Header().Set("Content-Type", "application/connect+json")
		failure, end := checkAccount(x), object{}
		if failure == nil {
			failure = handle(x, sb)
		}
		if failure != nil {
			end["error"] = failure
		}
		x.Send(frame(endFlag, end))
		return nil
	}
}

// A frame is one byte of flags, four of length, and JSON.
const (
	frameHeader = 5
	endFlag     = 2
)

func frame(flags byte, message object) []byte {
	data := loopback.Encode(message)
	return append(binary.BigEndian.AppendUint32([]byte{flags}, uint32(len(data))), data...)
}

func unframe(body []byte, into any) *rpcError {
	if len(body) < frameHeader || body[0] != 0 || int(binary.BigEndian.Uint32(body[1:])) != len(body)-frameHeader {
		return rpcErrorf("invalid_argument", "protocol error: expected one uncompressed message")
	}
	return unmarshal(body[frameHeader:], into)
}
