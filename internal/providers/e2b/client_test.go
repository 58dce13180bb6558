package e2b_test

import (
	"encoding/json"
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/sandmeter/sandmeter/internal/providers"
	"github.com/sandmeter/sandmeter/internal/providers/e2b"
	"github.com/sandmeter/sandmeter/internal/providers/httpcall/scripted"
)

type (
	reply   = scripted.Reply
	outcome = scripted.Outcome
)

const key = "e2b_" + scripted.Secret

var (
	mark    = providers.Mark{Deployment: "prod eu", UserID: "auth0|42_é&=%41+", Token: "5f0c2f6e-8a53-4d0b-9a44-0d5f1c7be001"}
	refusal = scripted.Refusal
	ten     = time.Date(2026, 12, 25, 10, 0, 0, 0, time.UTC)
	running = reply{To: "GET /sandboxes/ia", Body: `{"sandboxID":"ia","state":"running","envdAccessToken":"token"}`}
	created = reply{To: "POST /v2/sandboxes", Status: 201, Body: `{"sandboxID":"ia","envdAccessToken":"token"}`}
)

// setup serves the control plane and envd from one script.
func setup(t *testing.T, replies ...reply) (*e2b.Client, *scripted.Server) {
	t.Helper()
	server := scripted.Serve(t, replies...)
	return newClient(t, e2b.Config{APIKey: key, APIURL: server.URL, SandboxURL: server.URL}, server.Client()), server
}

func newClient(t testing.TB, cfg e2b.Config, httpClient *http.Client) *e2b.Client {
	t.Helper()
	client, err := e2b.New(cfg, httpClient)
	if err != nil {
		t.Fatal(err)
	}
	return client
}

func failure(status int, code, message string) reply {
	return reply{Status: status, Body: fmt.Sprintf(`{"code":%d,"error_code":%q,"message":"%s s3cr3t"}`, status, code, message)}
}

func advising(retry string, r reply) reply {
	r.Header = http.Header{"Should-Retry": {retry}}
	return r
}

func TestNewNamesEveryBadSetting(t *testing.T) {
	t.Parallel()
	_, err := e2b.New(e2b.Config{APIURL: "127.0.0.1:1", SandboxURL: "ftp://127.0.0.1"}, nil)
	for _, name := range []string{"E2B_API_KEY", "E2B_API_URL", "E2B_SANDBOX_URL"} {
		if err == nil || !strings.Contains(err.Error(), name) {
			t.Errorf("want %s named, got %v", name, err)
		}
	}
}

func TestCreateFailures(t *testing.T) {
	t.Parallel()
	forGood := outcome{Kind: providers.ErrUnavailable, Permanent: true}
	for name, test := range map[string]struct {
		reply  reply
		want   outcome
		newKey bool
	}{
		"bad key":          {failure(401, "", ""), refusal(providers.ErrAuth), false},
		"blocked team":     {failure(403, "", "team is blocked"), refusal(providers.ErrQuota), false},
		"unknown template": {failure(404, "", ""), refusal(providers.ErrInvalid), false},
		"rate limit":       {failure(429, "", "Rate limit exceeded"), refusal(providers.ErrRateLimited), false},
		"sandbox cap":      {failure(429, "", "you have reached the maximum number of concurrent E2B sandboxes"), refusal(providers.ErrAtCap), true},
		"in progress":      {failure(409, "idempotency_in_progress", ""), outcome{Kind: providers.ErrBusy}, false},
		"mismatch":         {failure(409, "idempotency_request_mismatch", ""), outcome{Kind: providers.ErrInvalid, Permanent: true}, false},
		"outcome unknown":  {failure(422, "idempotency_outcome_unknown", ""), forGood, false},
		"refused":          {failure(500, "sandbox_create_refused", ""), forGood, false},
		"no capacity":      {failure(503, "sandbox_capacity_unavailable", ""), scripted.Unclear, true},
		"told not to":      {advising("false", failure(500, "sandbox_create_failed", "")), forGood, false},
		"slow placement":   {failure(504, "sandbox_placement_timeout", ""), forGood, false},
		"told to":          {advising("true", failure(504, "sandbox_placement_timeout", "")), scripted.Unclear, false},
		"gateway":          {reply{Status: 502, Body: "<html>"}, scripted.Unclear, false},
		"no ID":            {reply{Status: 201, Body: "{}"}, scripted.Unclear, false},
		"lost reply":       {scripted.Drop, scripted.Unclear, false},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			client, server := setup(t, test.reply, created)
			for _, want := range []outcome{test.want, {}} {
				_, err := client.Create(t.Context(), providers.Spec{Mark: mark})
				scripted.Check(t, err, want)
			}
			first, second := server.Requests()[0].Header.Get("Idempotency-Key"), server.Requests()[1].Header.Get("Idempotency-Key")
			if first != mark.Token || (second != first) != test.newKey {
				t.Errorf("sent the keys %q and %q", first, second)
			}
		})
	}
}

