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

// GatewayReplies are those of a load balancer, which may come before or after it passed the request on.
func GatewayReplies() []Reply {
	var replies []Reply
	for _, status := range []int{302, 400, 401, 403, 404, 408, 409, 410, 413, 429, 499, 500, 502, 503, 504} {
		replies = append(replies, Reply{
			Name:  fmt.Sprintf("gateway's %d", status),
			Fault: Fault{Status: status, Body: "<html><body>Try again</body></html>", Header: http.Header{"Content-Type": {"text/html"}, "X-Request-Id": nil}},
		})
	}
	return replies
}

// ToEveryStart is a fault hook that gives this reply to each exec.
func (r Reply) ToEveryStart(request Request) Fault {
	if request.Call == CallExec {
		return r.Fault
	}
	return Fault{}
}
