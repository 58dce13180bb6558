package miosa_test

import (
	"encoding/json"
	"fmt"
	"net/http"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/providers"
	"github.com/sandmeter/sandmeter/internal/providers/httpcall/scripted"
	"github.com/sandmeter/sandmeter/internal/providers/miosa"
)

type (
	reply   = scripted.Reply
	outcome = scripted.Outcome
)

const key = "msk_" + scripted.Secret

var (
	mark    = providers.Mark{Deployment: "prod", UserID: "auth0|42 é&=", Token: "5f0c2f6e-8a53-4d0b-9a44-0d5f1c7be001"}
	refusal = scripted.Refusal
)

func setup(t *testing.T, replies ...reply) (*miosa.Client, *scripted.Server) {
	t.Helper()
	server := scripted.Serve(t, replies...)
	client, err := miosa.New(miosa.Config{APIKey: key, BaseURL: server.URL}, server.Client())
	if err != nil {
		t.Fatal(err)
	}
	return client, server
}

func coded(status int, code string) reply {
	return reply{Status: status, Body: fmt.Sprintf(`{"ok":false,"error":{"code":%q,"message":%q}}`, code, scripted.Secret)}
}

func in(state string) reply { return reply{Body: fmt.Sprintf(`{"id":"a","state":%q}`, state)} }

func TestNewNamesEveryBadSetting(t *testing.T) {
	t.Parallel()
	_, err := miosa.New(miosa.Config{APIKey: "a " + key, BaseURL: "http://u:" + key + "@127.0.0.1", Size: "huge"}, nil)
	for _, name := range []string{"MIOSA_API_KEY", "MIOSA_BASE_URL", "MIOSA_SIZE"} {
		if err == nil || !strings.Contains(err.Error(), name) || strings.Contains(err.Error(), key) {
			t.Errorf("want %s named and no key shown, got %v", name, err)
		}
	}
}

func TestRefusals(t *testing.T) {
	t.Parallel()
	busy := func(d time.Duration) outcome { return outcome{Kind: providers.ErrBusy, NoEffect: true, RetryAfter: d} }
	for name, test := range map[string]struct {
		reply reply
		want  outcome
	}{
		"bad request":      {coded(400, "MISSING_PARAM"), refusal(providers.ErrInvalid)},
		"bad ID":           {coded(400, "INVALID_ID"), refusal(providers.ErrNotFound)},
		"bad key":          {reply{Status: 401, Body: `{"error":{"type":"auth","code":"invalid_token"}}`}, refusal(providers.ErrAuth)},
		"no credit":        {coded(402, "INSUFFICIENT_CREDITS"), refusal(providers.ErrQuota)},
		"absent":           {coded(404, "sandbox_not_found"), refusal(providers.ErrNotFound)},
		"gateway's 404":    {reply{Status: 404, Body: "<html>Not Found</html>"}, scripted.Unclear},
		"starting":         {coded(409, "sandbox_starting"), busy(0)},
		"not running":      {coded(409, "SANDBOX_NOT_RUNNING"), refusal(providers.ErrNotRunning)},
		"flat shape":       {reply{Status: 409, Body: `{"code":"SANDBOX_NOT_RESTORABLE","error":"no"}`}, refusal(providers.ErrUnrestorable)},
		"code as text":     {reply{Status: 429, Body: `{"error":"sandbox_limit_reached"}`}, refusal(providers.ErrAtCap)},
		"free text":        {reply{Status: 409, Body: `{"message":"s3cr3t"}`}, outcome{Kind: providers.ErrNotRunning}},
		"unknown conflict": {coded(409, "NOT_IN_THE_MANUAL"), outcome{Kind: providers.ErrNotRunning}},
		"gateway's 429":    {reply{Status: 429, Body: "<html>"}, outcome{Kind: providers.ErrRateLimited}},
		"echo as a code":   {coded(400, key), refusal(providers.ErrInvalid)},
		"hint in ms":       {reply{Status: 409, Body: `{"error":{"code":"SANDBOX_BUSY","retry_after_ms":200,"retry_after":9,"details":[]}}`}, busy(200 * time.Millisecond)},
		"hint in s":        {reply{Status: 409, Body: `{"error":{"code":"SANDBOX_BUSY"},"retry_after":2}`}, busy(2 * time.Second)},
		"header first":     {reply{Status: 409, Header: http.Header{"Retry-After": {"3"}}, Body: `{"error":{"code":"SANDBOX_BUSY","retry_after_ms":1}}`}, busy(3 * time.Second)},
		"any 429 passes":   {reply{Status: 429, Body: `{"error":{"code":"RATE_LIMIT_EXCEEDED","retryable":false}}`}, refusal(providers.ErrRateLimited)},
		"may have run":     {reply{Status: 502, Body: `{"error":{"code":"AGENT_UNAVAILABLE","retryable":true}}`}, outcome{Kind: providers.ErrAgentDown}},
		"do not repeat":    {reply{Status: 500, Body: `{"error":{"retryable":false}}`}, outcome{Kind: providers.ErrUnavailable, Permanent: true}},
		"lost reply":       {scripted.Drop, scripted.Unclear},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			client, _ := setup(t, test.reply)
			_, err := client.Exec(t.Context(), "a", providers.Command{Script: scripted.Secret})
			scripted.Check(t, err, test.want)
		})
	}
}

