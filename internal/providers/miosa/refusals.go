package miosa

import (
	"cmp"
	"encoding/json"
	"errors"
	"net/http"
	"strings"
	"time"

	"github.com/sandmeter/sandmeter/internal/providers"
	"github.com/sandmeter/sandmeter/internal/providers/httpcall"
)

const (
	codeBootFailed  = "SANDBOX_BOOT_FAILED"
	codeNotRunning  = "SANDBOX_NOT_RUNNING"
	codeReconciling = "SANDBOX_PLACEMENT_RECONCILING"
	codeUncertain   = "SANDBOX_PLACEMENT_UNCERTAIN"
)

// kinds holds the codes that say more than their status.
var kinds = map[string]error{
	"INVALID_ID":             providers.ErrNotFound,
	"INSUFFICIENT_CREDITS":   providers.ErrQuota,
	"SANDBOX_LIMIT_REACHED":  providers.ErrAtCap,
	"SNAPSHOT_MISSING":       providers.ErrUnrestorable,
	"AGENT_UNAVAILABLE":      providers.ErrAgentDown,
	"SANDBOX_STARTING":       providers.ErrBusy,
	"SANDBOX_BUSY":           providers.ErrBusy,
	"SANDBOX_NOT_PAUSED":     providers.ErrBusy,
	"SANDBOX_NOT_RESTORABLE": providers.ErrUnrestorable,
	"FORBIDDEN_PATH":         providers.ErrInvalid,
	codeNotRunning:           providers.ErrNotRunning,
	codeReconciling:          providers.ErrBusy,
	codeUncertain:            providers.ErrUnavailable,
}

// problem is the part of an error body that we read. It stands at the top
// level or under "error", which may also be plain text.
type problem struct {
	Code         string          `json:"code"`
	Retryable    json.RawMessage `json:"retryable"`
	RetryAfterMS httpcall.Number `json:"retry_after_ms"`
	RetryAfter   httpcall.Number `json:"retry_after"`
	Error        json.RawMessage `json:"error"`
	Message      string          `json:"message"`
}

func (p problem) delay() time.Duration {
	return cmp.Or(p.RetryAfterMS.Delay(time.Millisecond), p.RetryAfter.Delay(time.Second))
}

// verdict is what an error body says, whichever shape it has.
type verdict struct {
	code      string
	delay     time.Duration
	permanent bool
	// wellFormed means that the body has one of MIOSA's shapes.
	wellFormed bool
}

func readVerdict(body []byte) verdict {
	var outer, inner problem
	var text string
	httpcall.Decode(body, &outer)
	httpcall.Decode(outer.Error, &inner)
	httpcall.Decode(outer.Error, &text)
	code := httpcall.Code(strings.ToUpper(cmp.Or(inner.Code, outer.Code)))
	// Free text counts only if it is, whole, a code that we know.
	if text = strings.ToUpper(cmp.Or(text, outer.Message)); code == "" && kinds[text] != nil {
		code = text
	}
	return verdict{
		code:       code,
		delay:      cmp.Or(inner.delay(), outer.delay()),
		permanent:  cmp.Or(string(inner.Retryable), string(outer.Retryable)) == "false",
		wellFormed: code != "" || text != "" || inner.Code != "" || inner.Message != "",
	}
}

func classify(e *providers.Error, header http.Header, body []byte) {
	v := readVerdict(body)
	e.Code, e.RetryAfter = v.code, cmp.Or(e.RetryAfter, v.delay)
	if kind, known := kinds[v.code]; known {
		e.Kind = kind
	} else if e.Status == http.StatusConflict {
		e.Kind = providers.ErrNotRunning // some wrong state, and waiting may never mend it
	}
	stamped := header.Get("X-Request-Id") != "" // as all of MIOSA's own replies are
	if !stamped {
		httpcall.DoubtWebPage(e, body)
	}
	e.NoEffect = httpcall.Declined(e) && (v.wellFormed || stamped)
	if e.Call == callExec || e.Call == callTerminal {
		e.NoEffect = e.NoEffect && v.wellFormed && startsNothing(e.Status, v.code)
	}
	switch {
	case v.code == codeUncertain, v.code == codeBootFailed:
		e.NoEffect, e.Permanent = false, true
	case v.permanent && errors.Is(e.Kind, providers.ErrUnavailable):
		e.Permanent = true
	}
}

// startsNothing reports whether MIOSA's manual gives this refusal for a command that it did not
// pass on. Some statuses have no other use. The rest could also come from inside the sandbox,
// about a command that has begun, and count only with a code that says otherwise.
func startsNothing(status int, code string) bool {
	switch status {
	case http.StatusBadRequest, http.StatusUnauthorized, http.StatusPaymentRequired, http.StatusForbidden,
		http.StatusRequestEntityTooLarge, http.StatusUnprocessableEntity, http.StatusTooManyRequests:
		return true
	}
	switch code {
	case "NOT_FOUND", "SANDBOX_NOT_FOUND", "SANDBOX_STARTING", "SANDBOX_BUSY", "SANDBOX_NOT_PAUSED",
		"SANDBOX_NOT_RESTORABLE", "SNAPSHOT_MISSING", codeNotRunning:
		return true
	}
	return false
}
