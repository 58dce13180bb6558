package standin

import (
	"net/http"
	"time"
)

// Call is a kind of request.
type Call string

// The calls.
const (
	CallCreate Call = "create"
	CallGet    Call = "get"
	// CallFind is MIOSA's lookup by name. E2B has only CallList.
	CallFind Call = "find"
	CallList Call = "list"
	// CallReadiness is MIOSA's readiness and envd's health.
	CallReadiness Call = "readiness"
	// CallResume includes E2B's connect.
	CallResume Call = "resume"
	// CallPause includes MIOSA's stop.
	CallPause   Call = "pause"
	CallRenew   Call = "renew"
	CallRestart Call = "restart"
	CallUpdate  Call = "update"
	CallDestroy Call = "destroy"
	CallUsage   Call = "usage"
	CallPricing Call = "pricing"
	CallEvents  Call = "events"
	CallMetrics Call = "metrics"
	CallExec    Call = "exec"
	CallUpload  Call = "upload"
	// CallFiles is any other file call.
	CallFiles Call = "files"
	// CallPort asks for a port's address, and CallVisit is a request to that address.
	CallPort  Call = "port"
	CallVisit Call = "visit"
	// CallTerminal opens a terminal.
	CallTerminal Call = "terminal"
	// CallAttach is MIOSA's terminal socket and envd's Connect.
	CallAttach Call = "attach"
	// CallProcess lists, signals, feeds, resizes or removes a process or terminal.
	CallProcess Call = "process"
)

// Request is a request that bore the right key.
type Request struct {
	Time time.Time
	Call Call
	// Sandbox is "" if the request names none by ID.
	Sandbox string
	// Body is given to a fault hook, and not kept in the log.
	Body []byte
}

// Fault is what goes wrong with one request. The zero value is nothing.
type Fault struct {
	// Delay comes first. If the caller leaves meanwhile, nothing is done.
	Delay time.Duration
	// Hang does nothing until the caller leaves.
	Hang bool
	// Drop closes the connection, having done nothing.
	Drop bool

	// Status is the failure to answer with. Nothing is done, unless LoseReply,
	// Late or LateUntil is set too.
	Status int
	// Code is the provider's error code; the default suits Status.
	Code       string
	RetryAfter time.Duration
	// Body, if set, is sent with Status and Header as it is, in place of the provider's form of error.
	Body   string
	Header http.Header

	// LoseReply does the work, then closes the connection or answers Status.
	LoseReply bool
	// Late and LateUntil put the work off, and do it even if the caller has left.
	// With Status, the caller is answered at once.
	Late      time.Duration
	LateUntil <-chan struct{}

	// CutStream breaks a stream, and SilenceStream leaves it open with nothing
	// more to come, once it has carried AfterBytes of output, or else in place
	// of its end. The command runs on.
	CutStream, SilenceStream bool
	AfterBytes               int
}
