package events_test

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"
	"unicode"

	"github.com/sandmeter/sandmeter/internal/events"
)

func inSession(fields string) string {
	return `{"id":"c","user_id":"u","session_id":"s"` + fields + `}`
}

type commandCase struct {
	op         events.Op
	body, want string
}

var acceptedCommands = []commandCase{
	{op: events.OpAcquire, body: inSession(`,"provider":"e2b","keep_workspace":true,"budget_micros":0,"env":{"A":"\n<"},"labels":{"é":""},"flag_properties":{"a":[1, null]}`)},
	{op: events.OpExec, body: inSession(`,"command":"echo \ud83d\ude00 \\ud800","cwd":"a b","timeout_ms":86400000,"background":true,"run_as":"root","expect_sandbox":"e2b:a"`)},
	{op: events.OpExec, body: "\ufeff " + inSession(`,"command":"a","cwd":null,"timeout_ms":null`) + "\r\n"},
	{op: events.OpCancel, body: `{"id":"c","user_id":"auth0|42","target_id":"d"}`},
	{op: events.OpUsage, body: inSession(`,"start_within_ms":1`)},
	{op: events.OpRelease, body: inSession(``)},
	{op: events.OpTerminate, body: `{"id":"c","user_id":"u"}`},
	{op: events.OpFileWrite, body: inSession(`,"path":"a","content_base64":"","offset":0`)},
	{op: events.OpFileRead, body: inSession(`,"path":"a","offset":9,"length":0`)},
	{op: events.OpFileList, body: inSession(`,"path":"."`)},
	{op: events.OpFileRemove, body: inSession(`,"path":"/a"`)},
	{op: events.OpMetrics, body: inSession(``)},
	{op: events.OpTerminal, body: inSession(`,"cols":1,"rows":10000`)},
	{op: events.OpAdopt, body: `{"id":"c","user_id":"u","provider":"miosa","sandbox_id":"a-b"}`},
	{op: events.OpAcquire, body: inSession(`,"workspace":"task-7","fresh":true,"lease_ms":1000,"tools":["g++","python3.12"]`)},
	{op: events.OpExec, body: inSession(`,"command":"cat","stdin_base64":"AP8=","excerpt_bytes":256`)},
	{op: events.OpFileWrite, body: inSession(`,"path":"a","content_base64":"","mode":"4755"`)},
	{op: events.OpUsage, body: `{"id":"c","user_id":"u"}`},
	{op: events.OpTerminate, body: `{"id":"c","user_id":"u","workspace":"w"}`},
	{op: events.OpStatus, body: `{"id":"c","user_id":"u","target_id":"d","wait_ms":0}`},
	{op: events.OpList, body: `{"id":"c","user_id":"u"}`},
	{op: events.OpPort, body: inSession(`,"port":3000`)},
	{op: events.OpCheckpoint, body: inSession(``)},
	{op: events.OpSetLimit, body: `{"id":"c","user_id":"u","monthly_micros":null}`},
	{op: events.OpSetLimit, body: `{"id":"c","user_id":"u","monthly_micros":0}`},
}

