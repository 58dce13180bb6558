package standin_test

import (
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/gorilla/websocket"

	"github.com/sandmeter/sandmeter/internal/stack/standin"
	"github.com/sandmeter/sandmeter/internal/stack/standin/miosa"
)

type switches = miosa.Switches

func TestMIOSASwitches(t *testing.T) {
	t.Parallel()
	const (
		unknown = "GET /sandboxes/00000000-0000-0000-0000-000000000000"
		stream  = "POST /sandboxes/RUNNING/exec/stream"
		echo    = `{"command":"echo hi; exit 7"}`
	)
	shared := func(s standin.Switches) switches { return switches{Switches: s} }
	for i, c := range []struct {
		switches    switches
		route, body string
		status      int
		want        string
	}{
		{switches{}, "GET /sandboxes/nonsense", "", 400, `"code":"INVALID_ID"`},
		{switches{}, unknown, "", 404, `"ok":false`},
		{switches{ErrorShape: miosa.ErrorsFlat}, unknown, "", 404, `{"code":"NOT_FOUND","error":"sandbox not found"}`},
		{switches{ErrorShape: miosa.ErrorsTyped}, unknown, "", 404, `{"error":{"code":"not_found","type"`},
		{switches{ErrorShape: miosa.ErrorsText}, unknown, "", 404, `{"error":"sandbox not found"}`},
		{switches{ErrorShape: miosa.ErrorsMessage}, unknown, "", 404, `{"message":"sandbox not found"}`},
		{switches{ErrorShape: miosa.ErrorsHTML}, unknown, "", 404, `<html>`},
		{switches{Envelope: miosa.EnvelopeWrapped}, "GET /sandboxes/RUNNING", "", 200, `{"data":{`},
		{switches{Envelope: miosa.EnvelopeBare}, "GET /sandboxes/RUNNING/usage", "", 200, `{"active_cpu_ms"`},
		{switches{ServerMetadata: true}, "GET /sandboxes/RUNNING", "", 200, `"last_error":{`},
		{switches{ReadinessByStatus: true}, "GET /sandboxes/RUNNING/readiness", "", 200, `{"data":{"state":"running","status":"ready"}}`},

		{switches{}, "POST /sandboxes", "{}", 201, `"state":"provisioning"`},
		{switches{}, "POST /sandboxes?wait=5", `{"size":"quad"}`, 201, `"ready":true`},
		{switches{}, "POST /sandboxes", `{"timeout_sec":0}`, 400, "INVALID_TIMEOUT"},
		{switches{}, "POST /sandboxes", `{"name":"running"}`, 409, "taken"},
		{switches{}, "POST /sandboxes", `{"name":"gone"}`, 201, `"name":"gone"`},
		{switches{DuplicateName422: true}, "POST /sandboxes", `{"name":"running"}`, 422, "taken"},
		{switches{BootState: "pending"}, "POST /sandboxes", "{}", 201, `"state":"pending"`},
		{switches{BootFails: true}, "POST /sandboxes?wait=true", "{}", 502, "SANDBOX_BOOT_FAILED"},
		{switches{NoCredit: true}, "POST /sandboxes", "{}", 402, "INSUFFICIENT_CREDITS"},
		{switches{Reconciling: true}, "POST /sandboxes", "{}", 503, "SANDBOX_PLACEMENT_RECONCILING"},

		{switches{}, "GET /sandboxes/by-name/gone", "", 404, "NOT_FOUND"},
		{switches{KeepDestroyedNames: true}, "GET /sandboxes/by-name/gone", "", 200, `"state":"destroyed"`},
		{switches{}, "GET /sandboxes/GONE", "", 200, `"state":"destroyed"`},
		{switches{NotFoundAfterDestroy: true}, "GET /sandboxes/GONE", "", 404, "NOT_FOUND"},
		{switches{NullRuntime: true}, "DELETE /sandboxes/RUNNING", "", 200, `"total_runtime_sec":null`},
		{switches{}, "POST /sandboxes/PAUSED/pause", "{}", 409, "SANDBOX_NOT_RUNNING"},
		{switches{}, "POST /sandboxes/PAUSED/extend", `{"timeout_sec":5}`, 409, "SANDBOX_NOT_RUNNING"},
		{switches{SparseReplies: true}, "POST /sandboxes/RUNNING/stop", "{}", 200, `","state":"stopped"}`},
		{switches{ResumeRace: true}, "POST /sandboxes/PAUSED/resume", "{}", 409, "SANDBOX_NOT_PAUSED"},
		{shared(standin.Switches{ResumeDelay: time.Hour}), "POST /sandboxes/PAUSED/resume", "{}", 200, `"state":"resuming"`},
		{shared(standin.Switches{PauseDelay: time.Hour}), "POST /sandboxes/RUNNING/pause", "{}", 200, `"state":"pausing"`},

		{switches{}, "GET /sandboxes", "", 200, `"total":2`},
		{switches{}, "GET /sandboxes?include_errored=true", "", 200, `"total":3`},
		{switches{}, "GET /sandboxes?external_user_id=u", "", 200, `"total":3`},
		{switches{}, "GET /sandboxes?external_user_id=u&external_project_id=p", "", 200, `"total":0`},
		{switches{}, "GET /sandboxes?state=destroyed", "", 200, `"name":"gone"`},
		{switches{ListDestroyed: true}, "GET /sandboxes?external_user_id=u", "", 200, `"total":4`},
		{shared(standin.Switches{PageSize: 1}), "GET /sandboxes", "", 200, `"has_next_page":true`},
		{switches{Paging: miosa.PagingPageSize}, "GET /sandboxes?page=2&page_size=1", "", 200, `"name":"running"`},
		{switches{Paging: miosa.PagingArray}, "GET /sandboxes?page=2", "", 200, `[]`},
		{switches{Paging: miosa.PagingItems}, "GET /sandboxes", "", 200, `{"items":[{`},
		{switches{Paging: miosa.PagingSandboxes}, "GET /sandboxes", "", 200, `{"sandboxes":[{`},

		{switches{}, stream, echo, 200, "event: stdout\ndata: {\"line\":\"hi\\n\"}\n\nevent: exit\ndata: {\"exit_code\":7}\n\n"},
		{switches{StreamKey: "text", StripNewlines: true}, stream, echo, 200, `{"text":"hi"}`},
		{switches{OutputEvents: true}, stream, echo, 200, "event: output\n"},
		{switches{StreamEnd: miosa.EndBroken}, stream, echo, 200, `"exit_code":-2`},
		{switches{StreamEnd: miosa.EndTimedOut}, stream, echo, 200, `"exit_code":-1`},
		{switches{StreamEnd: miosa.EndErrorEvent}, stream, echo, 200, "event: error\n"},
		{shared(standin.Switches{ChunkBytes: 1}), stream, `{"command":"printf '€\\377'"}`, 200, "{\"line\":\"€\"}\n\nevent: stdout\ndata: {\"line\":\"\\ufffd\"}"},
		{switches{}, stream, `{"command":"sleep 1000","timeout":1}`, 200, `{"exit_code":-1,"timed_out":true}`},
		{switches{ExecTimeout504: true}, "POST /sandboxes/RUNNING/exec", `{"command":"sleep 1000","timeout":1}`, 504, "timed out"},
		{switches{MaxExecTimeout: 300}, stream, `{"command":"true","timeout":301}`, 400, "INVALID_TIMEOUT"},
		{switches{}, stream, `{"command":"pwd","cwd":"/usr"}`, 200, `"/usr\n"`},
		{switches{IgnoreCwd: true}, stream, `{"command":"pwd","cwd":"/usr"}`, 200, `/home\n"`},
		{switches{}, "POST /sandboxes/PAUSED/exec", echo, 200, `"stdout":"hi\n"`},
		{switches{NoWakeOnExec: true}, "POST /sandboxes/PAUSED/exec", echo, 409, "SANDBOX_NOT_RUNNING"},
		{switches{}, "POST /sandboxes/BROKEN/exec", echo, 409, "SANDBOX_NOT_RUNNING"},

		{switches{}, "GET /sandboxes/RUNNING/fs/download?path=no", "", 404, `"FILE_NOT_FOUND"`},
		{switches{MissingFileAsNotFound: true}, "GET /sandboxes/RUNNING/files/home/user/no", "", 404, `"NOT_FOUND"`},
		{switches{}, "GET /sandboxes/RUNNING/fs?path=a/../b", "", 400, "INVALID_PATH"},
		{switches{NoParents: true}, "POST /sandboxes/RUNNING/files/write", `{"path":"a/b","content":"x"}`, 404, "NOT_FOUND"},
		{switches{MaxUpload: 1}, "POST /sandboxes/RUNNING/files/write", `{"path":"b","content":"xx"}`, 413, "too large"},

		{switches{}, "GET /sandboxes/PAUSED/usage", "", 200, `"estimated_cost_cents":500,`},
		{switches{UsageExtraCents: 7}, "GET /sandboxes/PAUSED/usage", "", 200, `"estimated_cost_cents":507,`},
		{switches{Usage: miosa.UsageFlat}, "GET /sandboxes/PAUSED/usage", "", 200, `"estimated_cost_cents":0,`},
		{switches{Usage: miosa.UsageFails}, "GET /sandboxes/PAUSED/usage", "", 500, "INTERNAL_ERROR"},
		{switches{NoUsageAfterDestroy: true}, "GET /sandboxes/GONE/usage", "", 404, "NOT_FOUND"},
	} {
		t.Run(fmt.Sprint(i), func(t *testing.T) {
			t.Parallel()
			m, r := onMIOSA(t, standin.Options{})
			ids := map[string]string{}
			for _, name := range []string{"running", "paused", "broken", "gone"} {
				ids[name] = must(m.Seed(standin.Seed{Name: name, UserID: "u", Paused: name == "paused", PriorCents: 500}))
				c.route = strings.ReplaceAll(c.route, strings.ToUpper(name), ids[name])
			}
			check(m.Break(ids["broken"]))
			check(m.Kill(ids["gone"]))
			m.Set(func(s *switches) { *s = c.switches })
			got := r.do(c.route, c.body, "Idempotency-Key", "k")
			contains(t, got.body, c.want)
			equal(t, got.status, c.status)
		})
	}
}

