package e2b

import (
	"cmp"
	"net/http"
	"strings"

	"github.com/sandmeter/sandmeter/internal/providers"
	"github.com/sandmeter/sandmeter/internal/providers/httpcall"
)

// codeNoProcess is envd's answer about a process that has ended.
const codeNoProcess = "not_found"

// problem is an error body. Code is text only in a Connect error; elsewhere it repeats the status.
type problem struct {
	Code      string `json:"code"`
	ErrorCode string `json:"error_code"`
	Message   string `json:"message"`
}

func readProblem(body []byte) problem {
	var p problem
	httpcall.Decode(body, &p)
	p.Message = strings.ToLower(p.Message)
	return p
}

func classifyAPI(e *providers.Error, header http.Header, body []byte) {
	p := readProblem(body)
	e.Code, e.NoEffect = httpcall.Code(p.ErrorCode), httpcall.Declined(e) && p.Message != ""
	switch {
	case e.Code == "idempotency_in_progress":
		e.Kind, e.NoEffect = providers.ErrBusy, false
	case e.Code == "idempotency_request_mismatch":
		e.Kind, e.NoEffect, e.Permanent = providers.ErrInvalid, false, true
	case e.Code == "idempotency_outcome_unknown":
		e.Kind, e.NoEffect, e.Permanent = providers.ErrUnavailable, false, true
	case e.Code == "sandbox_create_refused":
		if e.Permanent = true; e.Call == callResume {
			e.Kind = providers.ErrUnrestorable
		}
	case e.Code == "sandbox_placement_timeout":
		// The same key would replay this answer, and another could make a second sandbox.
		e.Permanent = e.Call == callCreate
	case e.Status == http.StatusTooManyRequests && strings.Contains(p.Message, "concurrent"):
		e.Kind, e.Code = providers.ErrAtCap, cmp.Or(e.Code, "concurrency_limit")
	case e.Status == http.StatusForbidden:
		e.Kind = providers.ErrQuota // a blocked team, which is how spent credit is thought to show
	}
	httpcall.DoubtWebPage(e, body)
	if advice := header.Get("Should-Retry"); advice != "" {
		e.Permanent = strings.EqualFold(advice, "false")
	}
}

// classifyGuest reads refusals by envd and by the proxy in front of it. None of
// them proves that the sandbox is gone, and only three that a request was not served.
func classifyGuest(e *providers.Error, _ http.Header, body []byte) {
	p := readProblem(body)
	e.Code = httpcall.Code(p.Code)
	switch {
	case e.Status == http.StatusBadGateway && strings.Contains(p.Message, "sandbox was not found"):
		e.Kind, e.Code, e.NoEffect = providers.ErrNotRunning, "sandbox_unreachable", true
	case e.Status == http.StatusBadGateway && strings.Contains(p.Message, "port is not open"):
		// The proxy says this of any failure to get a reply, as when a pause resets a delivered request.
		e.Kind, e.Code = providers.ErrNotRunning, "port_not_open"
	case e.Status == http.StatusUnauthorized && p.Message != "":
		e.NoEffect = true // envd checks the token before anything else
	case e.Status == http.StatusTooManyRequests && p.Message != "":
		e.NoEffect = true // the proxy's limit on connections, or E2B's on requests
	case e.Status == http.StatusNotFound && e.Code == codeNoProcess:
		e.Kind = providers.ErrInvalid
	case e.Status == http.StatusNotFound && strings.HasSuffix(p.Message, "does not exist"):
		e.Kind = providers.ErrNoFile
	case e.Status == http.StatusNotFound, e.Status == http.StatusGone:
		e.Kind = providers.ErrNotRunning
	case e.Status == http.StatusInsufficientStorage:
		e.Kind, e.Code = providers.ErrInvalid, "disk_full"
	}
}
