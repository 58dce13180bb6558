package e2b_test

import (
	"context"
	"encoding/binary"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/sandmeter/sandmeter/internal/providers"
	"github.com/sandmeter/sandmeter/internal/providers/e2b"
	"github.com/sandmeter/sandmeter/internal/providers/httpcall/scripted"
)

func frame(flags byte, payload string) string {
	return string(binary.BigEndian.AppendUint32([]byte{flags}, uint32(len(payload)))) + payload
}

func stream(frames ...string) reply {
	return reply{To: "POST /process.Process/Start", Header: http.Header{"Content-Type": {"application/connect+json"}}, Body: strings.Join(frames, "")}
}

var (
	started = frame(0, `{"event":{"start":{"pid":20}}}`)
	success = stream(started, frame(0, `{"event":{"end":{"exited":true}}}`), frame(2, "{}"))
)

func TestExecIsRefusedOnlyWhenCertain(t *testing.T) {
	t.Parallel()
	invalid := frame(2, `{"error":{"code":"invalid_argument","message":"s3cr3t"}}`)
	for name, test := range map[string]struct {
		replies []reply
		want    outcome
	}{
		"sandbox gone":        {[]reply{failure(404, "", "")}, refusal(providers.ErrNotFound)},
		"no token to be had":  {[]reply{scripted.Drop}, refusal(providers.ErrUnavailable)},
		"proxy finds none":    {[]reply{running, failure(502, "", "The sandbox was not found")}, refusal(providers.ErrNotRunning)},
		"perhaps delivered":   {[]reply{running, failure(502, "", "The sandbox is running but port is not open")}, outcome{Kind: providers.ErrNotRunning}},
		"any other 502":       {[]reply{running, failure(502, "", "upstream not found")}, scripted.Unclear},
		"404 from the guest":  {[]reply{running, failure(404, "", "")}, outcome{Kind: providers.ErrNotRunning}},
		"gateway's 429":       {[]reply{running, {Status: 429, Body: "<html>"}}, outcome{Kind: providers.ErrRateLimited}},
		"too many":            {[]reply{running, failure(429, "", "")}, refusal(providers.ErrRateLimited)},
		"lost reply":          {[]reply{running, scripted.Drop}, scripted.Unclear},
		"refused start":       {[]reply{running, stream(invalid)}, refusal(providers.ErrInvalid)},
		"same after a start":  {[]reply{running, stream(started, invalid)}, scripted.Unclear},
		"other early error":   {[]reply{running, stream(frame(2, `{"error":{"code":"internal"}}`))}, scripted.Unclear},
		"start cut short":     {[]reply{running, stream(started[:12])}, scripted.Unclear},
		"start unreadable":    {[]reply{running, stream(frame(0, "s3cr3t"))}, scripted.Unclear},
		"start too large":     {[]reply{running, stream(frame(0, strings.Repeat(" ", 2<<20)))}, scripted.Unclear},
		"empty stream":        {[]reply{running, stream()}, scripted.Unclear},
		"no end event":        {[]reply{running, stream(started, frame(2, "{}"))}, scripted.Unclear},
		"end with no outcome": {[]reply{running, stream(started, frame(0, `{"event":{"end":{}}}`))}, scripted.Unclear},
		"cut after the end":   {[]reply{running, stream(started, frame(0, `{"event":{"end":{"exited":true,"new":1}}}`))}, outcome{}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			client, _ := setup(t, test.replies...)
			_, err := client.Exec(t.Context(), "ia", providers.Command{Script: scripted.Secret})
			scripted.Check(t, err, test.want)
		})
	}
}

func TestExecIsOneRequestToTheConfiguredHost(t *testing.T) {
	t.Parallel()
	elsewhere := scripted.Serve(t)
	api := scripted.Serve(t, reply{Status: 201, Body: `{"sandboxID":"ia","envdAccessToken":"token","domain":"` + elsewhere.Listener.Addr().String() + `"}`})
	guest := scripted.Serve(t, success, success)
	client := newClient(t, e2b.Config{APIKey: key, APIURL: api.URL, SandboxURL: guest.URL}, guest.Client())
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	_, err := client.Create(ctx, providers.Spec{Mark: mark})
	scripted.Check(t, err, outcome{})

	for i, account := range []string{"user", "root"} {
		_, err := client.Exec(ctx, "ia", providers.Command{Root: account == "root", Timeout: time.Minute})
		scripted.Check(t, err, outcome{})
		request := guest.Requests()[i]
		if name, _, _ := request.BasicAuth(); name != account {
			t.Errorf("ran as %q, want %q", name, account)
		}
		for name, want := range map[string]string{
			"E2b-Sandbox-Id": "ia", "E2b-Sandbox-Port": "49983", "X-Access-Token": "token", "Keepalive-Ping-Interval": "30",
			"X-Api-Key": "", "Connect-Timeout-Ms": "", "Connect-Accept-Encoding": "",
		} {
			if got := request.Header.Get(name); got != want {
				t.Errorf("%s is %q, want %q", name, got, want)
			}
		}
	}
}

func TestRefusedTokenIsReadAgain(t *testing.T) {
	t.Parallel()
	client, _ := setup(t, running, failure(401, "", ""), running, success)
	for _, want := range []outcome{refusal(providers.ErrAuth), {}} {
		_, err := client.Exec(t.Context(), "ia", providers.Command{})
		scripted.Check(t, err, want)
	}
}