func TestMIOSASandboxesInheritSecretsUnlessToldNotTo(t *testing.T) {
	t.Parallel()
	_, r := onMIOSA(t, standin.Options{})
	for body, want := range map[string]string{`{}`: "2\n", `{"no_env":true,"skip_agent_runtime_profile":true}`: "0\n"} {
		equal(t, must(r.exec(r.do(r.create, body).at("id"), "env | grep -c ^MIOSA_").all()), want)
	}
}

func TestMIOSAIdleTimeoutStopsAndEndsProcesses(t *testing.T) {
	t.Parallel()
	m, r := onMIOSA(t, standin.Options{})
	m.Set(func(s *switches) { s.IdleStops = true })
	id := r.seed()
	out, processes := escape(t, r, id)
	defer out.Close()
	equal(t, r.do("PATCH /sandboxes/"+id, `{"idle_timeout_sec":1}`).status, 200)
	eventually(t, "it stops", func() bool { return r.truth(id).State == standin.StateStopped && len(r.Processes(id)) == 0 })
	allDead(t, processes)
}

func TestMIOSADamage(t *testing.T) {
	t.Parallel()
	m, r := onMIOSA(t, standin.Options{})
	id := r.seed()
	check(m.BreakAgent(id))
	equal(t, r.do("POST /sandboxes/"+id+"/exec", `{"command":"true"}`).at("error.code"), "AGENT_UNAVAILABLE")
	equal(t, r.do("GET /sandboxes/"+id, "").at("state"), "running")
	check(m.MakeUnrestorable(id))
	check(m.Pause(id))
	equal(t, r.do("POST /sandboxes/"+id+"/resume", "{}").at("error.code"), "SANDBOX_NOT_RESTORABLE")
	equal(t, r.truth(id).State, standin.StatePaused)
}

