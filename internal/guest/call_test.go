package guest_test

import (
	"context"
	"io"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/guest"
	"github.com/sandmeter/sandmeter/internal/guest/wire"
	"github.com/sandmeter/sandmeter/internal/providers"
)

func TestOnlyACertainRefusalIsNotStarted(t *testing.T) {
	s := setup(t)
	failure := &providers.Error{Kind: providers.ErrNotRunning}
	s.before = func(*providers.Command) error { return failure }
	job := s.job("c", "true")
	_, err := s.Start(s.ctx, job, &recorder{})
	undecided(t, err)
	_, err = s.WriteFile(s.ctx, "f", nil, nil)
	undecided(t, err)
	_, _, err = s.ReadFile(s.ctx, "f", 0, 1)
	is(t, err, guest.ErrNotStarted)

	failure.NoEffect = true
	_, err = s.Start(s.ctx, job, &recorder{})
	is(t, err, guest.ErrNotStarted)
	is(t, err, providers.ErrNotRunning)
	is(t, s.RemoveFile(s.ctx, "f"), guest.ErrNotStarted)
	_, err = s.follow(job)
	undecided(t, err)
	_, err = s.Kill(s.ctx, job.Ref, events.StatusCancelled)
	undecided(t, err)

	s.before = func(c *providers.Command) error {
		_, _ = io.WriteString(c.Stdout, wire.Frame(c.Env[wire.Prefix+"NONCE"], wire.Heartbeat))
		return failure
	}
	_, err = s.Start(s.ctx, job, &recorder{})
	undecided(t, err)
}

func TestEnvTooLargeForTheProviderIsUploaded(t *testing.T) {
	s := setup(t)
	s.before = func(c *providers.Command) error {
		if events.Env(c.Env).Size() > 50<<10 {
			return &providers.Error{Kind: providers.ErrInvalid, NoEffect: true}
		}
		return nil
	}
	_, err := s.WriteFile(s.ctx, "f", make([]byte, events.MaxFileChunk), nil)
	must(t, err)
	job := s.job("c", `echo ${#A} $(wc -c <f); ls -A`)
	job.Env = events.Env{"A": strings.Repeat("'", 60000)}
	_, got := s.run(job)
	equal(t, "output", got.text.String(), "60000 524288\nf\n")
}

// scripted is a provider whose Exec is a function.
type scripted struct {
	*local
	exec func(ctx context.Context, say func(string), nonce string)
}

func (p scripted) Exec(ctx context.Context, _ string, c providers.Command) (int, error) {
	p.exec(ctx, func(text string) { _, _ = io.WriteString(c.Stdout, text) }, c.Env[wire.Prefix+"NONCE"])
	return 0, ctx.Err()
}

func TestSilenceCountsNeitherNoiseNorASlowSink(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		box := guest.Box{Provider: scripted{exec: func(ctx context.Context, say func(string), nonce string) {
			say(wire.Frame(nonce, wire.Started, "9", "2f") + wire.DataFrame(nonce, wire.Stdout, []byte("x")))
			for ctx.Err() == nil {
				say("noise")
				time.Sleep(2 * time.Second)
			}
		}}}
		began := time.Now()
		_, err := box.Start(t.Context(), new(sandbox).job("c", "true"), &recorder{then: func() error { time.Sleep(time.Minute); return nil }})
		is(t, err, guest.ErrSilent)
		undecided(t, err)
		equal(t, "time to notice", time.Since(began), time.Minute+16*time.Second)
	})
}

func TestQuietCommandSendsHeartbeats(t *testing.T) {
	s := setup(t)
	s.before = func(c *providers.Command) error {
		c.Env[wire.Prefix+"BEAT"] = "50"
		beats := 0
		c.Stdout = io.MultiWriter(c.Stdout, writerFunc(func(p []byte) {
			if beats += strings.Count(string(p), ":h;"); beats >= 3 {
				s.write("go", "")
			}
		}))
		return nil
	}
	end, _ := s.run(s.job("c", untilGo))
	equal(t, "status", end.Status, events.StatusExited)
}

type writerFunc func([]byte)

func (f writerFunc) Write(p []byte) (int, error) { f(p); return len(p), nil }
