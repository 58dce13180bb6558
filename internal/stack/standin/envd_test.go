package standin_test

import (
	"compress/gzip"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/sandmeter/sandmeter/internal/stack/standin"
	"github.com/sandmeter/sandmeter/internal/stack/standin/e2b"
)

type recordedMessage struct {
	Method, Path, Body string
	Status             int
	Headers            map[string]string
	BodyBase64         []byte
	Frames             []struct {
		AtMs    int
		Payload string
	}
}

type recorded struct {
	AtMs              int
	Request, Response recordedMessage
}

func recording(name string) []recorded {
	var file struct{ Exchanges []recorded }
	check(json.Unmarshal(must(os.ReadFile("../../providers/e2b/testdata/captures/"+name+".json")), &file))
	return file.Exchanges
}

// outcome is a stream without its pid, keepalives and chunk boundaries.
type outcome struct {
	stdout, pty string
	stderr      bool
	end, err    object
}

func (o *outcome) add(f rpcFrame) {
	o.stdout += string(f.Event.Data.Stdout)
	o.pty += string(f.Event.Data.PTY)
	o.stderr = o.stderr || len(f.Event.Data.Stderr) > 0
	if f.Event.End != nil {
		o.end = f.Event.End
	}
	o.err = f.Error
}

func (x recorded) outcome() (o outcome) {
	for _, frame := range x.Response.Frames {
		var f rpcFrame
		check(json.Unmarshal([]byte(frame.Payload), &f))
		o.add(f)
	}
	return o
}

// rest reads a stream to its end, given the frames read already.
func (s rpcStream) rest(read ...rpcFrame) (o outcome) {
	defer s.Close()
	for len(read) == 0 || !read[len(read)-1].last {
		read = append(read, must(s.next()))
	}
	for _, f := range read {
		o.add(f)
	}
	return o
}

var varying = regexp.MustCompile(`"modifiedTime":"[^"]*"|"mode":\d+|"permissions":"[^"]*"|"size":"\d+","type":"FILE_TYPE_DIRECTORY"|"type":"FILE_TYPE_DIRECTORY"`)

// comparableBody leaves out what depends on the clock, the umask and the file system.
func comparableBody(body, encoding string) string {
	if encoding == "gzip" {
		return string(must(io.ReadAll(must(gzip.NewReader(strings.NewReader(body))))))
	}
	var value any
	if json.Unmarshal([]byte(body), &value) != nil {
		return body
	}
	return varying.ReplaceAllString(asJSON(value), "…")
}

// replay sends recorded requests in order. Each waits for the streams that had
// ended before it in the recording, instead of for the clock.
func replay(t *testing.T, exchanges []recorded) {
	e, r := onE2B(t, standin.Options{})
	id := r.seed()
	var pids []string
	open := map[*recorded]func(){}
	for _, x := range exchanges {
		for earlier, finish := range open {
			if frames := earlier.Response.Frames; frames[len(frames)-1].AtMs <= x.AtMs {
				finish()
				delete(open, earlier)
			}
		}
		ours := strings.NewReplacer(pids...).Replace
		var headers []string
		for name, value := range x.Request.Headers {
			headers = append(headers, name, value)
		}
		if frames := x.Response.Frames; frames != nil {
			s := startStream(envd(e, id), strings.TrimPrefix(x.Request.Path, "/process.Process/"), x.Request.Frames[0].Payload, headers...)
			first, theirs := must(s.next()), reply{body: frames[0].Payload}.at("event.start.pid")
			for _, before := range []string{`"pid":`, "pid "} {
				pids = append(pids, before+theirs, fmt.Sprint(before, first.Event.Start.PID))
			}
			open[&x] = func() {
				got := s.rest(first)
				got.stdout = strings.ReplaceAll(got.stdout, r.Home(id), "/home/user")
				equal(t, got, x.outcome())
			}
			continue
		}
		got := envd(e, id).do(x.Request.Method+" "+x.Request.Path, ours(x.Request.Body)+string(x.Request.BodyBase64), headers...)
		want := x.Response
		equal(t, comparableBody(got.body, got.header.Get("Content-Encoding")),
			comparableBody(ours(want.Body)+string(want.BodyBase64), want.Headers["Content-Encoding"]))
		equal(t, []any{got.status, got.header.Get("Content-Range")}, []any{want.Status, want.Headers["Content-Range"]})
	}
	for _, finish := range open {
		finish()
	}
}

// The recordings left out race with sleeps; the tests below follow them by conditions.
func TestEnvdAnswersAsRecorded(t *testing.T) {
	t.Parallel()
	for _, name := range []string{"echo", "stderr", "binary-output", "nonzero-exit", "bad-cwd", "kill", "files", "missing-file", "stdin"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			exchanges := recording(name)
			if name == "stdin" {
				exchanges = exchanges[:3]
			}
			replay(t, exchanges)
		})
	}
}

// guest is one sandbox's envd.
type guest struct {
	caller
	e   *e2b.Server
	rig rig
	id  string
}

func newGuest(t *testing.T) guest {
	t.Parallel()
	e, r := onE2B(t, standin.Options{})
	id := r.seed()
	return guest{envd(e, id), e, r, id}
}

// start gives a stream and the selector of its process.
func (g guest) start(payload string, headers ...string) (rpcStream, string) {
	s := startStream(g.caller, "Start", payload, headers...)
	return s, fmt.Sprintf(`"process":{"pid":%d}`, must(s.next()).Event.Start.PID)
}

