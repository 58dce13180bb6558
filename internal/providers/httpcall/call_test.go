package httpcall_test

import (
	"context"
	"errors"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/sandmeter/sandmeter/internal/providers"
	"github.com/sandmeter/sandmeter/internal/providers/httpcall"
	"github.com/sandmeter/sandmeter/internal/providers/httpcall/scripted"
)

func post(ctx context.Context, client *http.Client, url string, body []byte) error {
	caller := httpcall.New("test", client, func(*providers.Error, http.Header, []byte) {})
	_, _, err := caller.Fetch(ctx, httpcall.Request{
		Call: "create", Method: http.MethodPost, URL: url + "/?user=" + scripted.Secret,
		Header: http.Header{"Idempotency-Key": {"k"}, "X-Api-Key": {scripted.Secret}}, Body: body,
	})
	return err
}

func TestKeyedRequestIsNotReplayedOnAKeptConnection(t *testing.T) {
	t.Parallel()
	server := scripted.Serve(t, scripted.Reply{}, scripted.Drop)
	scripted.Check(t, post(t.Context(), server.Client(), server.URL, []byte("{}")), scripted.Outcome{})
	scripted.Check(t, post(t.Context(), server.Client(), server.URL, []byte("{}")), scripted.Unclear)
}

func TestRedirectIsNotFollowed(t *testing.T) {
	t.Parallel()
	elsewhere := scripted.Serve(t)
	for _, status := range []int{301, 302, 303, 307, 308} {
		server := scripted.Serve(t, scripted.Reply{Status: status, Header: http.Header{"Location": {elsewhere.URL}}})
		scripted.Check(t, post(t.Context(), server.Client(), server.URL, nil), scripted.Outcome{Kind: providers.ErrUnavailable, Permanent: true})
	}
}

func TestRequestThatNeverLeftHasNoEffect(t *testing.T) {
	t.Parallel()
	server := scripted.Serve(t)
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	err := post(ended, server.Client(), server.URL, nil)
	scripted.Check(t, err, scripted.Refusal(providers.ErrUnavailable))
	if !errors.Is(err, context.Canceled) {
		t.Errorf("the cause is lost: %v", err)
	}
	// The server speaks no TLS, so no connection is ever made.
	err = post(t.Context(), server.Client(), strings.Replace(server.URL, "http", "https", 1), nil)
	scripted.Check(t, err, scripted.Refusal(providers.ErrUnavailable))
}

func TestRequestAbandonedAfterSendingIsUnclear(t *testing.T) {
	t.Parallel()
	ctx, cancel := context.WithCancel(t.Context())
	server := scripted.Serve(t, scripted.Reply{Handler: func(_ http.ResponseWriter, r *http.Request) {
		cancel()
		<-r.Context().Done()
	}})
	err := post(ctx, server.Client(), server.URL, nil)
	scripted.Check(t, err, scripted.Unclear)
	if !errors.Is(err, context.Canceled) {
		t.Errorf("the cause is lost: %v", err)
	}
}

func TestReplies(t *testing.T) {
	t.Parallel()
	after := func(value string) scripted.Reply {
		return scripted.Reply{Status: 429, Header: http.Header{"Retry-After": {value}}}
	}
	limited := func(d time.Duration) scripted.Outcome {
		return scripted.Outcome{Kind: providers.ErrRateLimited, RetryAfter: d}
	}
	echo := func(w http.ResponseWriter, _ *http.Request) {
		conn, _, _ := http.NewResponseController(w).Hijack()
		_, _ = conn.Write([]byte(scripted.Secret + "\r\n\r\n"))
		_ = conn.Close()
	}
	for name, test := range map[string]struct {
		reply scripted.Reply
		want  scripted.Outcome
	}{
		"seconds":         {after("2"), limited(2 * time.Second)},
		"fraction":        {after("0.25"), limited(250 * time.Millisecond)},
		"past date":       {after("Mon, 02 Jan 2006 15:04:05 GMT"), limited(0)},
		"far date":        {after("Fri, 01 Jan 2106 00:00:00 GMT"), limited(time.Hour)},
		"negative":        {after("-3"), limited(0)},
		"gateway gave up": {scripted.Reply{Status: 408}, scripted.Unclear},
		"fault":           {scripted.Reply{Status: 503, Body: scripted.Secret}, scripted.Unclear},
		"too large":       {scripted.Reply{Body: strings.Repeat("x", 9<<20)}, scripted.Unclear},
		"cut short":       {scripted.Reply{Header: http.Header{"Content-Length": {"9"}}, Body: "{"}, scripted.Unclear},
		"not HTTP":        {scripted.Reply{Handler: echo}, scripted.Unclear},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			server := scripted.Serve(t, test.reply)
			scripted.Check(t, post(t.Context(), server.Client(), server.URL, nil), test.want)
		})
	}
}

func TestNumbersAreExactOrAbsent(t *testing.T) {
	t.Parallel()
	const absent = -1
	for text, want := range map[string]int64{
		`0`: 0, `7`: 70_000, `"7"`: 70_000, `0.29`: 2900, `1e2`: 1_000_000, `900719925474099.3`: 9007199254740993000,
		`null`: absent, `-1`: absent, `"x"`: absent, `{}`: absent, `true`: absent, `1e18`: absent, `1e999999999`: absent,
	} {
		var n httpcall.Number
		httpcall.Decode([]byte(text), &n)
		got, ok := n.Times(10_000)
		if !ok {
			got = absent
		}
		if got != want {
			t.Errorf("%s gives %d, want %d", text, got, want)
		}
	}
}
