// Package doctor checks a deployment's settings and everything that they name.
//
// It calls only what is configured, prints no secret, and gives a remedy with
// every failure. It writes one object to the workspace store and deletes it, and
// otherwise changes nothing, unless it is asked to try a live sandbox.
package doctor

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"strings"
	"sync"
	"time"

	"github.com/sandmeter/sandmeter/internal/consumer"
	"github.com/sandmeter/sandmeter/internal/stack"
)

// checkLimit bounds each check that makes no sandbox.
const checkLimit = 15 * time.Second

// Config is what to check. An empty NATS URL, database URL or key is not configured.
type Config struct {
	Consumer    consumer.Config
	DatabaseURL string
	// Up, if set, is a running `sandmeter up`. It is checked unless NATS or Postgres is configured.
	Up *stack.Running
	// Live makes a sandbox at each provider.
	Live bool
}

type doctor struct {
	Config
	out *printer
	// keysWithUp means that an `up` is checked whose real keys we do not have.
	keysWithUp bool
}

// Run writes its findings to w, and reports whether nothing failed.
func Run(ctx context.Context, cfg Config, w io.Writer) (healthy bool) {
	d := &doctor{Config: cfg}
	preface := d.takeFromUp()
	d.out = &printer{w: w, secrets: secretsOf(d.Config)}
	if preface != "" {
		fmt.Fprintf(w, "%s\n\n", preface)
	}
	d.out.print(d.checkSettings())

	transport := consumer.NewTransport()
	defer transport.CloseIdleConnections()
	checks := []func(context.Context) []line{d.checkNATS, d.checkWorkspaces, d.checkPostgres, d.checkFlag}
	var sites []*site
	for _, settings := range d.Consumer.All() {
		s := d.newSite(settings, transport)
		sites, checks = append(sites, s), append(checks, s.check)
	}
	bounded, cancel := context.WithTimeout(ctx, checkLimit)
	defer cancel()
	checks = append(checks, func(ctx context.Context) []line { return d.checkClocks(ctx, transport) })
	inOrder(bounded, checks, func(lines []line) {
		if ctx.Err() == nil {
			d.out.print(lines...)
		}
	})
	if d.Live && ctx.Err() == nil {
		d.visit(ctx, sites)
	}
	if ctx.Err() != nil {
		fmt.Fprintln(w, "\nInterrupted before every check was made.")
		return false
	}
	d.out.summarize()
	return d.out.counts[failed] == 0
}

// takeFromUp fills in what is not configured from a running `up`, and says so,
// unless the settings name other servers than its own.
func (d *doctor) takeFromUp() string {
	c := &d.Consumer
	if d.Up == nil || cmp.Or(c.NATS.URL, d.Up.NATSURL) != d.Up.NATSURL || cmp.Or(d.DatabaseURL, d.Up.DatabaseURL) != d.Up.DatabaseURL {
		return ""
	}
	c.NATS, d.DatabaseURL = d.Up.NATS(), d.Up.DatabaseURL
	c.Workspaces.Store = cmp.Or(c.Workspaces.Store, d.Up.WorkspaceStore)
	preface := fmt.Sprintf("Checking the running `sandmeter up` (process %d)", d.Up.PID)
	switch s := d.Up.StandIns; {
	case len(c.Providers()) > 0:
		return preface + ", and the providers whose keys are set here."
	case s == nil:
		d.keysWithUp = true
		return preface + "."
	default:
		c.Settings, c.Rollout = s.Settings, s.Rollout
		return preface + ". Its providers and PostHog are stand-ins,\nso this says nothing about the real ones."
	}
}

// inOrder runs the jobs at once, and shows their results in the order given.
func inOrder(ctx context.Context, jobs []func(context.Context) []line, show func([]line)) {
	var wg sync.WaitGroup
	defer wg.Wait()
	var results []chan []line
	for _, job := range jobs {
		result := make(chan []line, 1)
		results = append(results, result)
		wg.Go(func() { result <- job(ctx) })
	}
	for _, result := range results {
		show(<-result)
	}
}

func (d *doctor) checkSettings() line {
	const name = "settings"
	if d.keysWithUp {
		return line{passed, name, "accepted by `sandmeter up` when it started", ""}
	}
	if err := stack.Check(d.Consumer); err != nil {
		return line{failed, name, err.Error(), "Change these in the environment or by flag; `sandmeter doctor --help` lists every setting."}
	}
	return line{passed, name, "valid, with a key for " + strings.Join(d.Consumer.Providers(), " and "), ""}
}