func TestMIOSAFilesAreTheOnesThatCommandsSee(t *testing.T) {
	t.Parallel()
	_, r := onMIOSA(t, standin.Options{})
	id := r.seed()
	r.do("POST /sandboxes/"+id+"/files", `{"path":"/home/user/d/a","content":"aGk="}`)
	r.do("POST /sandboxes/"+id+"/files/write", `{"path":"d/a","content":"aGk=","append":true}`)
	equal(t, must(r.exec(id, `cat d/a; printf '\377' > d/b`).all()), "hiaGk=")
	equal(t, r.do("GET /sandboxes/"+id+"/fs/download?path=d/b", "").body, "\xff")
	equal(t, r.do("GET /sandboxes/"+id+"/fs/read?path=d/b", "").at("content_base64"), "/w==")
	equal(t, r.do("DELETE /sandboxes/"+id+"/fs?path=d/a", "").status, 200)
	equal(t, r.do("GET /sandboxes/"+id+"/fs?path=d", "").at("files.0.name"), "b")
}

func dial(t *testing.T, url, token string) *websocket.Conn {
	dialer := websocket.Dialer{Subprotocols: []string{"miosa-terminal-v1"}}
	conn, resp, err := dialer.Dial(url, http.Header{"Authorization": {"Bearer " + token}})
	check(err)
	check(resp.Body.Close())
	check(conn.SetReadDeadline(time.Now().Add(patience)))
	t.Cleanup(func() { _ = conn.Close() })
	return conn
}