func TestAnyMarkSurvivesMetadata(t *testing.T) {
	t.Parallel()
	for _, user := range []string{mark.UserID, "_", "a_20", strings.Repeat("é", 128)} {
		want := providers.Mark{Deployment: mark.Deployment, UserID: user, Token: mark.Token}
		client, server := setup(t, created)
		if _, err := client.Create(t.Context(), providers.Spec{Mark: want, TTL: time.Minute}); err != nil {
			t.Fatal(err)
		}
		plain := regexp.MustCompile(`^{"templateID":"base","timeout":60,"autoPause":true,"metadata":({(?:"\w+":"[\w.-]+",?){3}}),"network":{"allowPublicTraffic":false}}\n$`)
		match := plain.FindStringSubmatch(server.Requests()[0].Content)
		if match == nil {
			t.Fatalf("sent %s", server.Requests()[0].Content)
		}
		client, _ = setup(t, reply{Body: `[{"sandboxID":"other","state":"running"},{"sandboxID":"ia","state":"paused","metadata":` + match[1] + `}]`})
		if got, err := client.Find(t.Context(), want); err != nil || got.ID != "ia" || got.Mark != want {
			t.Errorf("got %+v, %v", got, err)
		}
	}
}

func TestEndAtIsADeadlineOrAPause(t *testing.T) {
	t.Parallel()
	detail := func(state, fraction string) reply {
		return reply{Body: `{"sandboxID":"ia","templateID":"t1","alias":"base","cpuCount":2,"memoryMB":512,"state":"` + state +
			`","startedAt":"2026-12-25T10:00:00.` + fraction + `Z","endAt":"2026-12-25T10:05:00Z"}`}
	}
	paused, deleted := detail("paused", "123456"), reply{To: "DELETE /sandboxes/ia", Status: 204}
	client, _ := setup(t, detail("running", "123456789"), paused, paused, deleted, failure(404, "", ""), failure(500, "", ""), deleted)
	check := func(got providers.Sandbox, err error) func(providers.Sandbox) {
		return func(want providers.Sandbox) {
			t.Helper()
			if err != nil || got != want {
				t.Errorf("got %+v, %v; want %+v", got, err, want)
			}
		}
	}
	ctx, end := t.Context(), ten.Add(5*time.Minute)
	want := providers.Sandbox{
		ID: "ia", State: providers.Running, Template: "base", VCPUs: 2, MemoryMB: 512, RunStarted: ten.Add(123 * time.Millisecond), Deadline: end,
	}
	check(client.Get(ctx, "ia"))(want)
	want.State, want.Deadline, want.RunEnded = providers.Paused, time.Time{}, end
	check(client.Get(ctx, "ia"))(want)
	want.State = providers.Gone
	check(client.Destroy(ctx, "ia"))(want)
	check(client.Get(ctx, "ia"))(providers.Sandbox{ID: "ia", State: providers.Gone})
	check(client.Destroy(ctx, "ia"))(providers.Sandbox{ID: "ia", State: providers.Gone})
}

