package standin_test

import (
	"context"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/sandmeter/sandmeter/internal/stack/standin"
	"github.com/sandmeter/sandmeter/internal/stack/standin/e2b"
	"github.com/sandmeter/sandmeter/internal/stack/standin/miosa"
)

func TestASkewedClockMovesTheDateAndEveryStatedTime(t *testing.T) {
	onBoth(t, func(t *testing.T, start starter) {
		r := start(standin.Options{})
		r.set(func(s *standin.Switches) { s.ClockSkew = -time.Hour })
		id := r.seed()
		got := r.do("GET /sandboxes/"+id, "")
		equal(t, time.Until(must(http.ParseTime(got.header.Get("Date")))).Round(time.Hour), -time.Hour)
		contains(t, got.body, r.truth(id).Created.Add(-time.Hour).UTC().Format(time.RFC3339Nano))
		equal(t, must(r.exec(id, "echo hi").all()), "hi\n")
	})
}

func TestAGivenReplyComesBeforeOrAfterDelivery(t *testing.T) {
	t.Parallel()
	m, r := onMIOSA(t, standin.Options{})
	id := r.seed()
	for _, delivered := range []bool{false, true} {
		m.SetFault(func(standin.Request) standin.Fault {
			return standin.Fault{Status: 418, Body: "tea", LoseReply: delivered}
		})
		got := r.do("POST /sandboxes/"+id+"/exec/stream", `{"command":"touch ran"}`)
		equal(t, []any{got.status, got.body, len(r.truth(id).Accounts) > 0}, []any{418, "tea", delivered})
	}
	eventually(t, "it has run", func() bool { return r.has(id, "ran") })
}

func TestE2BGoesBackToItsLastSnapshot(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		lose     func(e *e2b.Server, r rig, id string)
		startRun int
	}{
		"lost host": {func(e *e2b.Server, _ rig, id string) { check(e.LoseHost(id)) }, 0},
		"failed pause": {func(e *e2b.Server, r rig, id string) {
			e.Set(func(s *e2b.Switches) { s.PauseFails = true })
			r.do("POST /sandboxes/"+id+"/pause", "{}")
		}, 1},
		"abandoned pause": {func(e *e2b.Server, r rig, id string) {
			e.Set(func(s *e2b.Switches) { s.HangUpFailsPause, s.PauseDelay, s.DropEvents = true, time.Hour, true })
			ctx, hangUp := context.WithCancel(context.Background())
			defer hangUp()
			go func() { _, _ = r.try(ctx, "POST /sandboxes/"+id+"/pause", "{}") }()
			eventually(t, "it is pausing", func() bool { return r.truth(id).State == standin.StatePausing })
		}, 1},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			e, r := onE2B(t, standin.Options{})
			e.Set(func(s *e2b.Switches) { s.KeepSnapshots = true })
			id, neverPaused := r.seed(), r.seed()
			must(r.exec(id, `echo old >f; mkdir "$SANDMETER_SPOOL"`).all())
			check(r.Pause(id))
			check(r.Wake(id))
			must(r.exec(id, `echo new >f; touch g "$SANDMETER_SPOOL/claim"`).all())
			c.lose(e, r, id)
			eventually(t, "it has gone back", func() bool { return r.truth(id).RollBacks == 1 })

			shown, runs := r.do("GET /sandboxes/"+id, ""), r.truth(id).Runs
			at := func(key string) time.Time { return must(time.Parse(time.RFC3339Nano, shown.at(key))) }
			equal(t, shown.at("state"), "paused")
			equal(t, at("endAt").Sub(runs[0].To).Abs() < time.Microsecond, true)
			equal(t, at("startedAt").Before(at("endAt")), c.startRun == 0)
			equal(t, r.do("GET /events/sandboxes/"+id, "").at("0.type"), "sandbox.lifecycle.resumed")
			check(r.Wake(id))
			equal(t, must(r.exec(id, `cat f; ls; ls "$SANDMETER_SPOOL"`).all()), "old\nf\n")

			c.lose(e, r, neverPaused)
			eventually(t, "it is gone", func() bool { return r.do("GET /sandboxes/"+neverPaused, "").status == 404 })
		})
	}
}

func TestE2BStartsNothingWithoutItsFolder(t *testing.T) {
	t.Parallel()
	e, r := onE2B(t, standin.Options{})
	e.Set(func(s *e2b.Switches) { s.Workdir = "app" })
	id := r.do(r.create, r.createBody).at("sandboxID")
	equal(t, must(r.exec(id, "basename $PWD").all()), "app\n")
	check(os.Remove(filepath.Join(r.Home(id), "app")))
	s := startStream(envd(e, id), "Start", bash("true"))
	defer s.Close()
	equal(t, must(s.next()).Error["code"], "invalid_argument")
}

func TestE2BPausesAtTheLongestRun(t *testing.T) {
	t.Parallel()
	e, r := onE2B(t, standin.Options{})
	e.Set(func(s *e2b.Switches) { s.PauseRunsAt = 50 * time.Millisecond })
	id := r.do(r.create, `{"templateID":"base","autoPause":true,"timeout":3600}`).at("sandboxID")
	r.do("POST /sandboxes/"+id+"/timeout", `{"timeout":3600}`)
	eventually(t, "it pauses", func() bool { return r.truth(id).State == standin.StatePaused })
}

func TestE2BTerminalCanBelongToRoot(t *testing.T) {
	t.Parallel()
	e, r := onE2B(t, standin.Options{})
	e.Set(func(s *e2b.Switches) { s.RootOwnsTerminal = true })
	s := startStream(envd(e, r.seed()), "Start", `{"process":{"cmd":"/bin/bash","args":["-c","echo x >/dev/stderr"]},"pty":{"size":{"cols":80,"rows":24}}}`)
	defer s.Close()
	var shown strings.Builder
	for f := must(s.next()); !f.last; f = must(s.next()) {
		shown.Write(f.Event.Data.PTY)
	}
	contains(t, shown.String(), "Permission denied")
}

func TestMIOSARestartMendsOnlyACrashedAgent(t *testing.T) {
	t.Parallel()
	m, r := onMIOSA(t, standin.Options{})
	id := r.seed()
	r.letGo(id)
	for want, damage := range map[int]func(string) error{200: m.CrashAgent, 502: m.BreakAgent} {
		check(damage(id))
		equal(t, r.do("POST /sandboxes/"+id+"/exec", `{"command":"true"}`).status, 502)
		equal(t, r.do("POST /sandboxes/"+id+"/restart", "{}").at("ready"), "true")
		equal(t, r.do("POST /sandboxes/"+id+"/exec", `{"command":"true"}`).status, want)
	}
	equal(t, r.has(id, "go"), true)
}

func TestMIOSAMayDropOrCapEnv(t *testing.T) {
	t.Parallel()
	m, r := onMIOSA(t, standin.Options{})
	id := r.seed()
	for want, switches := range map[string]miosa.Switches{
		`"stdout":"[abcd]`: {}, `"stdout":"[]`: {DropEnv: true}, "INVALID_ENV": {MaxEnvValue: 3}, `"stdout":"[abc]`: {MaxEnvValue: 3, CutEnvValues: true},
	} {
		m.Set(func(s *miosa.Switches) { *s = switches })
		got := r.do("POST /sandboxes/"+id+"/exec", `{"command":"echo \"[$A]\"","env":{"A":"abcd"}}`).body
		equal(t, strings.Contains(got, want), true)
	}
}