// transcript is every frame of a socket, and then how it closed.
func transcript(conn *websocket.Conn) string {
	var all []byte
	for {
		_, data, err := conn.ReadMessage()
		if all = append(all, data...); err != nil {
			return string(all) + err.Error()
		}
	}
}

func TestMIOSATerminal(t *testing.T) {
	t.Parallel()
	m, r := onMIOSA(t, standin.Options{})
	route := "/sandboxes/" + r.seed() + "/terminal"
	made := r.do("POST "+route, `{"command":"sh","args":["-c","echo early; read a; stty size; exit 4"]}`)
	conn := dial(t, made.at("ws_url"), made.at("stream_auth"))
	check(conn.WriteJSON(object{"type": "resize", "cols": 120, "rows": 40}))
	check(conn.WriteMessage(websocket.BinaryMessage, []byte("\n")))
	all := transcript(conn)
	contains(t, all, "early")
	contains(t, all, "40 120\r\n{\"exit_code\":4,\"type\":\"exit\"}\nwebsocket: close 1000")
	equal(t, r.do("DELETE "+route+"/"+made.at("session_id"), "").status, 204)
	equal(t, m.Terminals(), 0)

	for _, accepted := range []miosa.TerminalAuth{miosa.TerminalAuthBearer, miosa.TerminalAuthKey, miosa.TerminalAuthQuery} {
		m.Set(func(s *switches) { s.TerminalAuth = accepted })
		made := r.do("POST "+route, `{"command":"true"}`)
		url, token := made.at("ws_url"), made.at("stream_auth")
		for form, conn := range map[miosa.TerminalAuth]*websocket.Conn{
			miosa.TerminalAuthBearer: dial(t, url, token), miosa.TerminalAuthKey: dial(t, url, m.Key()),
			miosa.TerminalAuthQuery: dial(t, url+"&token="+token, ""),
		} {
			equal(t, strings.Contains(transcript(conn), "close 4001"), form != accepted)
		}
	}
	// One that nobody attaches to must not hold Close up.
	equal(t, r.do("POST "+route, `{"command":"yes"}`).status, 201)
}
