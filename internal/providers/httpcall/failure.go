package httpcall

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"net/url"
	"regexp"
	"time"

	"github.com/sandmeter/sandmeter/internal/providers"
)

// maxDelay bounds a delay that a provider asks for.
const maxDelay = time.Hour

var errConnection = errors.New("the connection broke, or did not speak the protocol")

// Fail is a failure whose effect is not known.
func (c *Caller) Fail(call string, kind error, code string) *providers.Error {
	return &providers.Error{Provider: c.provider, Call: call, Kind: kind, Code: code}
}

// Unsent is a failure that certainly had no effect.
func (c *Caller) Unsent(call string, kind error, code string) *providers.Error {
	e := c.Fail(call, kind, code)
	e.NoEffect = true
	return e
}

func (c *Caller) unencodable(call string) *providers.Error {
	return c.Unsent(call, providers.ErrInvalid, "unencodable_request")
}

// Garbled is a successful reply that cannot be understood.
func (c *Caller) Garbled(call string) *providers.Error {
	return c.Fail(call, providers.ErrUnavailable, "unreadable_reply")
}

// BrokeOff is a failure of a connection that may have carried the request.
// Only causes with fixed wording are kept: parsers quote what they choke on.
func (c *Caller) BrokeOff(ctx context.Context, call string, cause error) *providers.Error {
	e := c.Fail(call, providers.ErrUnavailable, "")
	network, isNetwork := errors.AsType[*net.OpError](cause)
	switch {
	case ctx.Err() != nil:
		e.Cause = ctx.Err()
	case isNetwork:
		e.Cause = network
	case errors.Is(cause, io.EOF), errors.Is(cause, io.ErrUnexpectedEOF):
		e.Cause = io.ErrUnexpectedEOF
	default:
		e.Cause = errConnection
	}
	return e
}

func (c *Caller) neverConnected(call string, cause error) *providers.Error {
	if own, ok := errors.AsType[*providers.Error](cause); ok {
		e := *own // the transport's own verdict, such as a pacer's
		e.Provider, e.Call = c.provider, call
		return &e
	}
	if withURL, ok := errors.AsType[*url.Error](cause); ok {
		cause = withURL.Err // the URL may hold a user's ID or path
	}
	e := c.Unsent(call, providers.ErrUnavailable, "")
	e.Cause = cause
	return e
}

func (c *Caller) fromStatus(call string, resp *http.Response) *providers.Error {
	e := c.Fail(call, providers.ErrUnavailable, "")
	e.Status, e.RetryAfter = resp.StatusCode, retryAfter(resp.Header)
	if !Declined(e) {
		e.Permanent = e.Status/100 == 3
		return e
	}
	switch e.Status {
	case http.StatusUnauthorized, http.StatusForbidden:
		e.Kind = providers.ErrAuth
	case http.StatusPaymentRequired:
		e.Kind = providers.ErrQuota
	case http.StatusNotFound, http.StatusGone:
		e.Kind = providers.ErrNotFound
	case http.StatusConflict:
		e.Kind = providers.ErrBusy
	case http.StatusTooManyRequests:
		e.Kind = providers.ErrRateLimited
	default:
		e.Kind = providers.ErrInvalid
	}
	return e
}

// Declined reports whether e's status is a refusal, and no failure or timeout. That shows
// that nothing was done only if it is the provider's own, which its [Classifier] must tell.
func Declined(e *providers.Error) bool {
	const clientClosedRequest = 499
	return e.Status/100 == 4 && e.Status != http.StatusRequestTimeout && e.Status != clientClosedRequest
}

// DoubtWebPage withdraws "not found" if a web page said it. That is a gateway
// with no route, and believing it would end the metering of a live sandbox.
func DoubtWebPage(e *providers.Error, body []byte) {
	if errors.Is(e.Kind, providers.ErrNotFound) && bytes.HasPrefix(bytes.TrimSpace(body), []byte("<")) {
		e.Kind = providers.ErrUnavailable
	}
}

// retryAfter reads seconds, whole or not, or a date, which is by the provider's clock.
func retryAfter(header http.Header) time.Duration {
	text := header.Get("Retry-After")
	at, err := http.ParseTime(text)
	if err != nil {
		return parseNumber(text).Delay(time.Second)
	}
	now, err := http.ParseTime(header.Get("Date"))
	if err != nil {
		now = time.Now()
	}
	return min(max(at.Sub(now), 0), maxDelay)
}

var codeShape = regexp.MustCompile(`^(?:[A-Z_]{1,48}|[a-z_]{1,48})$`)

// Code gives text if it has the shape of an error code, and else "". Anything
// freer could echo a key, an env value or a command.
func Code(text string) string {
	if codeShape.MatchString(text) {
		return text
	}
	return ""
}

// Amend gives err, a failed step, as the failure of the whole call.
func Amend(err error, call string, noEffect bool) error {
	step, ok := errors.AsType[*providers.Error](err)
	if !ok {
		return err
	}
	e := *step
	e.Call, e.NoEffect = call, noEffect
	return &e
}

// Status gives the HTTP status of a failure, or 0.
func Status(err error) int {
	if e, ok := errors.AsType[*providers.Error](err); ok {
		return e.Status
	}
	return 0
}