func TestCreateRequest(t *testing.T) {
	t.Parallel()
	client, server := setup(t, reply{To: "POST /sandboxes", Status: 201, Body: `{"id":"a"}`})
	got, err := client.Create(t.Context(), providers.Spec{Mark: mark, TTL: 1500 * time.Millisecond})
	if want := (providers.Sandbox{ID: "a", State: providers.Starting, Mark: mark}); err != nil || got != want {
		t.Fatalf("got %+v, %v", got, err)
	}
	request := server.Requests()[0]
	var sent, want any
	_ = json.Unmarshal([]byte(request.Content), &sent)
	_ = json.Unmarshal([]byte(`{"name":"sm-5f0c2f6e8a534d0b9a440d5f1c7be001","template_id":"miosa-sandbox","size":"small",
		"runtime_profile":"standard","persistent":true,"timeout_sec":2,"idle_timeout_sec":0,"external_user_id":"auth0|42 é&=","no_env":true,"skip_agent_runtime_profile":true,
		"metadata":{"sandmeter_deployment":"prod","sandmeter_user":"auth0|42 é&=","sandmeter_token":"`+mark.Token+`"}}`), &want)
	if want == nil || !reflect.DeepEqual(sent, want) || request.Header.Get("Idempotency-Key") != mark.Token {
		t.Errorf("sent %s with %v", request.Content, request.Header)
	}
}

