package standin

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"mime"
	"net/http"
	"strings"
)

const envdPort = "49983"

func (e *E2B) envdRoutes() http.Handler {
	mux := http.NewServeMux()
	route := func(pattern string, call Call, handle sandboxHandler) { mux.HandleFunc(pattern, e.proxy(call, handle)) }
	route("POST /process.Process/Start", CallExec, streaming(e.startJob))
	route("POST /process.Process/Connect", CallAttach, streaming(e.connectJob))
	route("POST /process.Process/List", CallProcess, unary(e.listJobs))
	route("POST /process.Process/SendSignal", CallProcess, unary(e.onJob(sendSignal)))
	route("POST /process.Process/SendInput", CallProcess, unary(e.onJob(sendInput)))
	route("POST /process.Process/CloseStdin", CallProcess, unary(e.onJob(closeStdin)))
	route("POST /process.Process/Update", CallProcess, unary(e.onJob(resizeJob)))
	route("POST /filesystem.Filesystem/Stat", CallFiles, unary(e.onFile(statFile)))
	route("POST /filesystem.Filesystem/ListDir", CallFiles, unary(e.onFile(listDir)))
	route("POST /filesystem.Filesystem/MakeDir", CallFiles, unary(e.onFile(makeDir)))
	route("POST /filesystem.Filesystem/Remove", CallFiles, unary(e.onFile(removeFile)))
	route("POST /files", CallUpload, e.upload)
	route("GET /files", CallFiles, e.download)
	route("GET /health", CallReadiness, func(x *exchange, _ *sandbox) *refusal {
		x.w.WriteHeader(http.StatusNoContent)
		return nil
	})
	return mux
}

// proxy routes a request to its sandbox's envd, which checks the token.
func (e *E2B) proxy(call Call, handle sandboxHandler) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		id, port := r.Header.Get("E2b-Sandbox-Id"), r.Header.Get("E2b-Sandbox-Port")
		if id == "" && port == "" {
			host, _, _ := strings.Cut(r.Host, ".")
			port, id, _ = strings.Cut(host, "-")
		}
		if id == "" || port == "" {
			http.Error(w, "missing sandbox id or port", http.StatusBadRequest)
			return
		}
		x := receive(w, r, call, id)
		if call == CallExec && asksForTerminal(x.Body) {
			x.Call = CallTerminal
		}
		e.serve(api{fail: e.fail}, x, func(x *exchange) *refusal {
			e.mu.Lock()
			sb := e.byID[id]
			running := sb != nil && sb.State == StateRunning && !e.switches.get().RoutingFault
			listening := running && !sb.AgentDown && port == envdPort
			e.mu.Unlock()
			switch {
			case !running:
				writeJSON(x.w, http.StatusBadGateway, object{"sandboxId": id, "message": "The sandbox was not found", "code": 502})
			case !listening:
				writeJSON(x.w, http.StatusBadGateway, object{
					"sandboxId": id, "message": "The sandbox is running but port is not open", "port": 49983, "code": 502,
				})
			case call != CallReadiness && !sameSecret(x.r.Header.Get("X-Access-Token"), e.AccessToken(id)):
				return refuse(http.StatusUnauthorized, "", "unauthorized access, please provide a valid access token")
			default:
				return handle(x, sb)
			}
			return nil
		})
	}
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
	name, _, _ := x.r.BasicAuth()
	return cmp.Or(name, "user")
}

func checkAccount(x *exchange) *rpcError {
	if !knownAccount(account(x)) {
		return rpcErrorf("unauthenticated", "invalid username: '%s'", account(x))
	}
	return nil
}

func mediaType(x *exchange) string {
	kind, _, _ := mime.ParseMediaType(x.r.Header.Get("Content-Type"))
	return kind
}

// accepts checks the codec. Only JSON is spoken, though envd speaks protobuf too.
func accepts(x *exchange, kind string) bool {
	if mediaType(x) != kind {
		x.w.Header().Set("Accept-Post", kind)
		x.w.WriteHeader(http.StatusUnsupportedMediaType)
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

func unary(handle unaryHandler) sandboxHandler {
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
			writeJSON(x.w, rpcStatus[failure.Code], failure)
		} else {
			writeJSON(x.w, http.StatusOK, reply)
		}
		return nil
	}
}

// streaming answers 200 whatever happens; a failure goes in the last frame.
func streaming(handle func(*exchange, *sandbox) *rpcError) sandboxHandler {
	return func(x *exchange, sb *sandbox) *refusal {
		if !accepts(x, "application/connect+json") {
			return nil
		}
		x.w.Header().Set("Content-Type", "application/connect+json")
		failure, end := checkAccount(x), object{}
		if failure == nil {
			failure = handle(x, sb)
		}
		if failure != nil {
			end["error"] = failure
		}
		x.send(frame(endFlag, end))
		return nil
	}
}

// A frame is one byte of flags, four of length, and JSON.
const (
	frameHeader = 5
	endFlag     = 2
)

func frame(flags byte, message object) []byte {
	data := encode(message)
	return append(binary.BigEndian.AppendUint32([]byte{flags}, uint32(len(data))), data...)
}

func unframe(body []byte, into any) *rpcError {
	if len(body) < frameHeader || body[0] != 0 || int(binary.BigEndian.Uint32(body[1:])) != len(body)-frameHeader {
		return rpcErrorf("invalid_argument", "protocol error: expected one uncompressed message")
	}
	return unmarshal(body[frameHeader:], into)
}
