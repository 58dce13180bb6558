package miosa

import (
	"fmt"
	"net/http"

	"github.com/sandmeter/sandmeter/internal/stack/standin"
)

// Replies lists what MIOSA's sources give for an exec, and what a gateway could.
func Replies() []standin.Reply {
	coded := func(status int, code string, unforwarded bool) standin.Reply {
		return standin.Reply{Name: fmt.Sprintf("%d %s", status, code), Fault: standin.Fault{Status: status, Code: code}, Unforwarded: unforwarded}
	}
	event := func(name, data string) standin.Reply {
		return standin.Reply{Name: "event " + name + " " + data, Fault: standin.Fault{
			Status: http.StatusOK, Body: "event: " + name + "\ndata: " + data + "\n\n", Header: http.Header{"Content-Type": {"text/event-stream"}},
		}}
	}
	return append(standin.GatewayReplies(),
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
