package main

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"testing"

	"github.com/google/jsonschema-go/jsonschema"
	"github.com/nats-io/nats.go"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/test/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestCommittedFilesAreCurrent(t *testing.T) {
	files, err := generate()
	check(t, err)
	for name, want := range files {
		if got, _ := os.ReadFile(filepath.Join(apiDir, name)); !bytes.Equal(got, want) {
			t.Errorf("api/%s is stale; run go generate ./api/...", name)
		}
	}
	committed, err := os.ReadDir(filepath.Join(apiDir, "schemas"))
	check(t, err)
	for _, file := range committed {
		if files["schemas/"+file.Name()] == nil {
			t.Errorf("api/schemas/%s is no longer generated; remove it", file.Name())
		}
	}
}

func load[T any](t *testing.T, name string) *T {
	t.Helper()
	content, err := os.ReadFile(filepath.Join(apiDir, name))
	check(t, err)
	value := new(T)
	check(t, json.Unmarshal(content, value))
	return value
}

// channelOf finds a subject's channel in the committed document. Of two that fit, the one with fewer parameters counts.
func channelOf(t *testing.T, subject string) (best string) {
	t.Helper()
	channels := load[document](t, "asyncapi.json").Channels
	for name, c := range channels {
		address := `_INBOX\..*`
		if c.Address != nil {
			address = placeholder.ReplaceAllString(*c.Address, `[^.]+`)
		}
		if regexp.MustCompile("^"+address+"$").MatchString(subject) && (best == "" || len(c.Parameters) < len(channels[best].Parameters)) {
			best = name
		}
	}
	if best == "" {
		t.Fatalf("no channel has the subject %s", subject)
	}
	return best
}

// conforms checks a message against the committed files, as somebody else's tool would.
func conforms(t *testing.T, msg *nats.Msg) error {
	t.Helper()
	name := channelOf(t, msg.Subject)
	p := load[document](t, "asyncapi.json").Channels[name].Messages[name]
	validate := func(s *jsonschema.Schema, instance any) error {
		resolved, err := s.Resolve(nil)
		check(t, err)
		return resolved.Validate(instance)
	}
	var errs []error
	if p.Headers != nil {
		headers := map[string]any{}
		for key := range msg.Header {
			headers[key] = msg.Header.Get(key)
		}
		errs = append(errs, validate(p.Headers, headers))
	}
	if p.Payload != nil {
		var body any
		check(t, json.Unmarshal(msg.Data, &body))
		errs = append(errs, validate(load[jsonschema.Schema](t, p.Payload.To), body))
	}
	return errors.Join(errs...)
}

func TestWrongMessagesFail(t *testing.T) {
	const result = `{"id":"a","op":"exec","ok":%s}`
	for _, c := range []struct{ subject, right, wrong string }{
		{"sandbox.result.a", fmt.Sprintf(result, `true`), fmt.Sprintf(result, `"yes"`)},
		{"sandbox.result.a", fmt.Sprintf(result, `true,"metrics":null,"added_later":1`), fmt.Sprintf(result, `true,"metrics":{}`)},
		{"sandbox.result.a", fmt.Sprintf(result, `true,"cancel":{"status":"cancelled"}`), fmt.Sprintf(result, `true,"cancel":{"status":"done"}`)},
		{"sandbox.result.a", fmt.Sprintf(result, `true,"cost":{"total_micros":1,"by_sandbox":[]}`), fmt.Sprintf(result, `true,"cost":{"total_micros":1.5,"by_sandbox":[]}`)},
		{"sandbox.terminal.a.resize", `{"cols":1,"rows":1}`, `{"cols":0,"rows":1}`},
		{"_INBOX.a", `{"ok":true}`, `{}`},
	} {
		if err := conforms(t, &nats.Msg{Subject: c.subject, Data: []byte(c.right)}); err != nil {
			t.Errorf("%s fails: %v", c.right, err)
		}
		if conforms(t, &nats.Msg{Subject: c.subject, Data: []byte(c.wrong)}) == nil {
			t.Errorf("%s passes", c.wrong)
		}
	}
	for _, subject := range []string{"sandbox.output.a", "sandbox.dead.exec", "sandbox.usage.e2b.a", "sandbox.usage.adjustment.a"} {
		if conforms(t, &nats.Msg{Subject: subject, Data: []byte(`{}`)}) == nil {
			t.Errorf("a message with no headers and no fields passes on %s", subject)
		}
	}
}

func TestSchemasAndConsumerAgreeOnLimits(t *testing.T) {
	for _, c := range []struct {
		op           events.Op
		right, wrong string
	}{
		{events.OpAcquire, `"budget_micros":0`, `"budget_micros":-1`},
		{events.OpAcquire, `"budget_micros":1`, `"budget":1`},
		{events.OpAcquire, `"provider":"e2b"`, `"provider":"E2B"`},
		{events.OpAcquire, `"env":{"_A1":""}`, `"env":{"1A":""}`},
		{events.OpAcquire, `"labels":{"é":"é"}`, `"labels":{"a":"\n"}`},
		{events.OpAcquire, `"workspace":"task-7"`, `"workspace":""`},
		{events.OpAcquire, `"lease_ms":1000`, `"lease_ms":999`},
		{events.OpAcquire, `"tools":["g++","python3.12"]`, `"tools":["-v"]`},
		{events.OpExec, `"command":"a","excerpt_bytes":256`, `"command":"a","excerpt_bytes":255`},
		{events.OpFileWrite, `"path":"a","content_base64":"","mode":"0755"`, `"path":"a","content_base64":"","mode":"758"`},
		{events.OpStatus, `"target_id":"b","wait_ms":60000`, `"target_id":"b","wait_ms":60001`},
		{events.OpPort, `"port":65535`, `"port":65536`},
		{events.OpUsage, `"start_within_ms":86400000`, `"start_within_ms":86400001`},
		{events.OpExec, `"command":"a"`, `"cwd":"a"`},
		{events.OpExec, `"command":"a\n"`, `"command":"a\u0000"`},
		{events.OpExec, `"command":"a","timeout_ms":1`, `"command":"a","timeout_ms":0`},
		{events.OpTerminal, `"run_as":"root"`, `"run_as":"admin"`},
		{events.OpTerminal, `"cols":10000`, `"cols":10001`},
		{events.OpCancel, `"target_id":"A-_9"`, `"target_id":"a.b"`},
		{events.OpFileWrite, `"path":"a","content_base64":""`, `"path":"a","content_base64":"_"`},
		{events.OpFileRead, `"path":"a","length":524288`, `"path":"a","length":524289`},
	} {
		for fields, valid := range map[string]bool{c.right: true, c.wrong: false} {
			body := []byte(`{"id":"a","user_id":"u","session_id":"s",` + fields + `}`)
			_, _, decodeErr := events.DecodeCommand(c.op, body)
			schemaErr := conforms(t, &nats.Msg{Subject: events.CommandSubject(c.op), Data: body})
			if (decodeErr == nil) != valid || (schemaErr == nil) != valid {
				t.Errorf("%s %s: want valid to be %t; the consumer says %v, and the schema %v", c.op, fields, valid, decodeErr, schemaErr)
			}
		}
	}
}
