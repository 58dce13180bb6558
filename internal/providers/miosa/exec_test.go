package miosa_test

import (
	"encoding/json"
	"errors"
	"io"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/sandmeter/sandmeter/internal/providers"
	"github.com/sandmeter/sandmeter/internal/providers/httpcall/scripted"
)

func event(name, data string) string { return "event: " + name + "\ndata: " + data + "\n\n" }

var exit7 = event("exit", `{"exit_code":7}`)

type sentExec struct {
	Command string
	Env     map[string]string
	Timeout int
}

func sentExecs(t *testing.T, server *scripted.Server) (sent []sentExec) {
	t.Helper()
	for _, request := range server.Requests() {
		var body sentExec
		if err := json.Unmarshal([]byte(request.Content), &body); err != nil {
			t.Fatal(err)
		}
		sent = append(sent, body)
	}
	return sent
}

func TestExecStreams(t *testing.T) {
	t.Parallel()
	long := strings.Repeat("x", 100_000)
	for name, test := range map[string]struct {
		stream, stdout, stderr string
		known                  bool
	}{
		"every key": {event("stdout", `{"line":"a"}`) + ": running\n\n" + event("stdout", `{"text":"b\r\n"}`) +
			event("stderr", `{"data":"c","line":"no"}`) + exit7, "ab\r\n", "c", true},
		"output events":   {event("output", `{"line":"a","stream":"stdout"}`) + event("output", `{"line":"b","stream":"stderr"}`) + exit7, "a", "b", true},
		"CRLF":            {strings.ReplaceAll(event("stdout", `{"line":"a"}`)+exit7, "\n", "\r\n"), "a", "", true},
		"long line":       {event("stdout", `{"line":"`+long+`"}`) + event("new", "?") + exit7, long, "", true},
		"no last newline": {strings.TrimSpace(exit7), "", "", true},
		"no exit":         {event("stdout", `{"line":"a"}`), "a", "", false},
		"cut exit":        {"event: exit\ndata: {\"exit_code\":1", "", "", false},
		"empty exit":      {event("exit", `{"exit_code":null}`), "", "", false},
		"timed out":       {event("exit", `{"exit_code":-1,"timed_out":true}`), "", "", false},
		"broke":           {event("exit", `{"exit_code":-2,"error":{"code":"X","message":"s3cr3t","retryable":true}}`), "", "", false},
		"error event":     {event("error", `{"error":{"code":"SANDBOX_NOT_RUNNING","message":"s3cr3t"}}`), "", "", false},
		"timeout event":   {event("timeout", `{"timeout_seconds":1}`) + exit7, "", "", false},
		"lost output":     {event("stdout", "s3cr3t") + exit7, "", "", false},
		"endless line":    {"data: " + strings.Repeat("x", 9<<20) + "\n\n" + exit7, "", "", false},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			client, _ := setup(t, reply{To: "POST /sandboxes/a/exec/stream", Body: test.stream})
			var stdout, stderr strings.Builder
			code, err := client.Exec(t.Context(), "a", providers.Command{Stdout: &stdout, Stderr: &stderr})
			wantCode, want := -1, scripted.Unclear
			if test.known {
				wantCode, want = 7, outcome{}
			}
			scripted.Check(t, err, want)
			if code != wantCode || stdout.String() != test.stdout || stderr.String() != test.stderr {
				t.Errorf("got %d, %.40q, %q", code, stdout.String(), stderr.String())
			}
		})
	}
}

func TestExecGivesAWritersOwnError(t *testing.T) {
	t.Parallel()
	client, _ := setup(t, reply{Body: event("stdout", `{"line":"a"}`) + exit7})
	reader, closed := io.Pipe()
	_ = reader.Close()
	if _, err := client.Exec(t.Context(), "a", providers.Command{Stdout: closed}); !errors.Is(err, io.ErrClosedPipe) {
		t.Errorf("got %v", err)
	}
}

func TestExecLearnsTheShorterMaximumTimeout(t *testing.T) {
	t.Parallel()
	invalid := coded(400, "INVALID_TIMEOUT")
	client, server := setup(t, invalid, invalid, invalid, reply{Body: exit7}, reply{Body: exit7})
	for _, want := range []outcome{refusal(providers.ErrInvalid), {}, {}} {
		_, err := client.Exec(t.Context(), "a", providers.Command{Timeout: 48 * time.Hour})
		scripted.Check(t, err, want)
	}
	var timeouts []int
	for _, sent := range sentExecs(t, server) {
		timeouts = append(timeouts, sent.Timeout)
	}
	if want := []int{86400, 300, 86400, 300, 300}; !slices.Equal(timeouts, want) {
		t.Errorf("sent timeouts %v, want %v", timeouts, want)
	}
}

func TestScriptReachesBashUnchanged(t *testing.T) {
	t.Parallel()
	for _, text := range []string{"a'b\"c $(false) `false` \\ \r\n!é", strings.Repeat("'", 100<<10)} {
		client, server := setup(t, reply{Body: exit7})
		script := "cat <<'END'\n" + text + "\nEND\necho \"$A${SANDMETER_SCRIPT-}\""
		if _, err := client.Exec(t.Context(), "a", providers.Command{Script: script, Env: map[string]string{"A": "$(b)'"}}); err != nil {
			t.Fatal(err)
		}
		sent := sentExecs(t, server)[0]
		shell := exec.CommandContext(t.Context(), "/bin/sh", "-c", sent.Command)
		shell.Env = []string{"PATH=" + os.Getenv("PATH")}
		for name, value := range sent.Env {
			shell.Env = append(shell.Env, name+"="+value)
		}
		if out, err := shell.Output(); err != nil || string(out) != text+"\n$(b)'\n" {
			t.Errorf("got %.60q, %v", out, err)
		}
	}
}

func TestExecRefusesWhatJSONWouldAlter(t *testing.T) {
	t.Parallel()
	client, _ := setup(t)
	for _, command := range []providers.Command{{Script: "\xff"}, {Script: "a\x00"}, {Env: map[string]string{"A": "\xff"}}, {Env: map[string]string{"A=": ""}}} {
		_, err := client.Exec(t.Context(), "a", command)
		scripted.Check(t, err, refusal(providers.ErrInvalid))
	}
}