func TestFailedListIsNeverAbsence(t *testing.T) {
	t.Parallel()
	circle := reply{Header: http.Header{"X-Next-Token": {"a:b"}}, Body: "[]"}
	for name, test := range map[string]struct {
		replies []reply
		want    outcome
	}{
		"empty":      {[]reply{circle, {Body: "null"}}, refusal(providers.ErrNotFound)},
		"no route":   {[]reply{failure(404, "", "")}, refusal(providers.ErrUnavailable)},
		"not a list": {[]reply{{Body: "{}"}}, scripted.Unclear},
		"never ends": {[]reply{circle, circle}, outcome{Kind: providers.ErrUnavailable, NoEffect: true, Permanent: true}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			client, _ := setup(t, test.replies...)
			_, err := client.Find(t.Context(), mark)
			scripted.Check(t, err, test.want)
		})
	}
}

func TestWaitReadyWaitsForEnvd(t *testing.T) {
	t.Parallel()
	client, _ := setup(t, running, failure(502, "", "The sandbox is running but port is not open"), running, reply{To: "GET /health", Status: 204})
	_, err := client.WaitReady(t.Context(), "ia")
	scripted.Check(t, err, outcome{})
}

// ending is an event at ten o'clock plus at, for a run that started within the second after ten plus second.
func ending(kind string, at, second, length time.Duration) string {
	stamp := func(d time.Duration) []byte { text, _ := json.Marshal(ten.Add(d)); return text }
	return fmt.Sprintf(`{"type":"sandbox.lifecycle.%s","sandboxId":"ia","sandboxExecutionId":"%d","timestamp":%s,
		"eventData":{"sandbox_metadata":{"sandmeter_deployment":"d"},"execution":{"started_at":%s,"execution_time":%d}}}`,
		kind, second, stamp(at), stamp(second), length.Milliseconds())
}

func array(items ...string) reply { return reply{Body: "[" + strings.Join(items, ",") + "]"} }

func TestHistoryTimes(t *testing.T) {
	t.Parallel()
	const ms, s = time.Millisecond, time.Second
	client, _ := setup(t, array(
		ending("killed", 700*s, 600*s, 10*s), // published late
		`{"type":"sandbox.lifecycle.paused","sandboxId":"ia","timestamp":"2026-12-25T10:09:00Z","eventData":null}`,
		ending("updated", 500*s, 400*s, 100*s),
		ending("killed", 302*s, 0, 302*s), // the same run again
		ending("paused", 301200*ms, 0, 301077*ms),
	), array(), failure(404, "", ""))
	ours := providers.Mark{Deployment: "d"}
	want := []providers.Run{
		{SandboxID: "ia", Mark: ours, From: ten.Add(123 * ms), To: ten.Add(301200 * ms)},
		{SandboxID: "ia", Mark: ours, From: ten.Add(600999 * ms), To: ten.Add(610999 * ms), Killed: true},
	}
	for _, want := range [][]providers.Run{want, nil} {
		if got, err := client.History(t.Context(), "ia", ten); err != nil || !slices.Equal(got, want) {
			t.Errorf("got %+v, %v", got, err)
		}
	}
}

func TestHistoryPagesBackToSince(t *testing.T) {
	t.Parallel()
	var newestFirst []string
	for i := 300; i > 0; i-- {
		at := time.Duration(i) * time.Minute
		newestFirst = append(newestFirst, ending("paused", at, at-time.Second, time.Second))
	}
	// Five new events have pushed the second page back.
	first := array(newestFirst[:100]...)
	client, server := setup(t, first, array(newestFirst[95:195]...), first, first)
	runs, err := client.History(t.Context(), "", ten.Add(150*time.Minute))
	if err != nil || len(runs) != 150 || !runs[0].To.Equal(ten.Add(151*time.Minute)) || server.Requests()[1].URL.Query().Get("offset") != "100" {
		t.Errorf("got %d runs, %v", len(runs), err)
	}
	_, err = client.History(t.Context(), "", ten)
	scripted.Check(t, err, outcome{Kind: providers.ErrUnavailable, NoEffect: true, Permanent: true})
}