func TestCallsOfSeveralSteps(t *testing.T) {
	t.Parallel()
	ctx := t.Context()
	create := func(c *miosa.Client) error { _, err := c.Create(ctx, providers.Spec{Mark: mark}); return err }
	find := func(c *miosa.Client) error { _, err := c.Find(ctx, mark); return err }
	get := func(c *miosa.Client) error { _, err := c.Get(ctx, "a"); return err }
	wait := func(c *miosa.Client) error { _, err := c.WaitReady(ctx, "a"); return err }
	usage := func(c *miosa.Client) error { _, err := c.Usage(ctx, "a"); return err }
	destroy := func(c *miosa.Client) error { _, err := c.Destroy(ctx, "a"); return err }
	escape := func(c *miosa.Client) error { _, err := c.Destroy(ctx, "../keys"); return err }
	resume := func(c *miosa.Client) error { return c.Resume(ctx, "a", time.Minute) }
	renew := func(c *miosa.Client) error { return c.Renew(ctx, "a", time.Minute) }
	pause := func(c *miosa.Client) error { return c.Pause(ctx, "a") }
	upload := func(c *miosa.Client) error { return c.Upload(ctx, "a", "d/f", nil) }
	absent, wrongState, notPaused := coded(404, "NOT_FOUND"), coded(409, "SANDBOX_NOT_RUNNING"), coded(409, "SANDBOX_NOT_PAUSED")
	ready, extended := reply{Body: `{"id":"a","state":"running","ready":true}`}, reply{To: "POST /sandboxes/a/extend"}
	unclearForGood := outcome{Kind: providers.ErrUnavailable, Permanent: true}

	for name, test := range map[string]struct {
		call    func(*miosa.Client) error
		replies []reply
		want    outcome
	}{
		"duplicate name as 409":     {create, []reply{coded(409, "NAME_TAKEN"), in("running")}, outcome{}},
		"duplicate name as 422":     {create, []reply{coded(422, "VALIDATION_ERROR"), in("paused")}, outcome{}},
		"invalid create":            {create, []reply{coded(422, "VALIDATION_ERROR"), absent}, refusal(providers.ErrInvalid)},
		"conflict with no sandbox":  {create, []reply{coded(409, "NAME_TAKEN"), absent}, scripted.Unclear},
		"failed lookup of the name": {create, []reply{coded(422, "X"), coded(429, "X")}, outcome{Kind: providers.ErrRateLimited}},
		"spent token":               {create, []reply{coded(409, "X"), in("destroyed")}, outcome{Kind: providers.ErrInvalid, Permanent: true}},
		"placement uncertain":       {create, []reply{coded(409, "SANDBOX_PLACEMENT_UNCERTAIN"), absent}, unclearForGood},
		"placement reconciling":     {create, []reply{coded(503, "SANDBOX_PLACEMENT_RECONCILING")}, outcome{Kind: providers.ErrBusy}},
		"boot failed":               {create, []reply{coded(502, "SANDBOX_BOOT_FAILED")}, unclearForGood},
		"created without an ID":     {create, []reply{{Status: 201, Body: "{}"}}, scripted.Unclear},
		"find a destroyed one":      {find, []reply{in("destroyed")}, refusal(providers.ErrNotFound)},
		"failed find is not absent": {find, []reply{{Body: "<html>"}}, scripted.Unclear},
		"empty record is not gone":  {get, []reply{{Body: `{"data":null}`}}, scripted.Unclear},
		"wait through a fault":      {wait, []reply{in("pending"), coded(500, "X"), ready}, outcome{}},
		"wait asks for readiness":   {wait, []reply{in("running"), {Body: `{"ready":false}`}, in("running"), {Body: `{"data":{"status":"ready"}}`}}, outcome{}},
		"wait on a failed boot":     {wait, []reply{in("creating"), in("error")}, refusal(providers.ErrBroken)},
		"wait on a stopped one":     {wait, []reply{in("stopped")}, refusal(providers.ErrNotRunning)},
		"wait on none":              {wait, []reply{absent}, refusal(providers.ErrNotFound)},
		"lost race to resume":       {resume, []reply{notPaused, in("running"), extended}, outcome{}},
		"resume while pausing":      {resume, []reply{notPaused, in("pausing")}, refusal(providers.ErrBusy)},
		"resume a broken one":       {resume, []reply{notPaused, in("error")}, refusal(providers.ErrBroken)},
		"resume with no snapshot":   {resume, []reply{coded(409, "SANDBOX_NOT_RESTORABLE")}, refusal(providers.ErrUnrestorable)},
		"new ttl once awake":        {resume, []reply{in("resuming"), wrongState, ready, extended}, outcome{}},
		"same ttl needs no wait":    {resume, []reply{{Body: `{"state":"resuming","timeout_sec":60}`}, wrongState}, outcome{}},
		"woken but not renewed":     {resume, []reply{in("running"), coded(429, "X")}, outcome{Kind: providers.ErrRateLimited}},
		"renew a paused one":        {renew, []reply{in("paused")}, outcome{Kind: providers.ErrNotRunning}},
		"pause twice":               {pause, []reply{wrongState, in("paused")}, outcome{}},
		"pause while booting":       {pause, []reply{wrongState, in("provisioning")}, refusal(providers.ErrBusy)},
		"destroy twice":             {destroy, []reply{wrongState, in("destroying")}, refusal(providers.ErrNotFound)},
		"destroy not acknowledged":  {destroy, []reply{coded(503, "SANDBOX_DESTROY_OUTCOME_UNKNOWN")}, scripted.Unclear},
		"ID that is a path":         {escape, nil, refusal(providers.ErrNotFound)},
		"no usage of a live one":    {usage, []reply{absent, in("running")}, refusal(providers.ErrUnavailable)},
		"no usage and no answer":    {usage, []reply{absent, coded(500, "X")}, refusal(providers.ErrUnavailable)},
		"no usage of a gone one":    {usage, []reply{absent, absent}, refusal(providers.ErrNotFound)},
		"upload makes parents":      {upload, []reply{absent, {To: "POST /sandboxes/a/fs/mkdir"}, {To: "POST /sandboxes/a/files/write"}}, outcome{}},
		"upload 404 of a live one":  {upload, []reply{absent, absent, in("running")}, refusal(providers.ErrUnavailable)},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			client, _ := setup(t, test.replies...)
			scripted.Check(t, test.call(client), test.want)
		})
	}
}