var refusedCommands = []commandCase{
	{events.OpUsage, ``, "one JSON object"},
	{events.OpUsage, `[]`, "one JSON object"},
	{events.OpUsage, `{"id":"c"`, "one JSON object"},
	{events.OpUsage, inSession(``) + `{}`, "something follows it"},
	{"reboot", inSession(``), `unknown op "reboot"`},
	{events.OpAcquire, inSession(`,"budget":5`), `unknown field "budget"`},
	{events.OpAcquire, inSession(`,"Budget_Micros":5`), `unknown field "Budget_Micros"`},
	{events.OpUsage, inSession(`,"user_id":"v"`), "user_id is given twice"},
	{events.OpUsage, `{"id":"a.b","user_id":"u","session_id":"s"}`, "id must be"},
	{events.OpUsage, `{"id":"c","user_id":"a\nb","session_id":"s"}`, "user_id must be"},
	{events.OpUsage, "{\"id\":\"c\",\"user_id\":\"\xff\",\"session_id\":\"s\"}", "user_id is not valid UTF-8"},
	{events.OpUsage, `{"id":"c","user_id":"\ud800","session_id":"s"}`, "user_id is not valid UTF-8"},
	{events.OpRelease, `{"id":"c","user_id":"u"}`, "session_id must be"},
	{events.OpUsage, `{"id":"c","user_id":"u","session_id":""}`, "session_id must be"},
	{events.OpAcquire, inSession(`,"workspace":"a/b"`), "workspace must be"},
	{events.OpAcquire, inSession(`,"workspace":""`), "workspace must be"},
	{events.OpAcquire, inSession(`,"fresh":true,"keep_workspace":true`), "fresh asks for a new sandbox"},
	{events.OpAcquire, inSession(`,"lease_ms":86400001`), "lease_ms must be 1000 to 86400000"},
	{events.OpAcquire, inSession(`,"tools":"git"`), "tools must be an array of strings"},
	{events.OpAcquire, inSession(`,"tools":["a; b"]`), "tools must be program names"},
	{events.OpAcquire, inSession(`,"tools":[` + strings.Repeat(`"a",`, events.MaxTools) + `"a"]`), "tools must have at most 32"},
	{events.OpExec, inSession(`,"command":"a","stdin_base64":"` + strings.Repeat("AAAA", events.MaxStdinBytes/3+1) + `"`), "stdin_base64 must hold at most"},
	{events.OpExec, inSession(`,"command":"a","excerpt_bytes":0`), "excerpt_bytes must be 256 to 65536"},
	{events.OpFileWrite, inSession(`,"path":"a","content_base64":"","mode":755`), "mode must be a string"},
	{events.OpFileWrite, inSession(`,"path":"a","content_base64":"","mode":"u+x"`), "mode must be up to four octal digits"},
	{events.OpTerminate, `{"id":"c","user_id":"u","workspace":null}`, "workspace must be"},
	{events.OpTerminate, `{"id":"c","user_id":"u","workspace":""}`, "workspace must be"},
	{events.OpStatus, `{"id":"c","user_id":"u"}`, "target_id must be"},
	{events.OpStatus, `{"id":"c","user_id":"u","target_id":"d","wait_ms":-1}`, "wait_ms must be 0 to 60000"},
	{events.OpPort, inSession(``), "port must be 1 to 65535"},
	{events.OpSetLimit, `{"id":"c","user_id":"u"}`, "monthly_micros is required"},
	{events.OpSetLimit, `{"id":"c","user_id":"u","monthly_micros":-1}`, "monthly_micros must be 0 or more"},
	{events.OpAcquire, inSession(`,"budget_micros":1.5`), "budget_micros must be a whole number"},
	{events.OpAcquire, inSession(`,"budget_micros":9223372036854775808`), "budget_micros must be a whole number"},
	{events.OpAcquire, inSession(`,"budget_micros":-1`), "budget_micros must be 0 or more"},
	{events.OpAcquire, inSession(`,"provider":"E2B"`), "provider must be a name in lower case"},
	{events.OpAcquire, inSession(`,"env":{"A":1}`), "env must be an object of strings"},
	{events.OpAcquire, inSession(`,"env":{"A=b":""}`), `env names must be letters, digits and _, and not start with a digit; see "A"`},
	{events.OpAcquire, inSession(`,"env":{"A":"` + strings.Repeat("a", events.MaxEnvBytes) + `"}`), "env must be at most"},
	{events.OpAcquire, inSession(`,"labels":{"":"a"}`), "labels need a key"},
	{events.OpExec, inSession(``), "command is required"},
	{events.OpExec, inSession(`,"command":"a\u0000"`), "command must be UTF-8 text without a NUL"},
	{events.OpExec, inSession(`,"command":"rm \udc80"`), "command is not valid UTF-8"},
	{events.OpExec, inSession(`,"command":"a","timeout_ms":-5,"run_as":"x"`), "timeout_ms must be 1 to 86400000, got -5; run_as must be"},
	{events.OpCancel, `{"id":"c","user_id":"u","target_id":"c"}`, "another command"},
	{events.OpTerminate, `{"id":"c","user_id":"u","session_id":""}`, "session_id must be"},
	{events.OpExec, inSession(`,"command":"a","expect_sandbox":""`), "expect_sandbox must be"},
	{events.OpTerminate, `{"id":"c","user_id":"u","session_id":null}`, "session_id must be"},
	{events.OpFileWrite, inSession(`,"path":"a"`), "content_base64 is required"},
	{events.OpFileWrite, inSession(`,"path":"a","content_base64":"a"`), "content_base64 must be a string"},
	{events.OpFileWrite, inSession(`,"path":"a","content_base64":[1]`), "content_base64 must be a string"},
	{events.OpFileRead, inSession(`,"path":"a","length":524289`), "length must be 0 to 524288"},
	{events.OpTerminal, inSession(`,"cols":0`), "cols must be 1 to 10000"},
}

func TestCommandsAccepted(t *testing.T) {
	for _, c := range acceptedCommands {
		command, origin, err := events.DecodeCommand(c.op, []byte(c.body))
		if err != nil || command.Op() != c.op || origin.ID != "c" || origin.SessionID != command.Session() {
			t.Errorf("%s %s: %+v from %+v, %v", c.op, c.body, command, origin, err)
		}
	}
}

func TestCommandsRefusedByName(t *testing.T) {
	for _, c := range refusedCommands {
		_, _, err := events.DecodeCommand(c.op, []byte(c.body))
		if !errors.Is(err, &events.Error{Code: events.CodeInvalidCommand}) || !strings.Contains(err.Error(), c.want) {
			t.Errorf("%s %.100s: got %v, want %q", c.op, c.body, err, c.want)
		}
	}
}

