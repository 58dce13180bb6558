package e2e

import (
	"context"
	"strings"
	"testing"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/test/testenv"
	"github.com/sandmeter/sandmeter/internal/test/testenv/rig"
)

func (w *world) waitQueueEmpty() {
	w.t.Helper()
	testenv.Eventually(w.t, "the queue to be empty", func() bool {
		stream, err := w.JS.Stream(context.Background(), events.StreamCommands)
		return err == nil && stream.CachedInfo().State.Msgs == 0
	})
}

func TestBadCommandGetsAResultThatNamesTheField(t *testing.T) {
	w := setup(t)
	for id, c := range map[string]struct {
		op           events.Op
		fields, want string
	}{
		"op":       {"reboot", `"session_id":"s"`, "reboot"},
		"deep":     {"exec.now", `"session_id":"s"`, "exec.now"},
		"star":     {"*", `"session_id":"s"`, "unknown op"},
		"field":    {"acquire", `"session_id":"s","budget":5`, `"budget"`},
		"type":     {"exec", `"session_id":"s","command":"true","timeout_ms":"5"`, "timeout_ms"},
		"range":    {"exec", `"session_id":"s","command":"true","timeout_ms":-5`, "timeout_ms must be 1 to 86400000, got -5"},
		"session":  {"usage", `"session_id":"a.b"`, "session_id"},
		"blank":    {"terminate", `"session_id":""`, "session_id"},
		"too-long": {"exec", `"session_id":"s","command":"` + strings.Repeat("x", events.MaxCommandBytes+1) + `"`, "command"},
	} {
		w.Publish(c.op, []byte(`{"id":"`+id+`","user_id":"u",`+c.fields+`}`))
		result := w.Result(id)
		if w.refused(result, events.CodeInvalidCommand); !strings.Contains(result.Error.Message, c.want) {
			t.Errorf("%s: the message %q does not name %s", id, result.Error.Message, c.want)
		}
	}
	w.Publish(events.OpList, []byte(`{"id":"field","user_id":"u"}`))
	w.waitQueueEmpty()
	for op, want := range map[string]string{"reboot": "unknown_op", "acquire": "invalid_command", "list": "id_in_use"} {
		equal(t, "the dead letter's code for "+op, w.Messages(events.StreamDead, events.DeadPrefix+op)[0].Header.Get("Sandmeter-Code"), want)
	}
}

func TestCommandWithoutAUsableIDIsADeadLetter(t *testing.T) {
	w := setup(t)
	bodies := []string{"", "{", "[]", `{"id":"a b"}`, `{"id":7}`, "\xff\x00", strings.Repeat("x", 1<<20)}
	for _, body := range bodies {
		w.Publish(events.OpExec, []byte(body))
	}
	w.waitQueueEmpty()
	letters := w.Messages(events.StreamDead, "sandbox.dead.exec")
	equal(t, "dead letters", len(letters), len(bodies))
	for _, letter := range letters {
		equal(t, "the code", letter.Header.Get("Sandmeter-Code"), "no_id")
		if letter.Header.Get(events.HeaderReason) == "" || (len(letter.Data) > 100) != (letter.Header.Get(events.HeaderTruncated) == "1048576") {
			t.Errorf("a letter of %d bytes has the headers %v", len(letter.Data), letter.Header)
		}
	}
	equal(t, "results", len(w.Messages(events.StreamResults, "sandbox.result.*")), 0)
}

func TestAnotherUsersSessionIsNotFound(t *testing.T) {
	w := setup(t)
	w.OK(s1.Acquire(""))
	terminate := other.TerminateAll()
	terminate.SessionID = &s1.ID
	for _, c := range []events.Command{other.Exec("true"), other.Usage(), other.Release(), terminate, &events.Metrics{InSandbox: other.Box()}, &events.Terminal{InSandbox: other.Box()}} {
		result := w.Do(c)
		if w.refused(result, events.CodeSessionNotFound); result.Sandbox != nil || result.Cost != nil {
			t.Fatalf("%s told of %+v", c.Op(), result.Sandbox)
		}
	}
}

func TestCommandThatWaitedTooLongExpires(t *testing.T) {
	w := setup(t)
	w.OK(s1.Acquire(""))
	w.OK(s2.Acquire(""))
	w.consumer.Kill()
	exec, release := s1.Exec("touch ran"), s2.Release()
	exec.StartWithinMS, release.StartWithinMS = new(int64(1)), new(int64(1))
	w.Send(exec)
	w.Send(release)
	w.Consumer()
	w.refused(w.Result(exec.ID), events.CodeExpired)
	equal(t, "the release", w.Result(release.ID).OK, true)
	equal(t, "what ran", w.OK(s1.Exec("ls")).Exec.Stdout, "")
}

func TestBadSettingsStopStartUpByName(t *testing.T) {
	t.Parallel()
	r := rig.New(t, rig.Options{})
	for want, env := range map[string][]string{
		"CLOUD_SANDBOX_PROVIDER": {"CLOUD_SANDBOX_PROVIDER=modal"},
		"METER_INTERVAL":         {"METER_INTERVAL=10ms"},
		"RATES_FILE":             {"RATES_FILE=" + t.TempDir() + "/none.json"},
		"MIOSA_RATE_LIMIT":       {"MIOSA_RATE_LIMIT=0"},
		"E2B_API_KEY":            {"E2B_API_KEY=", "MIOSA_API_KEY="},
	} {
		if c := r.StartConsumer(env...); c.Wait() == 0 || !strings.Contains(c.Output(), want) {
			t.Errorf("with %v it printed %q", env, c.Output())
		}
	}
}