func TestRecords(t *testing.T) {
	t.Parallel()
	nine := time.Date(2026, 10, 1, 9, 0, 0, 0, time.UTC)
	for body, want := range map[string]providers.Sandbox{
		`{"data":{"id":"a","state":"destroyed","size":"xs","started_at":"2026-10-01T09:00:00","destroyed_at":"2026-10-01T11:00:00+01:00","total_runtime_sec":42}}`: {
			ID: "a", State: providers.Gone, VCPUs: 1, MemoryMB: 2048, FirstStarted: nine, GoneAt: nine.Add(time.Hour), Runtime: new(42 * time.Second),
		},
		`{"id":"a","state":"destroyed","total_runtime_sec":null,"metadata":[],"started_at":7}`: {ID: "a", State: providers.Gone},
		`{"id":"a","state":"pausing","cpu_count":"4","resource_contract":{"memory_mb":4096},"timeout_remaining_ms":5,"total_runtime_sec":0,
		  "metadata":{"last_error":{},"sandmeter_deployment":"d","sandmeter_user":"u","sandmeter_token":"t"}}`: {
			ID: "a", State: providers.Paused, VCPUs: 4, MemoryMB: 4096, Mark: providers.Mark{Deployment: "d", UserID: "u", Token: "t"},
		},
		`{"id":"a","state":"migrating","template_id":"t"}`: {ID: "a", State: providers.Starting, Template: "t"},
	} {
		client, _ := setup(t, reply{Body: body})
		if got, err := client.Get(t.Context(), "a"); err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("%s gives %+v, %v", body, got, err)
		}
	}
}

func TestUsageTellsNullFromZero(t *testing.T) {
	t.Parallel()
	for body, want := range map[string]providers.Usage{
		`{"data":{"estimated_cost_cents":3,"runtime_sec":47}}`: {Cost: new(3 * events.Cent), Runtime: new(47 * time.Second)},
		`{"estimated_cost_cents":0,"runtime_sec":null}`:        {Cost: new(events.Micros(0))},
		`{"estimated_cost_cents":"0.29"}`:                      {Cost: new(events.Micros(2900))},
		`{"estimated_cost_cents":-1,"runtime_sec":"soon"}`:     {},
	} {
		client, _ := setup(t, reply{Body: body})
		if got, err := client.Usage(t.Context(), "a"); err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("%s gives %+v, %v", body, got, err)
		}
	}
}

func TestPagingForms(t *testing.T) {
	t.Parallel()
	const first, second = `[{"id":"a","state":"running"},{"id":"x","state":"destroyed"}]`, `[{"id":"b","state":"error"}]`
	both := func(form string) []string { return []string{fmt.Sprintf(form, first), fmt.Sprintf(form, second)} }
	always := `{"data":` + first + `,"meta":{"has_next_page":true}}`
	for name, test := range map[string]struct {
		pages []string
		ids   string
		want  outcome
	}{
		"has_next_page":   {[]string{always, `{"data":` + second + `,"meta":{"has_next_page":false}}`}, "ab", outcome{}},
		"total_pages":     {both(`{"data":%s,"meta":{"total_pages":2}}`), "ab", outcome{}},
		"page object":     {both(`{"data":%s,"page":{"page_size":2,"total":3}}`), "ab", outcome{}},
		"top level":       {both(`{"sandboxes":%s,"page":1,"limit":2,"total":3}`), "ab", outcome{}},
		"wrapped items":   {both(`{"data":{"items":%s,"meta":{"total_pages":2}}}`), "ab", outcome{}},
		"bare":            {[]string{first, second, `[]`}, "ab", outcome{}},
		"page is ignored": {[]string{first, first}, "a", outcome{}},
		"never ends":      {[]string{always, always}, "a", outcome{Kind: providers.ErrUnavailable, NoEffect: true, Permanent: true}},
		"not a list":      {[]string{`{"ok":true}`}, "", scripted.Unclear},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			var replies []reply
			for _, body := range test.pages {
				replies = append(replies, reply{Body: body})
			}
			client, _ := setup(t, replies...)
			ids, err := scripted.ListIDs(t.Context(), client, providers.Filter{})
			scripted.Check(t, err, test.want)
			if got := strings.Join(ids, ""); got != test.ids {
				t.Errorf("listed %q, want %q", got, test.ids)
			}
		})
	}
}
