package main

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"testing"

	"github.com/nats-io/nats.go"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/test/testenv"
	"github.com/sandmeter/sandmeter/internal/test/testenv/rig"
)

func TestRealMessagesConform(t *testing.T) {
	t.Parallel()
	r := rig.New(t, rig.Options{})
	r.Consumer()
	r.Settler()
	// Something for finance to accept. It is sent before anything is watched.
	_, err := r.JS.Publish(t.Context(), events.UsagePrefix+"e2b.garbled", []byte("{"))
	check(t, err)
	traffic := r.Watch("sandbox.>")
	s := rig.Session{UserID: "auth0|42", ID: "s"}
	useEveryOp(t, r, s)
	seen := useTerminal(t, r, s)
	sandbox := r.OK(s.Release()).Sandbox
	r.OK(s.TerminateAll())
	if r.Do(s.Exec("true")).OK {
		t.Fatal("a released session ran a command")
	}
	testenv.Eventually(t, "the last reading", func() bool {
		all := r.Readings(sandbox.Provider, sandbox.ID)
		return len(all) > 0 && all[len(all)-1].State == events.StateDestroyed
	})
	useFinance(t, r, s.UserID)
	const refused = `{"id":"bad"}`
	r.Publish(events.OpExec, []byte(refused))
	r.Result("bad")

	check(t, r.JS.Conn().FlushTimeout(testenv.Patience))
	for waiting, _, _ := traffic.Pending(); waiting > 0; waiting-- {
		msg, err := traffic.NextMsg(testenv.Patience)
		check(t, err)
		seen = append(seen, msg)
	}
	unused := load[document](t, "asyncapi.json").Channels
	for _, msg := range seen {
		delete(unused, channelOf(t, msg.Subject))
		wrong := msg.Subject == events.CommandSubject(events.OpExec) && string(msg.Data) == refused
		if err := conforms(t, msg); (err != nil) != wrong {
			t.Errorf("%s %s: %v", msg.Subject, msg.Data, err)
		}
	}
	for name := range unused {
		t.Errorf("no real message was checked on the channel %s", name)
	}
}

func useEveryOp(t *testing.T, r *rig.Rig, s rig.Session) {
	t.Helper()
	acquire := s.Acquire("")
	acquire.Labels, acquire.Env, acquire.BudgetMicros = events.Labels{"org": "acme"}, events.Env{"A": "b"}, new(100*events.Cent)
	sandbox := r.OK(acquire).Sandbox
	background := s.Exec("sleep 600")
	background.Background = true
	r.OK(s.Cancel(r.OK(background).ID))
	for _, c := range []events.Command{
		s.Exec(`printf '\377'; seq 20000 >&2; exit 3`), s.Usage(), &events.Metrics{InSandbox: s.Box()},
		&events.FileWrite{AtPath: s.At("d/f"), Content: []byte{0, 255}}, &events.FileRead{AtPath: s.At("d/f")},
		&events.FileList{AtPath: s.At("d")}, &events.FileRemove{AtPath: s.At("d/f")}, &events.FileList{AtPath: s.At("d")},
		&events.Adopt{Header: events.Header{UserID: s.UserID}, Provider: sandbox.Provider, SandboxID: sandbox.ID},
	} {
		r.OK(c)
	}
	user := events.Header{UserID: s.UserID}
	for _, c := range []events.Command{
		&events.GetStatus{Header: user, TargetID: background.ID}, &events.List{Header: user}, &events.Port{InSandbox: s.Box(), Port: 8080},
		&events.Checkpoint{InSandbox: s.Box()}, &events.SetLimit{Header: user},
	} {
		r.Do(c)
	}
}

func useFinance(t *testing.T, r *rig.Rig, user string) {
	t.Helper()
	credits := filepath.Join(t.TempDir(), "credits.csv")
	check(t, os.WriteFile(credits, []byte("id,user,usd,reason\n#2,"+user+",-1,slow\na3,"+user+",-2,slow\n"), 0o600))
	for _, args := range [][]string{
		{"adjust", "--id", "a1", "--user", user, "--usd=-1.50", "--reason", "outage"},
		{"adjust", "--file", credits, "--apply", "--allow-new"},
		{"accept", "--rejected", "--reason", "nothing was lost"},
		{"close", "--month", "2025-01", "--apply"},
	} {
		env := []string{"NATS_URL=" + r.NATSURL(), "DATABASE_URL=" + r.DatabaseURL()}
		if testenv.Start(t, testenv.Build(t, "settler"), env, args...).Wait() != 0 {
			t.Fatalf("%q failed", args)
		}
	}
}

// useTerminal gives the replies, which do not pass under "sandbox.".
func useTerminal(t *testing.T, r *rig.Rig, s rig.Session) []*nats.Msg {
	t.Helper()
	id := r.Send(&events.Terminal{InSandbox: s.Box()})
	testenv.Eventually(t, "the terminal to be ready", func() bool { return len(r.Messages(events.StreamOutput, events.OutputSubject(id))) > 0 })
	ctx, cancel := context.WithTimeout(t.Context(), testenv.Patience)
	defer cancel()
	resized, resizeErr := r.JS.Conn().RequestWithContext(ctx, events.TerminalResizeSubject(id), []byte(`{"cols":90,"rows":30}`))
	typed, typeErr := r.JS.Conn().RequestWithContext(ctx, events.TerminalInputSubject(id), []byte("exit\n"))
	check(t, errors.Join(resizeErr, typeErr))
	r.Result(id)
	return []*nats.Msg{resized, typed}
}
