package e2b_test

import (
	"cmp"
	"context"
	"encoding/hex"
	"encoding/json"
	"net/http"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/providers"
	"github.com/sandmeter/sandmeter/internal/providers/httpcall/scripted"
)

type recordedMessage struct {
	Method, Path, Body string
	Status             int
	Headers            map[string]string
	Frames             []struct{ PrefixHex, Payload string }
}

type exchange struct{ Request, Response recordedMessage }

func load(t *testing.T, name string) []exchange {
	t.Helper()
	var capture struct{ Exchanges []exchange }
	data, err := os.ReadFile(filepath.Join("testdata", "captures", name+".json"))
	if err := cmp.Or(err, json.Unmarshal(data, &capture)); err != nil {
		t.Fatal(err)
	}
	return capture.Exchanges
}

// reply answers byte for byte as envd did.
func (e exchange) reply() reply {
	path, _, _ := strings.Cut(e.Request.Path, "?")
	r := reply{To: e.Request.Method + " " + path, Status: e.Response.Status, Header: http.Header{}, Body: e.Response.Body}
	for name, value := range e.Response.Headers {
		r.Header.Set(name, value)
	}
	for _, frame := range e.Response.Frames {
		prefix, _ := hex.DecodeString(frame.PrefixHex)
		r.Body += string(prefix) + frame.Payload
	}
	return r
}

func sameJSON(t *testing.T, got, want string) {
	t.Helper()
	var a, b any
	if err := cmp.Or(json.Unmarshal([]byte(got), &a), json.Unmarshal([]byte(want), &b)); err != nil || !reflect.DeepEqual(a, b) {
		t.Errorf("sent %s, but envd was sent %s (%v)", got, want, err)
	}
}

func TestRecordedExecs(t *testing.T) {
	t.Parallel()
	for _, test := range []struct {
		capture        string
		exchange, code int
		stdout, stderr string
		want           outcome
	}{
		{"echo", 0, 0, "hello\n", "", outcome{}},
		{"stderr", 0, 0, "out\n", "err\n", outcome{}},
		{"binary-output", 0, 0, "\x00\xff\xfe\xfb\x80€", "", outcome{}},
		{"keepalive", 0, 0, "", "", outcome{}},
		{"nonzero-exit", 0, 3, "", "", outcome{}},
		{"nonzero-exit", 1, 127, "", "/usr/bin/nice: 'no-such-program': No such file or directory\n", outcome{}},
		{"sigterm-trap", 0, 7, "cleaning\ndone\n", "", outcome{}},
		{"kill", 0, 137, "", "", outcome{}},
		{"kill", 3, 143, "", "", outcome{}},
		{"bad-cwd", 0, -1, "", "", refusal(providers.ErrInvalid)},
		{"bad-cwd", 1, -1, "", "", refusal(providers.ErrInvalid)},
		{"timeout", 0, -1, "begun\n", "", scripted.Unclear},
		{"timeout", 4, -1, "", "", scripted.Unclear},
	} {
		t.Run(test.capture, func(t *testing.T) {
			t.Parallel()
			client, _ := setup(t, running, load(t, test.capture)[test.exchange].reply())
			var stdout, stderr strings.Builder
			code, err := client.Exec(t.Context(), "ia", providers.Command{Stdout: &stdout, Stderr: &stderr})
			scripted.Check(t, err, test.want)
			if code != test.code || stdout.String() != test.stdout || stderr.String() != test.stderr {
				t.Errorf("got %d, %q, %q", code, stdout.String(), stderr.String())
			}
		})
	}
}

func TestStartIsSentAsRecorded(t *testing.T) {
	t.Parallel()
	recorded := load(t, "echo")[1]
	client, server := setup(t, running, recorded.reply())
	_, err := client.Exec(t.Context(), "ia", providers.Command{Script: "echo $A $USER $HOME; pwd", Env: map[string]string{"A": "1"}})
	scripted.Check(t, err, outcome{})
	sent := server.Requests()[1]
	// This recording names no folder. The one of a bad folder shows that the field is spelt so.
	sameJSON(t, sent.Content[5:], strings.Replace(recorded.Request.Frames[0].Payload, `"cmd"`, `"cwd":"/","cmd"`, 1))
	for name, want := range recorded.Request.Headers {
		if got := sent.Header.Get(name); got != want {
			t.Errorf("%s is %q, want %q", name, got, want)
		}
	}
}

func TestRecordedTerminal(t *testing.T) {
	t.Parallel()
	recorded := load(t, "pty-resize")
	client, server := setup(t, running, recorded[0].reply(), recorded[1].reply(), recorded[2].reply())
	opening, cancel := context.WithCancel(t.Context())
	terminal, err := client.OpenTerminal(opening, "ia", providers.TerminalSpec{})
	cancel()
	if err != nil {
		t.Fatal(err)
	}
	ctx := t.Context()
	scripted.Check(t, terminal.Input(ctx, []byte("stty size\n")), outcome{})
	scripted.Check(t, terminal.Resize(ctx, events.TerminalSize{Cols: 120, Rows: 40}), outcome{})
	var output strings.Builder
	if code, err := terminal.Stream(ctx, &output); code != 4 || err != nil || !strings.Contains(output.String(), "stty size\r\n40 120\r\n") {
		t.Errorf("got %d, %v, %q", code, err, output.String())
	}
	// The pid may be another process's by now, so nothing is sent.
	scripted.Check(t, terminal.Close(ctx), outcome{})
	for i := 1; i <= 2; i++ {
		sameJSON(t, server.Requests()[i+1].Content, recorded[i].Request.Body)
	}
}

func TestCloseKillsTheTerminal(t *testing.T) {
	t.Parallel()
	recorded := load(t, "kill")
	unreachable := failure(502, "", "The sandbox was not found")
	for name, replies := range map[string][]reply{
		"killed":        {recorded[1].reply()},
		"already ended": {recorded[2].reply()},
		"sandbox gone":  {unreachable, failure(404, "", "")},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			client, server := setup(t, append([]reply{running, recorded[0].reply(), unreachable, running}, replies...)...)
			terminal, err := client.OpenTerminal(t.Context(), "ia", providers.TerminalSpec{})
			if err != nil {
				t.Fatal(err)
			}
			for _, want := range []outcome{refusal(providers.ErrNotRunning), {}, {}} {
				scripted.Check(t, terminal.Close(t.Context()), want)
			}
			sameJSON(t, server.Requests()[4].Content, recorded[1].Request.Body)
		})
	}
}

func TestRecordedUpload(t *testing.T) {
	t.Parallel()
	recorded := load(t, "files")[2]
	client, server := setup(t, running, recorded.reply())
	scripted.Check(t, client.Upload(t.Context(), "ia", "/home/user/note.txt", []byte("hello world\n")), outcome{})
	sent := server.Requests()[1]
	_, boundary, _ := strings.Cut(sent.Header.Get("Content-Type"), "multipart/form-data; boundary=")
	form := strings.NewReplacer(boundary, "B", `filename="file"`, `filename="note.txt"`).Replace(sent.Content)
	if sent.URL.String() != recorded.Request.Path || form != recorded.Request.Body {
		t.Errorf("sent %q to %s", form, sent.URL)
	}
}
