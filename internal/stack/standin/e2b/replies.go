package e2b

import (
	"net/http"

	"github.com/sandmeter/sandmeter/internal/stack/standin"
)

func jsonFault(status int, body string) standin.Fault {
	return standin.Fault{Status: status, Body: body, Header: http.Header{"Content-Type": {"application/json"}}}
}

// Replies lists what E2B's proxy and envd give for a start, and what a gateway could.
func Replies() []standin.Reply {
	ended := func(code string, unforwarded bool) standin.Reply {
		return standin.Reply{Name: "stream ends with " + code, Unforwarded: unforwarded, Fault: standin.Fault{
			Status: http.StatusOK, Header: http.Header{"Content-Type": {"application/connect+json"}},
			Body: string(frame(endFlag, object{"error": rpcErrorf(code, "no")})),
		}}
	}
	return append(standin.GatewayReplies(),
		standin.Reply{Name: "sandbox was not found", Unforwarded: true, Fault: jsonFault(502, `{"message":"The sandbox was not found","code":502}`)},
		standin.Reply{Name: "wrong access token", Unforwarded: true, Fault: jsonFault(401, `{"code":401,"message":"unauthorized access"}`)},
		standin.Reply{Name: "too many connections", Unforwarded: true, Fault: jsonFault(429, `{"code":429,"message":"Too many connections","connectionLimit":9}`)},
		standin.Reply{Name: "port is not open", Fault: jsonFault(502, `{"message":"The sandbox is running but port is not open","port":49983,"code":502}`)},
		standin.Reply{Name: "failed to route", Fault: standin.Fault{Status: 502, Body: "Failed to route request to sandbox\n"}},
		standin.Reply{Name: "disk full", Fault: jsonFault(507, `{"code":507,"message":"not enough disk space"}`)},
		ended("invalid_argument", true), ended("unauthenticated", true),
		ended("internal", false), ended("unavailable", false), ended("not_found", false), ended("deadline_exceeded", false),
	)
}