func (g guest) call(method, fields string) reply {
	return g.do("POST /process.Process/"+method, "{"+fields+"}")
}

func (g guest) runs(command string) bool {
	return slices.ContainsFunc(g.rig.Processes(g.id), func(p standin.Process) bool { return p.Command == command })
}

func TestEnvdSignalsReachOnePid(t *testing.T) {
	g := newGuest(t)
	s, process := g.start(`{"process":{"cmd":"setsid","args":["bash","-c","sleep 1000 & wait"]}}`)
	eventually(t, "the child runs", func() bool { return g.runs("sleep 1000") })
	g.call("SendSignal", process+`,"signal":"SIGNAL_SIGKILL"`)
	equal(t, s.rest(), recording("kill-children")[0].outcome())
	equal(t, g.runs("sleep 1000"), true)
	must(g.rig.exec(g.id, "kill -KILL -- -"+reply{body: "{" + process + "}"}.at("process.pid")).all())
	eventually(t, "the group is gone", func() bool { return !g.runs("sleep 1000") })
}

func TestEnvdDeliversWhatFollowsATrappedSignal(t *testing.T) {
	g, x := newGuest(t), recording("sigterm-trap")[0]
	s, process := g.start(x.Request.Frames[0].Payload)
	eventually(t, "the trap is set", func() bool { return g.runs("sleep 0.1") })
	g.call("SendSignal", process+`,"signal":"SIGNAL_SIGTERM"`)
	equal(t, s.rest(), x.outcome())
}

func TestEnvdTimeoutKillsOnStartButNotOnConnect(t *testing.T) {
	g, x := newGuest(t), recording("timeout")
	s, process := g.start(bash("exec sleep 1000"), "Connect-Timeout-Ms", "20")
	equal(t, s.rest(), outcome{err: x[0].outcome().err})
	equal(t, startStream(g.caller, "Connect", "{"+process+"}").rest(), x[2].outcome())

	s, process = g.start(bash("exec sleep 1000"))
	defer s.Close()
	equal(t, startStream(g.caller, "Connect", "{"+process+"}", "Connect-Timeout-Ms", "20").rest(), x[7].outcome())
	equal(t, g.call("List", "").at("processes.#"), "1")
}

func TestEnvdWaitsForHoldersOfItsOutputAndKeepsAlive(t *testing.T) {
	g := newGuest(t)
	s, _ := g.start(bash("("+untilGo+"echo parent done) &"), "Keepalive-Ping-Interval", "1")
	equal(t, must(s.next()).Event.Keepalive, object{})
	g.rig.letGo(g.id)
	equal(t, s.rest(), recording("background-child")[0].outcome())
}

func TestEnvdForgetsOutputAtOnceAndAnExitLater(t *testing.T) {
	g := newGuest(t)
	g.e.Set(func(s *e2b.Switches) { s.ExitMemory = time.Hour })
	s, process := g.start(bash(untilGo + "echo lost; exit 5"))
	check(s.Close())
	g.rig.letGo(g.id)
	eventually(t, "it ends", func() bool { return g.call("List", "").body == "{}" })
	equal(t, startStream(g.caller, "Connect", "{"+process+"}").rest(), recording("disconnect-connect-by-tag")[4].outcome())
	g.e.Set(func(s *e2b.Switches) { s.ExitMemory = 1 })
	equal(t, startStream(g.caller, "Connect", "{"+process+"}").rest().err["code"], "not_found")
}

func TestEnvdFindsOnlyOneOfSeveralTags(t *testing.T) {
	g := newGuest(t)
	for i := range 4 {
		s, _ := g.start(fmt.Sprintf(`{"process":{"cmd":"sleep","args":["1000"]},"tag":"j%d"}`, i))
		check(s.Close())
	}
	for _, x := range recording("tag-lookup-miss")[1:5] {
		equal(t, g.do("POST "+x.Request.Path, x.Request.Body).body, x.Response.Body)
	}
}

func TestEnvdTerminal(t *testing.T) {
	g, x := newGuest(t), recording("pty-resize")
	s, process := g.start(x[0].Request.Frames[0].Payload, "Authorization", "Basic cm9vdDo=")
	input := func(text string) { g.call("SendInput", process+`,"input":{"pty":`+asJSON([]byte(text))+"}") }
	equal(t, g.call("SendInput", process+`,"input":{"stdin":"eA=="}`).body, x[4].Response.Body)
	input("sleep 999\n")
	eventually(t, "the first job runs", func() bool { return g.runs("sleep 999") })
	g.call("Update", process+`,"pty":{"size":{"cols":120,"rows":40}}`)
	input("\x03")
	eventually(t, "the first job ends", func() bool { return !g.runs("sleep 999") })
	input("stty size; sleep 1000\n")
	for screen := ""; !strings.Contains(screen, "40 120\r\n"); {
		screen += string(must(s.next()).Event.Data.PTY)
	}
	eventually(t, "the job runs", func() bool { return g.runs("sleep 1000") })
	input("\x03")
	eventually(t, "Ctrl-C ends it", func() bool { return !g.runs("sleep 1000") })
	input("exit 4\n")
	equal(t, s.rest().end, x[0].outcome().end)
	equal(t, []int{g.rig.Count(standin.CallTerminal), g.rig.truth(g.id).Accounts["root"]}, []int{1, 1})
}
