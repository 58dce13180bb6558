//go:build slow

package e2e

import (
	"context"
	"errors"
	"log/slog"
	"net/http"
	"os/exec"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/alecthomas/kong"
	"github.com/shopspring/decimal"

	"github.com/sandmeter/sandmeter/internal/consumer"
	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/meter"
	"github.com/sandmeter/sandmeter/internal/providers"
	"github.com/sandmeter/sandmeter/internal/test/testenv"
	"github.com/sandmeter/sandmeter/internal/test/testenv/rig"
)

// acme is a provider that no other file knows of. It has one sandbox, which is a folder.
type acme struct {
	providers.Provider // what it does not need stays nil
	home, spool        string

	mu  sync.Mutex
	box providers.Sandbox
}

// At $3.60 an hour, a millisecond costs one micro.
func (*acme) Describe() providers.Description {
	return providers.Description{
		Name: "acme", Title: "Acme", Key: "key", RateLimit: 6000,
		Rates: []meter.Rate{{Provider: "acme", VCPUHourUSD: decimal.RequireFromString("3.60")}},
	}
}

func (a *acme) Open(*http.Client) (providers.Provider, error) { return a, nil }
func (*acme) Name() string                                    { return "acme" }
func (*acme) Traits() providers.Traits {
	return providers.Traits{VCPUs: 1, MemoryMB: 512, MaxTTL: time.Hour}
}

func (a *acme) Create(_ context.Context, spec providers.Spec) (providers.Sandbox, error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.box = providers.Sandbox{ID: "box1", State: providers.Running, Mark: spec.Mark, RunStarted: time.Now()}
	return a.box, nil
}

func (a *acme) Get(context.Context, string) (providers.Sandbox, error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.box, nil
}

func (a *acme) WaitReady(ctx context.Context, id string) (providers.Sandbox, error) {
	return a.Get(ctx, id)
}

func (a *acme) List(ctx context.Context, _ providers.Filter, _ string) (page providers.Page, err error) {
	if box, _ := a.Get(ctx, ""); box.State == providers.Running {
		page.Sandboxes = append(page.Sandboxes, box)
	}
	return page, nil
}

func (*acme) Renew(context.Context, string, time.Duration) error { return nil }

func (a *acme) Pause(context.Context, string) error {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.box.State, a.box.RunEnded = providers.Paused, time.Now()
	return nil
}

func (a *acme) Exec(_ context.Context, _ string, command providers.Command) (int, error) {
	cmd := exec.Command("bash", "-c", command.Script)
	cmd.Env = []string{"PATH=/usr/bin:/bin", "HOME=" + a.home, "SANDMETER_SPOOL=" + a.spool}
	for name, value := range command.Env {
		cmd.Env = append(cmd.Env, name+"="+value)
	}
	cmd.Dir, cmd.Stdout, cmd.Stderr = a.home, command.Stdout, command.Stderr
	err := cmd.Run()
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		return exit.ExitCode(), nil
	}
	return 0, err
}

// consumerInProcess runs a consumer with the rig's settings, after edit has changed what no flag can.
func (w *world) consumerInProcess(edit func(*consumer.Config)) (stop func()) {
	flags := []string{"--http-addr=", "--idle-pause-after=1s"}
	for _, setting := range w.Env() {
		name, value, _ := strings.Cut(setting, "=")
		flags = append(flags, "--"+strings.ReplaceAll(strings.ToLower(name), "_", "-")+"="+value)
	}
	var cfg consumer.Config
	_, err := kong.Must(&cfg).Parse(flags)
	w.must(err)
	edit(&cfg)
	ctx, cancel := context.WithCancel(w.t.Context())
	var running sync.WaitGroup
	running.Go(func() {
		if err := consumer.Run(ctx, cfg, slog.New(slog.NewTextHandler(w.t.Output(), nil))); err != nil {
			w.t.Error(err)
		}
	})
	return func() {
		cancel()
		running.Wait()
	}
}

func TestAProviderThatOnlyATestKnows(t *testing.T) {
	t.Parallel()
	w := &world{Rig: rig.New(t, rig.Options{}), t: t}
	third := &acme{home: t.TempDir(), spool: t.TempDir()}
	defer w.consumerInProcess(func(cfg *consumer.Config) {
		cfg.MIOSA.APIKey, cfg.E2B.APIKey, cfg.Rollout.APIKey = "", "", ""
		cfg.Extra = []providers.Settings{third}
	})()
	w.Settler()

	misspelt := w.Do(s2.Acquire("acne"))
	w.refused(misspelt, events.CodeInvalidCommand)
	equal(t, "the refusal", misspelt.Error.Message, `provider must be miosa or e2b or acme, got "acne"`)

	// It is the only one with a key, so nobody has to ask for it.
	box := w.OK(s1.Acquire("")).Sandbox
	equal(t, "the sandbox", box.Identity, "acme:box1")
	equal(t, "the sandbox by name", w.OK(s1.Acquire("acme")).Sandbox.Identity, box.Identity)
	equal(t, "the output", w.ended(w.Do(s1.Exec("echo $((6 * 7))")), events.StatusExited).Stdout, "42\n")
	w.OK(s1.Release())
	testenv.Eventually(t, "its true running time to be in the ledger, at its own price", func() bool {
		truth, _ := third.Get(t.Context(), box.ID)
		off := int64(w.ledgerTotal(box)) - truth.RunEnded.Sub(truth.RunStarted).Milliseconds()
		return truth.State == providers.Paused && w.last(box).State == events.StatePaused && max(off, -off) <= 100
	})
}
