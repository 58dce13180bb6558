package standin_test

import (
	"bufio"
	"bytes"
	"context"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"reflect"
	"strconv"
	"strings"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/sandmeter/sandmeter/internal/stack/standin"
	"github.com/sandmeter/sandmeter/internal/stack/standin/e2b"
	"github.com/sandmeter/sandmeter/internal/stack/standin/miosa"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const patience = time.Minute

var web = &http.Client{Timeout: patience, Transport: &http.Transport{DisableKeepAlives: true, DisableCompression: true}}

type object = map[string]any

func must[T any](value T, err error) T {
	check(err)
	return value
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func equal[T any](t *testing.T, got, want T) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Fatalf("got %+v, want %+v", got, want)
	}
}

func contains(t *testing.T, got, want string) {
	t.Helper()
	if !strings.Contains(got, want) {
		t.Fatalf("%q does not contain %q", got, want)
	}
}

func eventually(t *testing.T, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !done(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}

func closeLater(t testing.TB, c io.Closer) {
	t.Cleanup(func() {
		if err := c.Close(); err != nil {
			t.Error(err)
		}
	})
}

// caller is a bare HTTP client of one API.
type caller struct {
	base    string
	headers []string
}

type reply struct {
	status int
	header http.Header
	body   string
	stream io.ReadCloser
}

// open sends "METHOD /path", and leaves the body to be read from the reply's stream.
func (c caller) open(ctx context.Context, route, body string, headers ...string) (reply, error) {
	method, path, _ := strings.Cut(route, " ")
	req := must(http.NewRequestWithContext(ctx, method, c.base+path, strings.NewReader(body)))
	for _, list := range [][]string{c.headers, headers} {
		for i := 0; i < len(list); i += 2 {
			req.Header.Set(list[i], list[i+1])
		}
	}
	resp, err := web.Do(req) //nolint:bodyclose // handed to the caller
	if err != nil {
		return reply{}, err
	}
	return reply{status: resp.StatusCode, header: resp.Header, stream: resp.Body}, nil
}

func (c caller) try(ctx context.Context, route, body string, headers ...string) (reply, error) {
	r, err := c.open(ctx, route, body, headers...)
	if err != nil {
		return r, err
	}
	defer r.stream.Close()
	data, err := io.ReadAll(r.stream)
	r.body = string(data)
	return r, err
}

func (c caller) do(route, body string, headers ...string) reply {
	return must(c.try(context.Background(), route, body, headers...))
}

// at gives the JSON value at a dotted path, as text. "#" is a list's length.
func (r reply) at(path string) string {
	var value any
	check(json.Unmarshal([]byte(r.body), &value))
	for step := range strings.SplitSeq(path, ".") {
		switch v := value.(type) {
		case object:
			value = v[step]
		case []any:
			if step == "#" {
				return strconv.Itoa(len(v))
			}
			value = v[must(strconv.Atoi(step))]
		default:
			return "no " + path + " in " + r.body
		}
	}
	if n, ok := value.(float64); ok {
		return strconv.FormatFloat(n, 'f', -1, 64)
	}
	return fmt.Sprint(value)
}

func asJSON(value any) string { return string(must(json.Marshal(value))) }

// controls is what both providers offer from outside.
type controls interface {
	io.Closer
	Key() string
	Seed(standin.Seed) (string, error)
	Sandbox(string) (standin.Sandbox, bool)
	Sandboxes() []standin.Sandbox
	Processes(string) []standin.Process
	Home(string) string
	Pause(string) error
	Wake(string) error
	Kill(string) error
	SetFault(func(standin.Request) standin.Fault)
	Requests() []standin.Request
	Count(...standin.Call) int
	CutStreams()
	SilenceStreams()
	OpenStreams() int
}

// rig is either provider, with enough of a client to try what they share.
type rig struct {
	controls
	caller
	create, createBody, list string
	set                      func(func(*standin.Switches))
	exec                     func(id, script string) *output
}

func (r rig) seed() string { return must(r.Seed(standin.Seed{})) }

func (r rig) truth(id string) standin.Sandbox {
	sb, _ := r.Sandbox(id)
	return sb
}

func (r rig) letGo(id string) { check(os.WriteFile(filepath.Join(r.Home(id), "go"), nil, 0o600)) }

func (r rig) has(id, name string) bool {
	_, err := os.Stat(filepath.Join(r.Home(id), name))
	return err == nil
}

// untilGo blocks a script until the test calls letGo.
const untilGo = "until [ -e go ]; do sleep 0.02; done; "

// output is an exec's stream.
type output struct {
	io.Closer
	// next gives an event's standard output, and whether it was the command's end.
	next func() (text string, ended bool, err error)
}

func (o *output) all() (all string, err error) {
	defer o.Close()
	for {
		text, ended, err := o.next()
		if all += text; ended || err != nil {
			return all, err
		}
	}
}

func (o *output) first() string {
	for {
		if text, ended, err := o.next(); text != "" || ended || err != nil {
			check(err)
			return text
		}
	}
}

func onMIOSA(t testing.TB, options standin.Options) (*miosa.Server, rig) {
	m := must(miosa.New(options))
	closeLater(t, m)
	c := caller{m.URL(), []string{"Authorization", "Bearer " + m.Key()}}
	return m, rig{
		controls: m, caller: c, create: "POST /sandboxes", createBody: "{}", list: "GET /sandboxes",
		set: func(change func(*standin.Switches)) { m.Set(func(s *miosa.Switches) { change(&s.Switches) }) },
		exec: func(id, script string) *output {
			line := "bash -c '" + strings.ReplaceAll(script, "'", `'\''`) + "'"
			r := must(c.open(context.Background(), "POST /sandboxes/"+id+"/exec/stream", asJSON(object{"command": line, "timeout": 300})))
			lines := bufio.NewReader(r.stream)
			return &output{r.stream, func() (string, bool, error) {
				line, err := lines.ReadString('\n')
				var data struct{ Line string }
				_ = json.Unmarshal([]byte(strings.TrimPrefix(line, "data: ")), &data)
				return data.Line, line == "event: exit\n", err
			}}
		},
	}
}

func onE2B(t testing.TB, options standin.Options) (*e2b.Server, rig) {
	e := must(e2b.New(options))
	closeLater(t, e)
	return e, rig{
		controls: e, caller: caller{e.URL(), []string{"X-API-Key", e.Key()}},
		create: "POST /v2/sandboxes", createBody: `{"templateID":"base"}`, list: "GET /v2/sandboxes",
		set: func(change func(*standin.Switches)) { e.Set(func(s *e2b.Switches) { change(&s.Switches) }) },
		exec: func(id, script string) *output {
			s := startStream(envd(e, id), "Start", bash(script))
			return &output{s, func() (string, bool, error) {
				f, err := s.next()
				return string(f.Event.Data.Stdout), f.Event.End != nil, err
			}}
		},
	}
}

type starter func(standin.Options) rig

func onBoth(t *testing.T, test func(t *testing.T, start starter)) {
	t.Parallel()
	t.Run("miosa", func(t *testing.T) {
		t.Parallel()
		test(t, func(o standin.Options) rig { _, r := onMIOSA(t, o); return r })
	})
	t.Run("e2b", func(t *testing.T) {
		t.Parallel()
		test(t, func(o standin.Options) rig { _, r := onE2B(t, o); return r })
	})
}

func envd(e *e2b.Server, id string) caller {
	return caller{e.SandboxURL(), []string{
		"E2b-Sandbox-Id", id, "E2b-Sandbox-Port", "49983", "X-Access-Token", e.AccessToken(id), "Content-Type", "application/json",
	}}
}

func bash(script string) string {
	return asJSON(object{"process": object{"cmd": "/bin/bash", "args": []string{"-c", script}}, "stdin": false})
}

func framed(payload string) string {
	return string(binary.BigEndian.AppendUint32([]byte{0}, uint32(len(payload)))) + payload
}

type rpcStream struct{ io.ReadCloser }

func startStream(c caller, method, payload string, headers ...string) rpcStream {
	headers = append(headers, "Content-Type", "application/connect+json")
	return rpcStream{must(c.open(context.Background(), "POST /process.Process/"+method, framed(payload), headers...)).stream}
}

type rpcFrame struct {
	Event struct {
		Start     struct{ PID int }
		Data      struct{ Stdout, Stderr, PTY []byte }
		End       object
		Keepalive object
	}
	Error object
	last  bool
}

func (s rpcStream) next() (f rpcFrame, err error) {
	var head [5]byte
	if _, err := io.ReadFull(s, head[:]); err != nil {
		return f, err
	}
	var payload bytes.Buffer
	if _, err := io.CopyN(&payload, s, int64(binary.BigEndian.Uint32(head[1:]))); err != nil {
		return f, err
	}
	f.last = head[0] == 2
	return f, json.Unmarshal(payload.Bytes(), &f)
}
