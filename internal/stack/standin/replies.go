package standin

import (
	"fmt"
	"net/http"
)

// Reply is a failure that a provider, or a proxy on the way to it, can give to the start of a command.
// Use its Fault as it is for a request that was not delivered, and with LoseReply for one that was.
type Reply struct {
	Name  string
	Fault Fault
	// Unforwarded means that the provider's source or manual gives this reply
	// only to a request that did not reach the sandbox's shell.
	Unforwarded bool
}

func jsonFault(status int, body string) Fault {
	return Fault{Status: status, Body: body, Header: http.Header{"Content-Type": {"application/json"}}}
}

// gatewayReplies are those of a load balancer, which may come before or after it passed the request on.
func gatewayReplies() []Reply {
	var replies []Reply
	for _, status := range []int{302, 400, 401, 403, 404, 408, 409, 410, 413, 429, 499, 500, 502, 503, 504} {
		replies = append(replies, Reply{
			Name:  fmt.Sprintf("gateway's %d", status),
			Fault: Fault{Status: status, Body: "<html><body>Try again</body></html>", Header: http.Header{"Content-Type": {"text/html"}, "X-Request-Id": nil}},
		})
	}
	return replies
}

// MIOSAReplies lists what MIOSA's sources give for an exec, and what a gateway could.
func MIOSAReplies() []Reply {
	coded := func(status int, code string, unforwarded bool) Reply {
		return Reply{Name: fmt.Sprintf("%d %s", status, code), Fault: Fault{Status: status, Code: code}, Unforwarded: unforwarded}
	}
	event := func(name, data string) Reply {
		return Reply{Name: "event " + name + " " + data, Fault: Fault{
			Status: http.StatusOK, Body: "event: " + name + "\ndata: " + data + "\n\n", Header: http.Header{"Content-Type": {"text/event-stream"}},
		}}
	}
	return append(gatewayReplies(),
		coded(400, "MISSING_PARAM", true), coded(400, "INVALID_ID", true), coded(400, "INVALID_TIMEOUT", true),
		coded(401, "invalid_token", true), coded(402, "INSUFFICIENT_CREDITS", true),
		coded(403, "FORBIDDEN", true), coded(403, "insufficient_scope", true), coded(404, "NOT_FOUND", true),
		coded(409, "SANDBOX_STARTING", true), coded(409, "SANDBOX_NOT_RUNNING", true), coded(409, "SANDBOX_BUSY", true),
		coded(409, "SANDBOX_NOT_PAUSED", true), coded(409, "SANDBOX_NOT_RESTORABLE", true),
		coded(409, "SNAPSHOT_MISSING", true), coded(422, "SNAPSHOT_MISSING", true), coded(422, "VALIDATION_ERROR", true),
		coded(429, "RATE_LIMIT_EXCEEDED", true), coded(429, "SANDBOX_LIMIT_REACHED", true),
		coded(409, "NOT_IN_THE_MANUAL", false), coded(409, "SANDBOX_PLACEMENT_UNCERTAIN", false),
		coded(500, "INTERNAL_ERROR", false), coded(502, "AGENT_UNAVAILABLE", false), coded(502, "SANDBOX_BOOT_FAILED", false),
		coded(503, "SANDBOX_PLACEMENT_RECONCILING", false), coded(504, "EXEC_TIMEOUT", false),
		event("error", `{"error":{"code":"AGENT_UNAVAILABLE","retryable":true}}`),
		event("exit", `{"exit_code":-2}`), event("exit", `{"exit_code":-1,"timed_out":true}`),
	)
}

// E2BReplies lists what E2B's proxy and envd give for a start, and what a gateway could.
func E2BReplies() []Reply {
	ended := func(code string, unforwarded bool) Reply {
		return Reply{Name: "stream ends with " + code, Unforwarded: unforwarded, Fault: Fault{
			Status: http.StatusOK, Header: http.Header{"Content-Type": {"application/connect+json"}},
			Body: string(frame(endFlag, object{"error": rpcErrorf(code, "no")})),
		}}
	}
	return append(gatewayReplies(),
		Reply{Name: "sandbox was not found", Unforwarded: true, Fault: jsonFault(502, `{"message":"The sandbox was not found","code":502}`)},
		Reply{Name: "wrong access token", Unforwarded: true, Fault: jsonFault(401, `{"code":401,"message":"unauthorized access"}`)},
		Reply{Name: "too many connections", Unforwarded: true, Fault: jsonFault(429, `{"code":429,"message":"Too many connections","connectionLimit":9}`)},
		Reply{Name: "port is not open", Fault: jsonFault(502, `{"message":"The sandbox is running but port is not open","port":49983,"code":502}`)},
		Reply{Name: "failed to route", Fault: Fault{Status: 502, Body: "Failed to route request to sandbox\n"}},
		Reply{Name: "disk full", Fault: jsonFault(507, `{"code":507,"message":"not enough disk space"}`)},
		ended("invalid_argument", true), ended("unauthenticated", true),
		ended("internal", false), ended("unavailable", false), ended("not_found", false), ended("deadline_exceeded", false),
	)
}