func TestRefusedCommandKeepsWhatIsUsableOfItsOrigin(t *testing.T) {
	_, origin, _ := events.DecodeCommand("reboot", []byte(`{"id":"c","user_id":"\ud800","session_id":"a b"}`))
	if origin != (events.Origin{ID: "c"}) {
		t.Errorf("got %+v", origin)
	}
}

// The journal holds digests of these forms, so a change to one would make a repeat look like another command.
func TestCanonicalFormsOfTheFirstReleaseStay(t *testing.T) {
	for op, body := range map[events.Op]string{
		events.OpAcquire:   inSession(`,"provider":"e2b","keep_workspace":true,"budget_micros":0,"env":{"A":"b"},"labels":{"a":"b"},"flag_properties":{"a":1}`),
		events.OpExec:      inSession(`,"expect_sandbox":"e2b:a","command":"a","cwd":"b","env":{"A":"b"},"timeout_ms":1,"run_as":"root","background":true`),
		events.OpUsage:     `{"id":"c","user_id":"u","start_within_ms":1,"session_id":"s"}`,
		events.OpTerminate: inSession(``),
		events.OpFileWrite: inSession(`,"path":"a","content_base64":"","offset":0`),
	} {
		command, _, err := events.DecodeCommand(op, []byte(body))
		if got, _ := events.Marshal(command); err != nil || string(got) != body {
			t.Errorf("%s became %s, %v", body, got, err)
		}
	}
}

func TestEmptyCollectionsAreNotNull(t *testing.T) {
	got, err := events.Marshal(events.Result{List: &events.Listing{}, Port: &events.PortResult{}, Sandbox: &events.Sandbox{Restored: &events.Restored{}}})
	if err != nil || bytes.Contains(got, []byte("null")) {
		t.Errorf("got %s, %v", got, err)
	}
}

func TestCommandDefaults(t *testing.T) {
	exec, terminal := &events.Exec{}, &events.Terminal{}
	if exec.Timeout() != 10*time.Minute || exec.StartWithin() != 5*time.Minute ||
		terminal.Timeout() != time.Hour || terminal.Size() != (events.TerminalSize{Cols: 80, Rows: 24}) {
		t.Error("a documented default has changed")
	}
}

func FuzzDecodeCommand(f *testing.F) {
	for _, c := range append(acceptedCommands, refusedCommands...) {
		if len(c.body) < 1000 {
			f.Add(string(c.op), []byte(c.body))
		}
	}
	f.Fuzz(func(t *testing.T, op string, body []byte) {
		command, origin, err := events.DecodeCommand(events.Op(op), body)
		if origin.ID != "" && !events.ValidID(origin.ID) {
			t.Fatalf("the ID %q is not safe in a subject", origin.ID)
		}
		if err != nil {
			if !errors.Is(err, &events.Error{Code: events.CodeInvalidCommand}) || strings.ContainsFunc(err.Error(), unicode.IsControl) {
				t.Fatalf("refused with %q", err)
			}
			return
		}
		if head := command.Head(); origin != (events.Origin{ID: head.ID, UserID: head.UserID, SessionID: command.Session()}) {
			t.Fatalf("%+v comes from %+v", command, origin)
		}
		first, err := events.Marshal(command)
		if err != nil {
			t.Fatal(err)
		}
		again, _, err := events.DecodeCommand(events.Op(op), first)
		if err != nil {
			t.Fatalf("%s is refused: %v", first, err)
		}
		if second, _ := events.Marshal(again); !bytes.Equal(first, second) {
			t.Fatalf("%s became %s", first, second)
		}
	})
}

// Refusals reach logs and headers. The secret stands where a command line or an env value does, amid any JSON.
func FuzzRefusalsHoldNoSecret(f *testing.F) {
	const secret = "hunter2"
	for _, around := range [][2]string{{`"`, `"`}, {`"`, `\u0000"`}, {`"`, "\xff\""}, {`["`, `"]`}, {`{"a":"`, `"}`}, {``, ``}, {`"`, ``}, {`"\x`, `"`}} {
		f.Add(around[0], around[1])
	}
	f.Fuzz(func(t *testing.T, before, after string) {
		value := before + secret + after
		// Text that closes its value and opens another field is no longer a command line.
		if !json.Valid([]byte(value)) && strings.ContainsAny(before, ",}") || strings.Contains(before+after, secret) {
			return
		}
		for _, fields := range []string{`,"command":%s`, `,"command":%s,"timeout_ms":0`, `,"comand":%s`, `,"env":{"A":%s}`, `,"env":{"1":%s}`, `,"command":"a","command":%s`} {
			if _, _, err := events.DecodeCommand(events.OpExec, []byte(inSession(fmt.Sprintf(fields, value)))); err != nil && strings.Contains(err.Error(), secret) {
				t.Fatalf("the refusal holds the secret: %v", err)
			}
		}
	})
}
