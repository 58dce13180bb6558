// Package demo shows a user's files and charges surviving a provider's failure, on a
// real stack with stand-in providers and temporary data.
//
// Every figure that it prints comes from a result or from the ledger, and it
// fails if they do not bear out the story.
package demo

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/sandmeter/sandmeter/client"
	"github.com/sandmeter/sandmeter/internal/consumer"
	"github.com/sandmeter/sandmeter/internal/consumer/rollout"
	"github.com/sandmeter/sandmeter/internal/consumer/state"
	"github.com/sandmeter/sandmeter/internal/consumer/store"
	"github.com/sandmeter/sandmeter/internal/consumer/workspace"
	"github.com/sandmeter/sandmeter/internal/ops"
	"github.com/sandmeter/sandmeter/internal/providers/e2b"
	"github.com/sandmeter/sandmeter/internal/providers/miosa"
	"github.com/sandmeter/sandmeter/internal/providers/registry"
	"github.com/sandmeter/sandmeter/internal/settler/settle"
	"github.com/sandmeter/sandmeter/internal/stack"
	"github.com/sandmeter/sandmeter/internal/streams"
)

const storyLimit = 3 * time.Minute

// settings owe nothing to the environment, so no key or address in it can be used.
var settings = consumer.Config{
	Settings:   registry.Settings{MIOSA: miosa.Config{RateLimit: 600}, E2B: e2b.Config{RateLimit: 600}},
	Rollout:    rollout.Config{Flag: "miosa_cloud_sandbox_rollout_v1", Environment: "demo"},
	Workspaces: workspace.Config{Store: workspace.StoreNATS, Interval: time.Second, MaxBytes: 16 * ops.MiB, NATSBytes: 64 * ops.MiB},

	MaxRunning: 10, CommandStore: streams.DefaultCommandStore, MeterInterval: time.Second, IdlePauseAfter: time.Second,
	SessionLease: storyLimit, AcquireTimeout: time.Minute, AckWait: 15 * time.Second,
}

// Run tells the story to w, and leaves nothing behind.
func Run(ctx context.Context, w io.Writer) (err error) {
	fmt.Fprint(w, `Sandmeter demo: a provider fails in mid-session, and neither the work nor a charge is lost.

NATS, Postgres, the consumer and the settler are the real ones. MIOSA, E2B and PostHog
are stand-ins on this machine, whatever keys are set: nothing is billed, and the data
is removed afterwards.

Starting... `)
	dir, err := os.MkdirTemp("", "sandmeter-demo-")
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, os.RemoveAll(dir)) }()
	began := time.Now()
	s, err := stack.Start(ctx, stack.Config{Home: stack.Home(dir), Consumer: settings})
	if err != nil {
		fmt.Fprintln(w)
		return err
	}
	defer func() {
		_, stopErr := s.Stop(ctx)
		err = errors.Join(err, stopErr)
	}()
	fmt.Fprintf(w, "up in %.1f s.\n", time.Since(began).Seconds())
	return tell(ctx, s, w)
}

func tell(ctx context.Context, s *stack.Stack, w io.Writer) error {
	ctx, cancel := context.WithTimeout(ctx, storyLimit)
	defer cancel()
	nc, err := streams.Connect(s.NATS(), streams.RoleAgent, s.Log)
	if err != nil {
		return err
	}
	defer nc.Close()
	conn, err := settle.Connect(ctx, s.Settler(), streams.RoleSettler, s.Log)
	if err != nil {
		return err
	}
	defer conn.Close()
	js, err := jetstream.New(nc)
	if err != nil {
		return err
	}
	// The story only reads what is stored, so its records need no policy and no clock.
	records := store.New(js, &state.Policy{}, func() state.Time { return 0 }).Records

	t := &story{w: w, records: records, miosa: s.MIOSA, agent: client.New(nc), settler: conn}
	for i, scene := range []struct {
		title string
		play  func(context.Context) error
	}{
		{"An agent opens a session. The rollout flag sends it to MIOSA.", t.workOnMIOSA},
		{"MIOSA breaks.", t.breakMIOSA},
		{"The agent sends its next command as usual. It runs on E2B, and finds its files.", t.workOnE2B},
		{"The agent finishes, and is told what the session cost.", t.finish},
		{"The ledger in Postgres shows both charges.", t.showLedger},
		{"The ledger is rebuilt from the usage events alone, as `settler replay` does.", t.replay},
	} {
		fmt.Fprintf(w, "\n%d. %s\n", i+1, scene.title)
		if err := scene.play(ctx); err != nil {
			return err
		}
	}
	fmt.Fprint(w, "\nNext: `sandmeter up` keeps a stack like this running, with a page for finance,\nand `sandmeter run -- CMD` runs a command of your own.\n")
	return nil
}
